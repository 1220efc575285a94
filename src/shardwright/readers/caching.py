"""Reads a shard in a bucket, and its index, through the cache of `shardwright.open`."""

from collections.abc import Callable, Iterable

from shardwright import storage
from shardwright.formats.manifest import ExternalShard, Manifest, Shard
from shardwright.storage import checksums
from shardwright.storage.cache import KEY_LENGTH, Cache, CachedFile
from shardwright.util import concurrency


class CachedShard:
    """Its key is what the manifest says of the shard, so a replaced dataset has other keys.

    Bytes enter the cache only from an object that has passed the checks against that manifest. So
    a shard that is cached needs no request at all.
    """

    def __init__(self, cache: Cache, folder: str, manifest: Manifest, shard: Shard) -> None:
        self._cache, self._folder, self._shard = cache, folder, shard
        if isinstance(shard, ExternalShard):
            self._size = shard.where.size
            content: list[object] = [shard.where.offset, shard.where.version]
        else:
            self._size = shard.size
            content = [manifest.content_digest, shard.tail, *(each.crc32c for each in shard.files)]
        self._key = checksums.digest([shard.path(folder), self._size, content])[:KEY_LENGTH]
        cache.wanted.add(self._key)

    def open(self, open_original: Callable[[], storage.OpenFile]) -> storage.OpenFile:
        """Returns the shard's file, which calls `open_original` when it first lacks something."""
        opening = concurrency.ProcessLock()
        original: storage.OpenFile | None = None

        def fetch(offset: int, size: int) -> bytes:
            nonlocal original
            with opening.get():
                original = original or open_original()
            return original.read(offset, size)

        return CachedFile(self._cache, f"{self._key}-shard", self._size, fetch)

    def read_index(self) -> bytes | None:
        def fetch(offset: int, size: int) -> bytes:
            return (self._shard.read_index(self._folder) or b"")[offset : offset + size]

        index = self._shard.index
        if not index:
            return self._shard.read_index(self._folder)
        return CachedFile(self._cache, f"{self._key}-index", index.size, fetch).read(0, index.size)

    def discard(self) -> None:
        """Forgets a shard that has proved damaged, since a repair keeps its key."""
        self._cache.discard(self._key)


def cached_shards(
    cache: Cache | None, folder: str, manifest: Manifest, shards: Iterable[Shard]
) -> dict[str, CachedShard]:
    """Returns them by name. It omits local ones, and external files of no known version."""
    if cache is None or not storage.get_filesystem(folder).remote:
        return {}
    return {
        shard.name: CachedShard(cache, folder, manifest, shard)
        for shard in shards
        if not isinstance(shard, ExternalShard) or shard.where.version is not None
    }
