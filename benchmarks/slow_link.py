"""A proxy on loopback that delays each HTTP request, and counts requests and downloaded bytes.

It shares the cores with what it measures, so it parses nothing, and the kernel moves the answers.
It takes only requests without a body, such as GET and HEAD, and needs Linux.
"""

import contextlib
import fcntl
import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator

_END_OF_REQUEST = b"\r\n\r\n"
_PIPE_SIZE = 1 << 20


class SlowLink(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port, self.delay = port, delay
        self.counting = threading.Lock()
        self.requests = self.downloaded = 0


@contextlib.contextmanager
def to_port(port: int, delay: float) -> Iterator[SlowLink]:
    """Serves a link to another port of loopback, which adds `delay` seconds to each request."""
    with SlowLink(port, delay) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        try:
            yield link
        finally:
            link.shutdown()


class _Connection(socketserver.BaseRequestHandler):
    server: SlowLink

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            for each in (self.request, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self._pass_answers, args=[upstream], daemon=True)
            answers.start()
            with contextlib.suppress(ConnectionError):  # A loader may exit in mid-request.
                self._pass_requests(upstream)
                upstream.shutdown(socket.SHUT_WR)
            answers.join()

    def _pass_requests(self, upstream: socket.socket) -> None:
        pending = b""
        while True:
            received = self.request.recv(1 << 16)
            if not received:
                return
            *requests, pending = (pending + received).split(_END_OF_REQUEST)
            for request in requests:
                with self.server.counting:
                    self.server.requests += 1
                time.sleep(self.server.delay)
                upstream.sendall(request + _END_OF_REQUEST)

    def _pass_answers(self, upstream: socket.socket) -> None:
        from_pipe, to_pipe = os.pipe()
        with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
            stack.callback(os.close, from_pipe)
            stack.callback(os.close, to_pipe)
            fcntl.fcntl(to_pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            while True:
                left = os.splice(upstream.fileno(), to_pipe, _PIPE_SIZE)
                if not left:
                    return
                with self.server.counting:
                    self.server.downloaded += left
                while left:
                    left -= os.splice(from_pipe, self.request.fileno(), left)
