"""An S3 server, moto or a real one, behind a log of requests and injected faults."""

import contextlib
import hashlib
import http.client
import threading
import urllib.parse
from xml.etree import ElementTree

import boto3
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.datastructures import EnvironHeaders
from werkzeug.serving import ThreadedWSGIServer, WSGIRequestHandler

from tests.support.cloud.gcs import Fault

_XML = "{http://s3.amazonaws.com/doc/2006-03-01/}"


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        return


class S3(ThreadedWSGIServer):
    """Serves an empty moto, or passes each request on to the server at the URL `real`.

    A fault's pattern is searched for in "METHOD /path?query".
    """

    def __init__(self, real=None):
        super().__init__("127.0.0.1", 0, self._answer, _QuietHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.log = [], []
        self.requester_pays = self.lists_out_of_order = False
        self.refusal = lambda request: None  # It may give a status, a code and a message.
        self._real, self._moto = real, create_backend_app("s3")
        self._lock = threading.Lock()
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
        refusal = self.refusal(request)
        if fault and fault.status:
            refusal = fault.status, fault.status, "injected"
        if refusal:
            return _refuse(request, respond, *refusal)
        if self.lists_out_of_order and "list-type=2" in query:
            return self._list_out_of_order(request, respond)
        answer = self._serve(request, respond)
        return [answer[:-1] if fault else answer]  # A fault with no status cuts the answer short.

    def _list_out_of_order(self, request, respond):
        """Lists as a directory bucket does."""
        query = dict(urllib.parse.parse_qsl(request["QUERY_STRING"]))
        if "start-after" in query or not query.get("prefix", "/").endswith("/"):
            return _refuse(request, respond, 400, "InvalidRequest", "Not in a directory bucket")
        token, size = query.pop("continuation-token", ""), min(25, int(query.get("max-keys", 25)))
        everything = {"QUERY_STRING": urllib.parse.urlencode({**query, "max-keys": 10**6})}
        page = ElementTree.fromstring(self._serve({**request, **everything}, lambda *_: None))
        entries = {}
        for kind, name in (("Contents", "Key"), ("CommonPrefixes", "Prefix")):
            for entry in page.findall(_XML + kind):
                entries[hashlib.sha256(entry.findtext(_XML + name).encode()).hexdigest()] = entry
                page.remove(entry)
        rest = sorted(place for place in entries if place > token)
        page.extend(entries[place] for place in rest[:size])
        if len(rest) > size:
            page.find(f"{_XML}IsTruncated").text = "true"
            ElementTree.SubElement(page, f"{_XML}NextContinuationToken").text = rest[size - 1]
        respond("200 OK", [])
        return [ElementTree.tostring(page)]

    def _serve(self, request, respond):
        if not self._real:
            with self._lock:  # moto checks a precondition and writes in two steps.
                return b"".join(self._moto(request, respond))
        body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        headers = dict(EnvironHeaders(request))  # The signature covers them, with the host.
        address = self._real.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request(request["REQUEST_METHOD"], request["RAW_URI"], body, headers)
            answer = connection.getresponse()
            kept = [each for each in answer.getheaders() if each[0] != "Transfer-Encoding"]
            respond(f"{answer.status} {answer.reason}", kept)
            return answer.read()

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=name, Body=data)


def _refuse(request, respond, status, code, message):
    request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    respond(f"{status} Refused", [])
    return [f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()]
