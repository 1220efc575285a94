"""Gathers the statistics of stored examples while they are written."""

import collections
import contextlib
import marshal
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from shardwright.errors import BadInputError
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.schema.field import MEDIA, Example, Field, walk

_FLUSH_EVERY = 1024
_Observer = Callable[[Any], None]


class StatisticsCollector:
    """Gathers statistics, and an 8-byte fingerprint of each example to find duplicates by.

    If an example has media, the fingerprint covers only that, so a photo is a duplicate whatever
    its name or label. Otherwise it covers every feature except the `incidental` ones.
    """

    def __init__(self, fields: Sequence[Field], incidental: Collection[str] = ()) -> None:
        self.fingerprints = bytearray()
        self._statistics = FeatureStatistics()
        self._values: dict[str, list[int]] = {}  # These are not yet in a histogram.
        self._media: list[bytes] = []
        self._observers = [
            (f.name, observe) for f in fields if (observe := self._observer(f, f.name))
        ]
        compared = [field for field in fields if field.name not in incidental] or fields
        self._content = operator.itemgetter(*(field.name for field in compared))
        self._irregular = [
            field.name
            for field in compared
            if any(part.kind in ("tensor", "bytes", "map") for part in walk([field]))
        ]

    def add(self, example: Example) -> Example:
        for name, observe in self._observers:
            observe(example[name])
        if self._media:
            self.fingerprints += xxhash.xxh3_64_digest(b"".join(self._media))
            self._media.clear()
        else:
            plain = example
            if self._irregular:
                plain = example | {name: _digested(example[name]) for name in self._irregular}
            # Version 2 serializes equal values identically, whichever objects hold them.
            self.fingerprints += xxhash.xxh3_64_digest(marshal.dumps(self._content(plain), 2))
        if not len(self.fingerprints) % (8 * _FLUSH_EVERY):
            self._flush()
        return example

    def statistics(self) -> FeatureStatistics:
        self._flush()
        return self._statistics

    def _observer(self, field: Field, name: str) -> _Observer | None:
        observe = self._non_null_observer(field, name)
        if not field.nullable:
            return observe
        nulls = self._statistics.nulls
        nulls[name] = 0

        def observe_nullable(value: Any) -> None:
            if value is None:
                nulls[name] += 1
            elif observe:
                observe(value)

        return observe_nullable

    def _non_null_observer(self, field: Field, name: str) -> _Observer | None:
        if field.kind == "record":
            parts = [(c.name, w) for c, n in _parts(field, name) if (w := self._observer(c, n))]
            return (lambda record: _observe_parts(parts, record)) if parts else None
        if field.kind in ("list", "map"):
            return self._container_observer(field, name)
        if field.kind == "label":
            counts = self._statistics.classes.setdefault(name, collections.Counter())

            def count_label(label: int) -> None:
                counts[label] += 1

            return count_label
        if field.kind in ("text", "bytes"):
            unit = "characters" if field.kind == "text" else "bytes"
            count = self._counter(f"{name}: {unit}")
            return lambda value: count(len(value))
        return self._media_observer(field, name) if field.kind in MEDIA else None

    def _container_observer(self, field: Field, name: str) -> _Observer | None:
        inner = self._observer(*_parts(field, name)[0])
        count = self._counter(f"{name}: frames") if field.element.kind == "image" else None

        def observe(values: Any) -> None:
            if count:
                count(len(values))
            for value in values.values() if field.kind == "map" else values:
                inner(value)  # type: ignore[misc]

        return observe if inner else None

    def _media_observer(self, field: Field, name: str) -> _Observer:
        codec, count_size = field.codec(), self._counter(f"{name}: bytes")
        counters = [self._counter(f"{name}: {measure}") for measure in codec.MEASURES]
        encodings: collections.Counter[str] = collections.Counter()
        if codec.HAS_ENCODINGS:
            encodings = self._statistics.sounds.setdefault(name, encodings)

        def observe(data: bytes) -> None:
            self._media.append(xxhash.xxh3_64_digest(data))
            count_size(len(data))
            # The media of external files is unchecked. `inspect` reports how many had no measures.
            with contextlib.suppress(BadInputError):
                values, encoding = codec.measure(data)
                for count, value in zip(counters, values, strict=True):
                    count(value)
                if encoding:
                    encodings[encoding] += 1

        return observe

    def _counter(self, name: str) -> Callable[[int], None]:
        return self._values.setdefault(name, []).append

    def _flush(self) -> None:
        spreads = self._statistics.spreads
        for name, values in self._values.items():
            if values:
                seen = LogHistogram.of(collections.Counter(values))
                spreads[name] = LogHistogram.merge([spreads.get(name, LogHistogram()), seen])
                values.clear()


def named(fields: Sequence[Field]) -> Iterator[tuple[Field, str]]:
    """Yields the fields and their descendants, each with its name in the statistics."""
    pending = [(field, field.name) for field in fields]
    while pending:
        yield (found := pending.pop())
        pending += _parts(*found)


def _parts(field: Field, name: str) -> list[tuple[Field, str]]:
    if field.kind == "record":
        return [(child, f"{name}/{child.name}") for child in field.children]
    return [(child, f"{name}[]" if child.nullable else name) for child in field.children]


def _observe_parts(parts: Sequence[tuple[str, _Observer]], record: Example) -> None:
    for name, observe in parts:
        observe(record[name])


def _digested(value: Any) -> Any:
    """Returns the value with a hash in place of each array or byte string, and with sorted keys."""
    if isinstance(value, np.ndarray):
        return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, dict):
        return {key: _digested(value[key]) for key in sorted(value)}
    return list(map(_digested, value)) if isinstance(value, list | tuple) else value
