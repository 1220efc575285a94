"""Writes MDS, the format of MosaicML Streaming, without that library or PyTorch.

A file has a count, the offset of each sample and of the end, the columns as JSON, and the samples.
A sample has the sizes of its variable-size columns, and then every column in name order.
"""

import base64
import functools
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import BadInputError
from shardwright.formats.base import Record, group_into_blocks
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.formats.serialized import Stored, examples_of
from shardwright.schema import batch_rows
from shardwright.schema.field import Field, walk
from shardwright.storage.base import WriteBytes

_MAX_FILE_SIZE = (1 << 32) - 1  # Offsets have 32 bits.
_WORD = 4
_WRITE_SIZE = 1 << 20
_SHAPE_IN_WORDS = 2  # The code for an array's shape as uint32.
_PILLOW_MODES = {1: b"L", 2: b"LA", 3: b"RGB", 4: b"RGBA"}


class _Column(NamedTuple):
    encoding: str
    encode: Callable[[Any], bytes]
    size: int | None = None  # It is None if the size varies.


class Mds:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._columns = layout, _columns(layout)
        self._config = _config(layout)
        self._header = json.dumps(self._config, sort_keys=True).encode()

    def index_name(self, shard_name: str) -> None:
        return None

    def split_into_files(self, stored: Iterable[Stored]) -> Iterator[list[bytes]]:
        limit, empty = self._config["size_limit"], 2 * _WORD + len(self._header)
        samples: list[bytes] = []
        size = empty
        for position, sample in enumerate(self._encode_all(stored)):
            needed = _WORD + len(sample)
            if empty + needed > limit:
                raise ExampleError.too_large(position, empty + needed, limit)
            if size + needed > limit:
                yield samples
                samples, size = [], empty
            samples.append(sample)
            size += needed
        if samples:
            yield samples

    def write(self, records: Iterable[Record], out: WriteBytes) -> None:
        samples: Any = list(records)  # They are bytes, from `split_into_files`.
        first = _WORD * (len(samples) + 2) + len(self._header)
        offsets = itertools.accumulate(map(len, samples), initial=first)
        out(_words(len(samples), *offsets) + self._header)
        for _, group in group_into_blocks(samples, _WRITE_SIZE):
            out(b"".join(group))

    def metadata(
        self, splits: Mapping[str, Sequence[ExportedFile]], digest: str
    ) -> dict[str, bytes]:
        def index(files: Sequence[ExportedFile]) -> bytes:
            shards = [
                {
                    **self._config,
                    "raw_data": {"basename": file.name, "bytes": file.size, "hashes": {}},
                    "samples": file.examples,
                    "zip_data": None,
                }
                for file in files
            ]
            return json.dumps({"shards": shards, "version": 2}, sort_keys=True).encode()

        return {f"{name}/index.json": index(files) for name, files in splits.items()}

    def _encode_all(self, stored: Iterable[Stored]) -> Iterator[bytes]:
        fields, position = self._layout.fields, 0
        # Pixels can take any multiple of their stored size, so they go one example at a time.
        for found in examples_of(stored, fields) if self._layout.decoded else stored:
            if isinstance(found, dict):
                values = {name: [value] for name, value in found.items()}
            else:
                values = batch_rows.to_columns(found, fields)
            try:
                samples = _samples(self._columns, values)
            except BadInputError as error:  # Only decoding fails.
                raise ExampleError(position, str(error)) from error
            position += len(samples)
            yield from samples


def _config(layout: Layout) -> dict[str, Any]:
    columns = _columns(layout)
    return {
        "version": 2,
        "format": "mds",
        "compression": None,
        "hashes": [],
        "size_limit": min(layout.file_size, _MAX_FILE_SIZE),
        "column_names": list(columns),
        "column_encodings": [column.encoding for column in columns.values()],
        "column_sizes": [column.size for column in columns.values()],
    }


