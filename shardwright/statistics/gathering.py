"""Takes the measure of plain examples as they pass."""

import collections
import contextlib
import marshal
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import xxhash

from shardwright.errors import BadInputError
from shardwright.images.decode import stored_size
from shardwright.schema import MEDIA, Example, Field, walk
from shardwright.statistics.figures import Figures
from shardwright.statistics.spread import Spread

_FOLD_EVERY = 1024
_Watch = Callable[[Any], None]


class Gatherer:
    """`fingerprints` has 8 bytes for each example, which are equal for duplicates.

    Where there is media, only that is compared, so that a photo counts whatever its name or label.
    Otherwise all is, but for the `incidental` features.
    """

    def __init__(self, fields: Sequence[Field], incidental: Collection[str | None] = ()) -> None:
        self.fingerprints = bytearray()
        self._figures = Figures()
        self._values: dict[str, list[int]] = {}  # Not yet in a spread.
        self._media: list[bytes] = []
        self._names = {field.name for field in fields}
        self._example: Example = {}
        self._watches = [(f.name, watch) for f in fields if (watch := self._watch(f, f.name))]
        compared = [field.name for field in fields if field.name not in incidental]
        self._content = operator.itemgetter(*compared or self._names)
        self._has_blobs = any(field.kind in ("tensor", "bytes") for field in walk(fields))

    def add(self, example: Example) -> Example:
        self._example = example
        for name, watch in self._watches:
            watch(example[name])
        if self._media:
            self.fingerprints += xxhash.xxh3_64_digest(b"".join(self._media))
            self._media.clear()
        else:
            content = self._content(example)
            # Version 2 spells equal values alike, whichever objects hold them.
            spelled = marshal.dumps(_digested(content) if self._has_blobs else content, 2)
            self.fingerprints += xxhash.xxh3_64_digest(spelled)
        self._example = {}
        if not len(self.fingerprints) % (8 * _FOLD_EVERY):
            self._fold()
        return example

    def figures(self) -> Figures:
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
            parts = [
                (c.name, w) for c in field.children if (w := self._watch(c, f"{name}/{c.name}"))
            ]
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
        inner = self._watch(field.element, f"{name}[]" if field.element.nullable else name)
        count = self._counter(f"{name}: frames") if field.element.kind == "image" else None

        def watch(values: Any) -> None:
            if count:
                count(len(values))
            for value in values.values() if field.kind == "map" else values:
                inner(value)  # type: ignore[misc]

        return watch if inner else None

    def _watch_media(self, field: Field, name: str) -> _Watch:
        size = self._counter(f"{name}: bytes")
        measures = ("width", "height") if field.kind == "image" else ("milliseconds",)
        counters = [self._counter(f"{name}: {measure}") for measure in measures]
        is_described = name == "audio" and {"num_samples", "sample_rate"} <= self._names

        def watch(data: bytes) -> None:
            self._media.append(xxhash.xxh3_64_digest(data))
            size(len(data))
            # Files made elsewhere are unchecked. One that has no header has no such figures.
            with contextlib.suppress(BadInputError):
                if field.kind == "image":
                    found: Sequence[int] = stored_size(data)
                else:
                    found = [_milliseconds(self._example if is_described else None, data)]
                for count, value in zip(counters, found, strict=False):
                    count(value)

        return watch

    def _counter(self, name: str) -> Callable[[int], None]:
        return self._values.setdefault(name, []).append

    def _fold(self) -> None:
        spreads = self._figures.spreads
        for name, values in self._values.items():
            if values:
                seen = Spread.of(collections.Counter(values))
                spreads[name] = Spread.joined([spreads.get(name, Spread()), seen])
                values.clear()


def _each(parts: Sequence[tuple[str, _Watch]], record: Example) -> None:
    for name, watch in parts:
        watch(record[name])


def _milliseconds(described: Example | None, data: bytes) -> int:
    if not (described and described["sample_rate"] and described["num_samples"]):
        from shardwright.audio import codec  # Late: it loads libsndfile.

        described = codec.describe(data)._asdict()
    return round(1000 * described["num_samples"] / described["sample_rate"])


def _digested(value: Any) -> Any:
    """The same, with a hash for each array, and for bytes that may be large."""
    if isinstance(value, np.ndarray):
        return value.shape, xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value)
    if isinstance(value, dict):
        return {key: _digested(each) for key, each in value.items()}
    return list(map(_digested, value)) if isinstance(value, list | tuple) else value
