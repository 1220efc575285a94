"""Makes JSON Lines, Parquet and Avro files, and gives rows of every type for them."""

import datetime
import decimal
import io
import json
import uuid
import zoneinfo

import fastavro
import pandas
import pyarrow as pa
import pyarrow.parquet as pq

NESTED = [
    {
        "id": 2**62 + 1,
        "price": 0.1,
        "ok": False,
        "tags": [],
        "a b/é": "2024-01-01",
        "owner": {"name": "", "pets": [{"age": None, "toys": [[1], []]}]},
        "mixed": 1,
    },
    dict.fromkeys(["id", "price", "ok", "tags", "a b/é", "owner", "mixed"]),
    {
        "id": 0,
        "price": 1e-310,
        "ok": True,
        "tags": ["x", None],
        "a b/é": "null",
        "owner": {"name": None, "pets": []},
        "mixed": {"k": ["1"]},
    },
]


def lines(objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def parquet(table, **options):
    out = io.BytesIO()
    pq.write_table(table, out, **options)
    return out.getvalue()


def avro(types, records, **options):
    fields = [{"name": name, "type": each} for name, each in types.items()]
    out = io.BytesIO()
    fastavro.writer(out, {"type": "record", "name": "R", "fields": fields}, records, **options)
    return out.getvalue()


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
TYPED = {
    "u": (pa.uint64(), 2**64 - 1),
    "i": (pa.int8(), -128),
    "f": (pa.float32(), 0.5),
    "d": (pa.float64(), 0.1),
    "raw": (pa.binary(2), b"\xff\0"),
    "code": (pa.dictionary(pa.int32(), pa.string()), "x"),
    "money": (pa.decimal128(30, 2), decimal.Decimal("1234567890123456789012345.10")),
    "day": (pa.date32(), datetime.date(1, 1, 1)),
    "clock": (pa.time64("us"), datetime.time(23, 59, 59, 1)),
    "lasts": (pa.duration("ms"), datetime.timedelta(-1, 0, 1000)),
    "local": (pa.timestamp("us"), datetime.datetime(9999, 12, 31)),
    "paris": (pa.timestamp("ms", "Europe/Paris"), datetime.datetime(2024, 7, 1, tzinfo=PARIS)),
    "nanos": (pa.timestamp("ns"), pandas.Timestamp(1_700_000_000_123_456_789)),
    "uuid": (pa.uuid(), uuid.UUID(int=5)),
    "days": (pa.list_(pa.struct({"on": pa.date32()})), [{"on": datetime.date(2000, 1, 1)}, None]),
    "reals": (pa.large_list(pa.float64()), [0.1, 0.2]),
    "counts": (pa.map_(pa.string(), pa.int64()), {"a": 1, "b": None}),
}