def _samples(columns: Mapping[str, _Column], values: Mapping[str, list[Any]]) -> list[bytes]:
    """Takes the values of each column, and returns each row."""
    encoded = {name: list(map(column.encode, values[name])) for name, column in columns.items()}
    sizes = [map(len, encoded[name]) for name, column in columns.items() if column.size is None]
    heads = [map(struct.Struct(f"<{len(sizes)}I").pack, *sizes)] if sizes else []
    return list(map(b"".join, zip(*heads, *encoded.values(), strict=True)))


def _columns(layout: Layout) -> dict[str, _Column]:
    fields = sorted(layout.fields, key=lambda field: field.name)
    return {field.name: _column(field, layout.decoded) for field in fields}


def _column(field: Field, decoded: bool) -> _Column:
    """Uses JSON for a null or nested value. It never uses pickle, which runs code when read."""
    native = None if field.nullable else _native_column(field, decoded)
    return native or _Column("json", _json_encoder(field, decoded))


def _json_encoder(field: Field, decoded: bool) -> Callable[[Any], bytes]:
    if field.kind == "bool":
        return {None: b"null", False: b"false", True: b"true"}.__getitem__
    if field.held_as == "int":
        return lambda value: b"null" if value is None else b"%d" % value
    if any(part.held_as in ("bytes", "tensor") for part in walk([field])):
        return lambda value: json.dumps(_for_json(field, decoded, value)).encode()
    return lambda value: json.dumps(value).encode()


def _native_column(field: Field, decoded: bool) -> _Column | None:
    if field.kind == "image" and decoded:
        return _Column(
            f"ndarray:{field.dtype or 'uint8'}", lambda v: _array(field.codec().decode(v))
        )
    if field.kind == "list" and field.element.kind == "image" and not field.element.nullable:
        if not decoded:
            return _Column("list[jpeg]", _list)  # Its reader opens PNG too.
        if not field.element.dtype:
            frame = functools.partial(_pillow_image, field.element)
            return _Column("list[pil]", lambda frames: _list(list(map(frame, frames))))
    if field.kind == "tensor" and field.dtype != "bool" and field.shape and all(field.shape):
        return _Column(f"ndarray:{field.dtype}", _array)
    number = "uint64" if field.dtype == "uint64" else "int"
    return {
        "bytes": _Column("bytes", bytes),
        "text": _Column("str", str.encode),
        "int": _Column(number, struct.Struct("<q" if number == "int" else "<Q").pack, 8),
        "float": _Column("float32", struct.Struct("<f").pack, 4),
        "double": _Column("float64", struct.Struct("<d").pack, 8),
    }.get(field.held_as)


def _for_json(field: Field, decoded: bool, value: Any) -> Any:
    if value is None:
        return None
    if field.kind == "image" and decoded:
        array = field.codec().decode(value)
        return {"data": base64.b64encode(array.tobytes()).decode(), "shape": array.shape}
    if field.kind == "list":
        return [_for_json(field.element, decoded, each) for each in value]
    if field.kind == "map":
        return {key: _for_json(field.element, decoded, each) for key, each in value.items()}
    if field.kind == "record":
        return {each.name: _for_json(each, decoded, value[each.name]) for each in field.children}
    if field.kind == "tensor":
        return value.tolist()
    return base64.b64encode(value).decode() if field.held_as == "bytes" else value


def _array(array: np.ndarray) -> bytes:
    return bytes([array.ndim << 2 | _SHAPE_IN_WORDS]) + _words(*array.shape) + array.tobytes()


def _pillow_image(field: Field, data: bytes) -> bytes:
    array = field.codec().decode(data)
    height, width, channels = array.shape
    mode = _PILLOW_MODES[channels]
    return _words(width, height, len(mode)) + mode + array.tobytes()


def _list(elements: Sequence[bytes]) -> bytes:
    return b"".join([_words(0, len(elements), *map(len, elements)), *elements])


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)
