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
from shardwright.formats.base import Record, serialize
from shardwright.formats.export import ExampleError, ExportedFile, Layout
from shardwright.schema.field import Example, Field

_MAX_FILE_SIZE = (1 << 32) - 1  # Offsets have 32 bits.
_WORD = 4
_SHAPE_IN_WORDS = 2  # The code for an array's shape as uint32.
_PILLOW_MODES = {1: b"L", 2: b"LA", 3: b"RGB", 4: b"RGBA"}


class _Column(NamedTuple):
    encoding: str
    encode: Callable[[Any], bytes]
    size: int | None = None  # It is None if the size varies.


class Mds:
    def __init__(self, layout: Layout) -> None:
        self._fields, self._columns = layout.fields, _columns(layout)
        self._config = _config(layout)
        self._header = json.dumps(self._config, sort_keys=True).encode()

    def index_name(self, shard_name: str) -> None:
        return None

    def split_into_files(self, examples: Iterable[Example]) -> Iterator[list[bytes]]:
        limit, empty = self._config["size_limit"], 2 * _WORD + len(self._header)
        samples: list[bytes] = []
        size = empty
        for position, sample in enumerate(self._encode_all(examples)):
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

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> None:
        samples = list(serialize(records, self._fields, self._encode_all))
        first = _WORD * (len(samples) + 2) + len(self._header)
        offsets = itertools.accumulate(map(len, samples), initial=first)
        for part in (_words(len(samples), *offsets), self._header, *samples):
            out(part)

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

    def _encode_all(self, examples: Iterable[Example]) -> Iterator[bytes]:
        for position, example in enumerate(examples):
            try:
                yield _sample(self._columns, example)
            except BadInputError as error:
                raise ExampleError(position, str(error)) from error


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


def _sample(columns: Mapping[str, _Column], example: Example) -> bytes:
    values = [(column, column.encode(example[name])) for name, column in columns.items()]
    sizes = _words(*(len(data) for column, data in values if column.size is None))
    return b"".join([sizes, *(data for _, data in values)])


def _columns(layout: Layout) -> dict[str, _Column]:
    fields = sorted(layout.fields, key=lambda field: field.name)
    return {field.name: _column(field, layout.decoded) for field in fields}


def _column(field: Field, decoded: bool) -> _Column:
    """Uses JSON for a null or nested value. It never uses pickle, which runs code when read."""
    native = None if field.nullable else _native_column(field, decoded)
    return native or _Column("json", lambda v: json.dumps(_for_json(field, decoded, v)).encode())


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
