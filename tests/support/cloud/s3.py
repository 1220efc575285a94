"""moto's S3, with a log of requests and injected faults."""

import threading
import urllib.parse

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import ThreadedWSGIServer, WSGIRequestHandler

from tests.support.cloud.gcs import Fault


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        return


class S3(ThreadedWSGIServer):
    """Serves an empty s3://bucket. A fault's pattern is searched for in "METHOD /path?query"."""

    def __init__(self):
        super().__init__("127.0.0.1", 0, self._answer, _QuietHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.log = [], []
        self.requester_pays = False
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()  # moto checks a precondition and writes in two steps.
        s3_backends.reset()
        self.client = boto3.Session().client("s3", endpoint_url=self.url)

    def _answer(self, request, respond):
        query = urllib.parse.unquote(request["QUERY_STRING"])
        line = f"{request['REQUEST_METHOD']} {request['PATH_INFO']}?{query}"
        with self._lock:
            self.log.append(line)
            fault = next((each for each in self.faults if each.strikes(line)), None)
            if self.requester_pays and request.get("HTTP_X_AMZ_REQUEST_PAYER") != "requester":
                fault = Fault("", 403)
            if not fault:
                return list(self._moto(request, respond))
            if fault.status is None:  # The answer is cut short.
                return [b"".join(self._moto(request, respond))[:-1]]
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond(f"{fault.status} Injected", [])
        return [f"<Error><Code>{fault.status}</Code><Message>injected</Message></Error>".encode()]

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=name, Body=data)
