"""Takes the measure of plain examples as they pass."""

import collections
import contextlib
import functools
import marshal
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from shardwright.errors import BadInputError
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.media.audio import kinds
from shardwright.media.image.decode import stored_size
from shardwright.schema.field import MEDIA, Example, Field, walk

_FOLD_EVERY = 1024
_Watch = Callable[[Any], None]


class StatisticsCollector:
    """`fingerprints` has 8 bytes for each example, which are equal for duplicates.

    Where there is media, only that is compared, so that a photo counts whatever its name or label.
    Otherwise all is, but for the `incidental` features.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        incidental: Collection[str] = (),
    ) -> None:
        self.fingerprints = bytearray()
        self._figures = FeatureStatistics()
        self._values: dict[str, list[int]] = {}  # Not yet in a spread.
        self._media: list[bytes] = []
        self._watches = [(f.name, watch) for f in fields if (watch := self._watch(f, f.name))]
        compared = [field for field in fields if field.name not in incidental] or fields
        self._content = operator.itemgetter(*(field.name for field in compared))
        self._irregular = [
            field.name
            for field in compared
            if any(part.kind in ("tensor", "bytes", "map") for part in walk([field]))
        ]

    def add(self, example: Example) -> Example:
        for name, watch in self._watches:
            watch(example[name])
        if self._media:
            self.fingerprints += xxhash.xxh3_64_digest(b"".join(self._media))
            self._media.clear()
        else:
            plain = example
            if self._irregular:
                plain = example | {name: _digested(example[name]) for name in self._irregular}
            # Version 2 spells equal values alike, whichever objects hold them.
            self.fingerprints += xxhash.xxh3_64_digest(marshal.dumps(self._content(plain), 2))
        if not len(self.fingerprints) % (8 * _FOLD_EVERY):
            self._fold()
        return example

    def figures(self) -> FeatureStatistics:
        self._fold()
        return self._figures

    def _watch(self, field: Field, name: str) -> _Watch | None:
        watch = self._watch_present(field, name)
        if not field.nullable:
            return watch
        nulls = self._figures.nulls
        nulls[name] = 0

        def watch_nullable(value: Any) -> None:
            if value is None:
                nulls[name] += 1
            elif watch:
                watch(value)

        return watch_nullable

    def _watch_present(self, field: Field, name: str) -> _Watch | None:
        if field.kind == "record":
            parts = [(c.name, w) for c, n in _parts(field, name) if (w := self._watch(c, n))]
            return (lambda record: _each(parts, record)) if parts else None
        if field.kind in ("list", "map"):
            return self._watch_many(field, name)
        if field.kind == "label":
            counts = self._figures.classes.setdefault(name, collections.Counter())

            def count_label(label: int) -> None:
                counts[label] += 1

            return count_label
        if field.kind in ("text", "bytes"):
            unit = "characters" if field.kind == "text" else "bytes"
            count = self._counter(f"{name}: {unit}")
            return lambda value: count(len(value))
        return self._watch_media(field, name) if field.kind in MEDIA else None

    def _watch_many(self, field: Field, name: str) -> _Watch | None:
        inner = self._watch(*_parts(field, name)[0])
        count = self._counter(f"{name}: frames") if field.element.kind == "image" else None

        def watch(values: Any) -> None:
            if count:
                count(len(values))
            for value in values.values() if field.kind == "map" else values:
                inner(value)  # type: ignore[misc]

        return watch if inner else None

    def _watch_media(self, field: Field, name: str) -> _Watch:
        size = self._counter(f"{name}: bytes")
        measure = self._watch_image(name) if field.kind == "image" else self._watch_sound(name)

        def watch(data: bytes) -> None:
            self._media.append(xxhash.xxh3_64_digest(data))
            size(len(data))
            # Files made elsewhere are unchecked. `inspect` says how many have no figures.
            with contextlib.suppress(BadInputError):
                measure(data)

        return watch

    def _watch_image(self, name: str) -> _Watch:
        widths, heights = self._counter(f"{name}: width"), self._counter(f"{name}: height")

        def watch(data: bytes) -> None:
            width, height = stored_size(data)
            widths(width)
            heights(height)

        return watch

    def _watch_sound(self, name: str) -> _Watch:
        durations = self._counter(f"{name}: milliseconds")
        encodings = self._figures.sounds.setdefault(name, collections.Counter())

        def watch(data: bytes) -> None:
            milliseconds, encoding = _measure_audio(data)
            durations(milliseconds)
            encodings[encoding] += 1

        return watch

    def _counter(self, name: str) -> Callable[[int], None]:
        return self._values.setdefault(name, []).append

    def _fold(self) -> None:
        spreads = self._figures.spreads
        for name, values in self._values.items():
            if values:
                seen = LogHistogram.of(collections.Counter(values))
                spreads[name] = LogHistogram.joined([spreads.get(name, LogHistogram()), seen])
                values.clear()


def named(fields: Sequence[Field]) -> Iterator[tuple[Field, str]]:
    """The fields and all of their parts, each with the name that its figures have."""
    pending = [(field, field.name) for field in fields]
    while pending:
        yield (found := pending.pop())
        pending += _parts(*found)


def _parts(field: Field, name: str) -> list[tuple[Field, str]]:
    if field.kind == "record":
        return [(child, f"{name}/{child.name}") for child in field.children]
    return [(child, f"{name}[]" if child.nullable else name) for child in field.children]


def _each(parts: Sequence[tuple[str, _Watch]], record: Example) -> None:
    for name, watch in parts:
        watch(record[name])


def _digested(value: Any) -> Any:
    """The same, with a hash for each array, and for bytes that may be large. Keys are sorted."""
    if isinstance(value, np.ndarray):
        return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, dict):
        return {key: _digested(value[key]) for key in sorted(value)}
    return list(map(_digested, value)) if isinstance(value, list | tuple) else value


def _measure_audio(data: bytes) -> tuple[int, str]:
    """Returns the milliseconds, and a description such as "FLAC, 16,000 Hz, 1 channel"."""
    from shardwright.media.audio import codec  # Late: it loads libsndfile.

    rate, channels, samples = codec.describe_audio(data)
    return round(1000 * samples / rate), _words(kinds.identify(data), rate, channels)


@functools.lru_cache
def _words(kind: str, rate: int, channels: int) -> str:
    return f"{kind}, {rate:,} Hz, {channels} channel{'s' * (channels > 1)}"
