"""Makes the `gcs` or the `s3` server refuse to delete or replace any object."""

import re

from moto.s3.models import s3_backends


class Retention:
    """It acts as a `Fault` of the server, until it is no longer `in_force`."""

    status = 403

    def __init__(self, server):
        self.in_force = True
        self._server = server
        server.faults.append(self)

    def strikes(self, line):
        is_gcs = hasattr(self._server, "objects")
        return self.in_force and (self._on_gcs if is_gcs else self._on_s3)(line)

    def _on_gcs(self, line):
        named = (
            re.match(r"DELETE \S*?/o/([^?]+)", line)
            or re.match(r"POST \S*/rewriteTo/b/bucket/o/([^?]+)", line)
            or re.match(r"POST /upload\S+ (.+)", line)
        )
        return bool(named) and named[1] in self._server.objects

    def _on_s3(self, line):
        named = re.match(r"(?:PUT|POST|DELETE) /bucket/([^?]+)", line)
        backends = (each for account in s3_backends.values() for each in account.values())
        return bool(named) and any(
            named[1] in each.buckets["bucket"].keys for each in backends if "bucket" in each.buckets
        )
