"""A TCP proxy that lets a test act at the very moment of a chosen request."""

import contextlib
import re
import selectors
import socket
import socketserver
import threading


class Tripwire(socketserver.ThreadingTCPServer):
    """Forwards to the address `target`. `requests` lists the sender and first line of each."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, host, target):
        super().__init__((host, 0), _Forward)
        self.url, self.target = f"http://{host}:{self.server_address[1]}", target
        self.requests = []
        self._armed, self._lock = None, threading.Lock()

    def arm(self, pattern, action, after=0):
        """Drops the first matching request after `after` others, and calls `action(its sender)`."""
        self._armed = [re.compile(pattern), action, after]

    @property
    def is_armed(self):
        return self._armed is not None

    def trips(self, sender, data):
        line = re.match(rb"[A-Z]+ /\S*(?= HTTP/1)", data)
        if not line:
            return False
        with self._lock:
            self.requests.append((sender, line[0].decode()))
            if not (self._armed and self._armed[0].search(line[0].decode())):
                return False
            self._armed[2] -= 1
            if self._armed[2] >= 0:
                return False
            action, self._armed = self._armed[1], None
        action(sender)
        return True


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with (
            contextlib.suppress(ConnectionError),  # The tests kill clients.
            socket.create_connection(self.server.target) as server,
            selectors.DefaultSelector() as both,
        ):
            for source, destination in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                both.register(source, selectors.EVENT_READ, destination)
            while True:
                for ready, _ in both.select():
                    data = ready.fileobj.recv(1 << 20)
                    sender = self.client_address[0]
                    if not data or (ready.fileobj is client and self.server.trips(sender, data)):
                        return
                    ready.data.sendall(data)
