"""gcp-storage-emulator, with what it lacks: paging, preconditions, latency and faults.

`python -m tests.support.cloud.gcs FOLDER SECONDS` serves FOLDER's files from gs://bucket/in.
"""

import base64
import dataclasses
import gzip
import http.server
import io
import json
import pathlib
import re
import sys
import threading
import time
import types
import urllib.parse

import google_crc32c
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.server import Router
from gcp_storage_emulator.storage import Storage


@dataclasses.dataclass
class Fault:
    pattern: str  # Searched for in "METHOD /path?query <object name>".
    status: int | None  # None cuts the connection.
    times: float = 1
    after: int = 0

    def strikes(self, line):
        if not (self.times and re.search(self.pattern, line)):
            return False
        self.after -= 1
        self.times -= self.after < 0
        return self.after < 0


class Gcs(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, page_size=1000, latency=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.page_size, self.latency = page_size, latency
        self.storage = Storage(use_memory_fs=True)
        # It would rewrite a list of all objects at each upload.
        self.storage._write_config_to_file = lambda: None
        buckets.create_bucket("bucket", self.storage)
        self.listed = ["name", "size", "crc32c", "generation", "contentEncoding"]
        self.lock = threading.RLock()
        self.faults, self.log, self.uploaded = [], [], []
        self.in_flight = self.most_in_flight = self.downloaded = 0
        self.requester_pays = None  # A pattern of the requests that must name a project.
        self.refusal = lambda method, headers: None  # It may give a status.
        self.hold = lambda line: None  # Called with each request, before its answer.

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Tests kill clients.
            super().handle_error(request, client_address)

    def put(self, name, data):
        crc = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
        described = {"name": name, "bucket": "bucket", "size": str(len(data)), "crc32c": crc}
        described |= {"generation": str(time.time_ns()), "md5Hash": "", "contentType": "a/b"}
        with self.lock:
            self.storage.create_file("bucket", name, data, described)

    def put_gzipped(self, name, data):
        """Does what `gcloud storage cp --gzip-local-all` does."""
        self.put(name, gzip.compress(data))
        self.objects[name]["contentEncoding"] = "gzip"

    def outdate_locks(self):
        """Makes a renewal that a killed build had sent fail, however late it is served."""
        with self.lock:
            for name in [name for name in self.objects if name.endswith("/lock")]:
                self.put(name, b"a dead build")

    def put_folder(self, folder, prefix):
        for path in pathlib.Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"gs://bucket/{prefix}"

    def contents(self, prefix):
        prefix = prefix.removeprefix("gs://bucket/") + "/"
        with self.lock:
            names = [name for name in self.objects if name.startswith(prefix)]
            return {n.removeprefix(prefix): self.storage.get_file("bucket", n) for n in names}

    @property
    def objects(self):
        return self.storage.objects.get("bucket", {})


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        return

    def serve(self):
        gcs = self.server
        body = self.rfile.read(size := int(self.headers.get("Content-Length") or 0))
        if len(body) < size:  # Its sender was killed, and GCS would drop it too.
            self.close_connection = True
            return
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        named = re.search(rb'\{"name": ("(?:[^"\\]|\\.)*")', body[:2000])
        name = json.loads(named[1]) if named and self.command == "POST" else ""
        line = f"{self.command} {urllib.parse.unquote(self.path)} {name}"
        with gcs.lock:
            gcs.log.append(f"{line} {self.headers.get('Range', '')}")
            gcs.last_headers = self.headers
            gcs.in_flight += 1
            gcs.most_in_flight = max(gcs.most_in_flight, gcs.in_flight)
        time.sleep(gcs.latency)
        gcs.hold(line)
        with gcs.lock:
            gcs.in_flight -= 1
            status, headers, content = self.fault(line) or self.answer(body, query, name)
            gcs.downloaded += len(content) if self.path.startswith("/download") else 0
        if status is None:
            self.close_connection = True
            return
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def fault(self, line):
        status = self.server.refusal(self.command, self.headers)
        if status:
            return status, {}, b'{"error": {"message": "refused"}}'
        pattern = self.server.requester_pays
        if pattern and re.search(pattern, line) and "userProject=" not in line:
            message = "Bucket is a requester pays bucket but no user project provided."
            return 400, {}, json.dumps({"error": {"message": message}}).encode()
        for fault in self.server.faults:
            if fault.strikes(line):
                return fault.status, {}, b'{"error": {"message": "injected"}}'
        return None

    def answer(self, body, query, name):
        gcs = self.server
        if self.command == "DELETE":
            name = urllib.parse.unquote(self.path.partition("?")[0].partition("/o/")[2])
        generation = gcs.objects.get(name, {}).get("generation", 0)
        if name and query.get("ifGenerationMatch", str(generation)) != str(generation):
            return 412, {}, b"{}"
        if moved := re.match(r"/storage/v1/b/bucket/o/(.+)/moveTo/o/([^?]+)", self.path):
            old, new = map(urllib.parse.unquote, moved.groups())
            gcs.put(new, gcs.storage.get_file("bucket", old))
            gcs.storage.delete_file("bucket", old)
            return 200, {"Content-Type": "application/json"}, json.dumps(gcs.objects[new]).encode()
        described = {}
        if self.path.startswith("/download"):
            wanted = urllib.parse.unquote(self.path.partition("?")[0].partition("/o/")[2])
            described = gcs.objects.get(wanted, {})
            if "generation" in query and query["generation"] != described.get("generation"):
                return 404, {}, b"{}"
        status, headers, out = [], {}, io.BytesIO()
        emulated = types.SimpleNamespace(
            **{key: getattr(self, key) for key in ("path", "headers", "server")},
            storage=gcs.storage,
            rfile=io.BytesIO(body),
            wfile=out,
            send_response=lambda code, _: status.append(code),
            send_header=headers.__setitem__,
            end_headers=lambda: None,
        )
        Router(emulated).handle(self.command)
        content = out.getvalue()
        if described.get("contentEncoding") == "gzip":
            if "gzip" not in self.headers.get("Accept-Encoding", ""):  # A range is then ignored.
                return 200, {}, gzip.decompress(gcs.storage.get_file("bucket", wanted))
            headers["Content-Encoding"] = "gzip"
        if status[0] == 200 and self.command in ("POST", "PUT") and b'"crc32c"' in content:
            stored = json.loads(content)
            if "name" in stored:
                gcs.uploaded.append(stored["name"])
                gcs.objects[stored["name"]]["generation"] = str(time.time_ns())
        elif status[0] == 200 and self.command == "GET" and "prefix" in query:
            content = self.page(json.loads(content), query)
        return status[0], headers, content

    def page(self, listing, query):
        entries = [(each["name"], each) for each in listing["items"]]
        entries += [(prefix, None) for prefix in listing["prefixes"]]
        rest = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        rest = [entry for entry in rest if entry[0] >= query.get("startOffset", "")]
        size = min(self.server.page_size, int(query.get("maxResults", 1000)))
        page = {
            "items": [{k: e[k] for k in self.server.listed if k in e} for _, e in rest[:size] if e],
            "prefixes": [name for name, each in rest[:size] if not each],
        }
        if len(rest) > size:
            page["nextPageToken"] = rest[size - 1][0]
        return json.dumps(page).encode()


if __name__ == "__main__":
    server = Gcs(latency=float(sys.argv[2]))
    server.put_folder(sys.argv[1], "in")
    print(server.url, flush=True)
    server.serve_forever()
