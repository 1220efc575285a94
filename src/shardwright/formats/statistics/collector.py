"""Gathers the statistics of stored examples while they are written."""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from shardwright.errors import BadInputError
from shardwright.formats.statistics.fingerprints import Fingerprinter
from shardwright.formats.statistics.summary import FeatureStatistics, LogHistogram
from shardwright.media import Codec
from shardwright.schema.field import MEDIA, Example, Field, walk

_FLUSH_EVERY, _FLUSH_LENGTHS = 1024, 1 << 16
_UNITS = {"text": "characters", "bytes": "bytes"}
_Observer = Callable[[Any], None]


class StatisticsCollector:
    """Gathers statistics, and an 8-byte fingerprint of each example to find duplicates by.

    If an example has media, the fingerprint covers only that, so a photo is a duplicate whatever
    its name, label or mask. Otherwise it covers every feature except the `incidental` ones.
    """

    def __init__(self, fields: Sequence[Field], incidental: Collection[str] = ()) -> None:
        self.fingerprints = bytearray()
        self._statistics, self._included = FeatureStatistics(), FeatureStatistics()
        self._values: dict[str, list[int]] = {}  # These are not yet in a histogram.
        self._media: list[bytes] = []
        self._codecs: dict[str, Codec] = {}
        self._has_other_media = any(f.kind in MEDIA and not f.is_mask for f in walk(fields))
        self._observers = [
            (f.name, observe) for f in fields if (observe := self._observer(f, f.name))
        ]
        self._fields = fields
        self._media_fields = [field for field in fields if field.kind in MEDIA]
        self._has_nested_media = any(p.kind in MEDIA for f in fields for p in walk(f.children))
        self._lengths: dict[str, list[np.ndarray]] = {}  # The same, for batches.
        self._fingerprinter = Fingerprinter(
            [f for f in fields if f.name not in incidental] or fields
        )

    def add(self, record: Any) -> Any:
        """Takes a stored example or a stored batch, and returns it."""
        if not isinstance(record, dict):
            return self._add_batch(record)
        for name, observe in self._observers:
            observe(record[name])
        if self._media:
            self.fingerprints += xxhash.xxh3_64_digest(b"".join(self._media))
            self._media.clear()
        else:
            self.fingerprints += self._fingerprinter.of_example(record)
        if not len(self.fingerprints) % (8 * _FLUSH_EVERY):
            self._flush()
        return record

    def statistics(self) -> FeatureStatistics:
        self._flush()
        return FeatureStatistics.merge([self._statistics, self._included])

    def include(self, fingerprints: bytes, statistics: FeatureStatistics) -> None:
        """Adds what another collector has gathered from the next examples."""
        self.fingerprints += fingerprints
        self._included = FeatureStatistics.merge([self._included, statistics])

    def _add_batch(self, batch: Any) -> Any:
        media = self._media_fields
        if self._has_nested_media or any(batch[field.name].null_count for field in media):
            from shardwright.schema import batch_rows  # Late: only a batch needs pyarrow.

            # Its rows differ in how many files they have, and a fingerprint covers those of a row.
            for example in batch_rows.to_examples(batch, self._fields):
                self.add(example)
            return batch
        for field in self._fields:
            self._observe_column(field, field.name, batch[field.name])
        hashes = []
        for field in media:
            files = batch[field.name].to_numpy(zero_copy_only=False).tolist()
            self._observe_files(field.name, files)
            if not (field.is_mask and self._has_other_media):
                hashes.append(map(xxhash.xxh3_64_digest, files))
        if media:
            rows = map(b"".join, zip(*hashes, strict=True))
            self.fingerprints += b"".join(map(xxhash.xxh3_64_digest, rows))
        else:
            self.fingerprints += self._fingerprinter.of_batch(batch)
        waiting = [sum(map(len, each)) for each in self._lengths.values()]
        if max([0, *waiting, *map(len, self._values.values())]) > _FLUSH_LENGTHS:
            self._flush()
        return batch

    def _observe_column(self, field: Field, name: str, values: Any) -> None:
        import pyarrow.compute as pc  # Late: only a batch needs pyarrow.

        from shardwright.formats import row_writers

        if field.nullable:
            self._statistics.nulls[name] += values.null_count
        if not (field.children or field.kind in ("label", "text", "bytes")):
            return
        values = values.drop_null() if values.null_count else values
        if field.children:
            parts = values.flatten().field("value") if field.kind == "map" else values.flatten()
            columns = parts if field.kind == "record" else [parts]
            for part, column in zip(_parts(field, name), columns, strict=True):
                self._observe_column(*part, column)
        elif field.kind == "label":
            self._statistics.classes[name].update(_counts(values.to_numpy()))
        else:
            lengths = self._lengths.setdefault(f"{name}: {_UNITS[field.kind]}", [])
            if field.kind == "text":
                lengths.append(row_writers.count_characters(values))
            else:
                lengths.append(pc.binary_length(values).to_numpy())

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
            count = self._counter(f"{name}: {_UNITS[field.kind]}")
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
        codec = self._codecs[name] = field.codec()
        for unit in ("bytes", *codec.MEASURES):
            self._counter(f"{name}: {unit}")
        if codec.HAS_ENCODINGS:
            self._statistics.sounds.setdefault(name, collections.Counter())

        def observe(data: bytes) -> None:
            if not (field.is_mask and self._has_other_media):
                self._media.append(xxhash.xxh3_64_digest(data))
            self._observe_files(name, [data])

        return observe

    def _observe_files(self, name: str, files: Sequence[bytes]) -> None:
        codec, measured = self._codecs[name], []
        self._values[f"{name}: bytes"] += map(len, files)
        for data in files:
            try:
                measured.append(codec.measure(data))
            except BadInputError:
                continue  # The media of external files is unchecked. `inspect` counts these.
        for place, measure in enumerate(codec.MEASURES):
            self._values[f"{name}: {measure}"] += [values[place] for values, _ in measured]
        if codec.HAS_ENCODINGS:
            self._statistics.sounds[name].update(kind for _, kind in measured if kind)

    def _counter(self, name: str) -> Callable[[int], None]:
        return self._values.setdefault(name, []).append

    def _flush(self) -> None:
        spreads = self._statistics.spreads
        for name, values in self._values.items():
            counts = collections.Counter(values)
            if lengths := self._lengths.pop(name, None):
                counts.update(_counts(np.concatenate(lengths)))
            if counts:
                seen = LogHistogram.of(counts)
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


def _counts(values: np.ndarray) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
