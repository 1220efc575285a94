"""An object store in this process, which costs nothing but a chosen delay for each request.

An emulator's own work would hide how long a job waits for very many requests.
"""

import bisect
import contextlib
import io
import itertools
import threading
import time
from unittest import mock

from shardwright.storage import checksums, gcs
from shardwright.storage.base import Entry
from shardwright.storage.objects import Metadata, ObjectStorage

_PAGE_SIZE = 1000


class Bucket:
    """`requests` has the thread that made each one."""

    def __init__(self):
        self.latency, self.requests = 0.0, []
        self.objects, self.paths = {}, []
        self.versions, self._lock = itertools.count(1), threading.Lock()

    @contextlib.contextmanager
    def request(self):
        self.requests.append(threading.current_thread())
        if self.latency:
            time.sleep(self.latency)
        with self._lock:
            yield

    def get(self, path):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def put(self, path, data):
        if path not in self.objects:
            bisect.insort(self.paths, path)
        found = Metadata(len(data), next(self.versions), checksums.crc32c(data))
        self.objects[path] = data, found

    def version(self, path):
        return self.objects[path][1].version if path in self.objects else 0


@contextlib.contextmanager
def in_place_of_gcs():
    """Yields the bucket that holds every gs:// path while the block runs."""
    bucket = Bucket()
    with mock.patch.object(gcs, "GcsStorage", type("InBucket", (_Storage,), {"bucket": bucket})):
        yield bucket


class _Storage(ObjectStorage):
    requests_variable = gcs.GcsStorage.requests_variable
    bucket: Bucket

    def list_objects(self, folder, recursive=True, page_size=None, after=""):
        prefix, paths = f"{folder.rstrip('/')}/", self.bucket.paths
        reached, size = prefix + after, page_size or _PAGE_SIZE
        while True:
            page = []
            with self.bucket.request():
                while len(page) < size:
                    position = bisect.bisect_right(paths, reached)
                    if position == len(paths) or not paths[position].startswith(prefix):
                        break
                    reached = paths[position]
                    name, found = reached.removeprefix(prefix), self.bucket.get(reached)[1]
                    if recursive or "/" not in name:
                        page.append(Entry(name, found.size, found.crc32c, version=found.version))
                    else:
                        page.append(Entry(name.partition("/")[0] + "/"))
                        reached = f"{prefix}{page[-1].path}\U0010ffff"
            yield from page
            if len(page) < size:
                return

    def metadata(self, path):
        with self.bucket.request():
            return self.bucket.get(path)[1]

    def download(self, path, version=None, span=None):
        with self.bucket.request():
            data, found = self.bucket.get(path)
        if version not in (None, found.version):
            raise FileNotFoundError(path)
        return data[slice(*span)] if span else data

    def upload(self, path, data, if_version=None):
        with self.bucket.request():
            if if_version not in (None, self.bucket.version(path)):
                raise FileExistsError(path)
            self.bucket.put(path, data)

    @contextlib.contextmanager
    def create(self, path):
        out = io.BytesIO()
        yield out.write
        self.upload(path, out.getvalue())

    def copy(self, path, new_path):
        with self.bucket.request():
            self.bucket.put(new_path, self.bucket.get(path)[0])

    def remove(self, path, if_version=None):
        bucket = self.bucket
        with bucket.request():
            if path in bucket.objects and if_version in (None, bucket.version(path)):
                del bucket.objects[path], bucket.paths[bisect.bisect_left(bucket.paths, path)]
