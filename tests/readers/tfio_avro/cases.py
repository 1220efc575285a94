"""Calls to compare with TensorFlow I/O. `original.jsonl` holds what it gave for each."""

import json

from tests.readers.tfio_avro.files import array, enum, mapping, record, write

CASES = {}


def fixed(dtype, shape=(), default=None):
    return "fixed", {"dtype": dtype, "shape": shape, "default_value": default}


def varlen(dtype, rank=1):
    return "varlen", {"dtype": dtype, "rank": rank}


def sparse(index, value, size, **more):
    return "sparse", {
        "dtype": "float32",
        "index_key": index,
        "value_key": value,
        "size": size,
        **more,
    }


def case(name, kind, values, features, reader=None, **options):
    """A case on one file whose records have the one field `x`."""
    files = [[{"x": value} for value in values]]
    whole_case(name, record(x=kind), files, features, reader and record(x=reader), **options)


def whole_case(name, schema, files, features, reader=None, codec="null", **options):
    CASES[name] = schema, files, features, reader or schema, codec, options


def arguments(name, folder):
    schema, files, features, reader, codec, options = CASES[name]
    for number, rows in enumerate(files):
        write(folder / f"{number}.avro", schema, rows, codec, block_size=10)
    given = {"file_pattern": f"{folder}/*.avro", "features": features, "batch_size": 4}
    return {
        **given,
        "reader_schema": json.dumps(reader),
        "shuffle": False,
        "num_epochs": 1,
        **options,
    }


INT, TEXT = {"x": fixed("int32")}, {"x": fixed("string")}
case("boolean", "boolean", [True, False], {"x": fixed("bool")})
case("int", "int", [0, -(2**31), 2**31 - 1, 4], INT)
case("long", "long", [2**63 - 1, -(2**63)], {"x": fixed("int64")})
case("float", "float", [0.1, -2e30], {"x": fixed("float32")})
case("double", "double", [0.1, 1e300], {"x": fixed("float64")})
case("string", "string", ["", "é", "a\0", "long" * 9], TEXT)
case("bytes", "bytes", [b"\xff\0", b""], TEXT)
case("fixed", {"type": "fixed", "name": "Two", "size": 2}, [b"a\0", b"\0\0"], TEXT)
case("enum", enum("A", "B"), ["B", "A", "B"], TEXT)
case(
    "timestamp", {"type": "long", "logicalType": "timestamp-millis"}, [2**60], {"x": fixed("int64")}
)
case("date", {"type": "int", "logicalType": "date"}, [-3, 20000], INT)
case("decimal", {"type": "bytes", "logicalType": "decimal", "precision": 4}, [b"\x01\x02"], TEXT)
case("int as int64", "int", [1], {"x": fixed("int64")})
case("float as float64", "float", [0.5], {"x": fixed("float64")})
case("long as int32", "long", [1], INT)
case("double as float32", "double", [0.5], {"x": fixed("float32")})
case("int as string", "int", [1], TEXT)
case("no such field", "int", [1], {"y": fixed("int32")})
case("no such field, with a default", "int", [1], {"y": fixed("int32", default=1)})
case("scalar as shape [1]", "int", [1, 2], {"x": fixed("int32", [1])})
case("scalar as shape [2]", "int", [1, 2], {"x": fixed("int32", [2])})
case("scalar as varlen", "int", [1, 2], {"x": varlen("int32")})

case("null first", ["null", "int"], [None, 1, None, 2], {"x": fixed("int32", default=-1)})
case("null last", ["string", "null"], [None, "a"], {"x": fixed("string", default="?")})
case("null with no default", ["null", "int"], [1, None], INT)
case("nullable with no null", ["null", "int"], [1, 2], INT)
case("only null", "null", [None], {"x": fixed("int32", default=7)})
case("null double", ["null", "double"], [None, 0.1], {"x": fixed("float64", default=0.5)})
case(
    "null record",
    ["null", record("In", a="int")],
    [{"a": 1}, None],
    {"x.a": fixed("int32", default=9)},
)
case("null array", ["null", array("int")], [[1], None, [2]], {"x[*]": varlen("int32")})
case("null item", array(["null", "int"]), [[1, None, 2]], {"x[*]": varlen("int32")})
case("null item, dense", array(["null", "int"]), [[1, None]], {"x[*]": fixed("int32", [2], [8, 9])})
case(
    "null item, open shape",
    array(["null", "int"]),
    [[1, None]],
    {"x[*]": fixed("int32", [None], 9)},
)
case("union of texts", ["string", "bytes"], ["a", b"b"], TEXT)
case("union, one branch used", ["int", "string"], [1, 2], INT)
case("union, wrong branch", ["int", "string"], [1, "a"], INT)
case(
    "union of floats",
    ["float", "double"],
    [("float", 0.5), ("double", 0.1)],
    {"x": fixed("float64")},
)
case("branch", ["int", "string"], [1, 2], {"x:int": fixed("int32")})
case("branch, with others", ["int", "string"], [1, "a", 3], {"x:int": fixed("int32", default=0)})
case("branch, with null", ["null", "int"], [1, None, 3], {"x:int": fixed("int32", default=0)})
case(
    "branch in an array",
    array(["int", "string"]),
    [[1, "a", 3], ["b"]],
    {"x[*]:int": varlen("int32")},
)

INTS, RAGGED = array("int"), [[1, 2], [], [3, 4, 5], [6]]
case("varlen", INTS, RAGGED, {"x[*]": varlen("int32")})
case("varlen, all empty", INTS, [[], []], {"x[*]": varlen("int32")})
case("varlen of text", array("string"), [["a", ""], ["b"]], {"x[*]": varlen("string")})
case("varlen with no [*]", INTS, RAGGED, {"x": varlen("int32")})
case("varlen, rank too high", INTS, RAGGED, {"x[*]": varlen("int32", 2)})
case(
    "rank 2",
    array(INTS),
    [[[1], [2, 3]], [[4, 5, 6]], [[7]], [[8]]],
    {"x[*][*]": varlen("int32", 2)},
)
case("rank 2 with gaps", array(INTS), [[[], [2]], [], [[3], []]], {"x[*][*]": varlen("int32", 2)})
case("rank 2, given as 1", array(INTS), [[[1], [2, 3]]], {"x[*][*]": varlen("int32")})
case("dense", INTS, [[1, 2], [3, 4]], {"x[*]": fixed("int32", [2])})
case("dense of one", INTS, [[1], [3]], {"x[*]": fixed("int32", [1])})
case("dense of one as a scalar", INTS, [[1], [3]], {"x[*]": fixed("int32")})
case("dense as a scalar", INTS, [[1, 2], [3, 4]], {"x[*]": fixed("int32")})
case("dense, reshaped", INTS, [[1, 2, 3, 4]], {"x[*]": fixed("int32", [2, 2])})
case("dense, short", INTS, [[1, 2], [3]], {"x[*]": fixed("int32", [2])})
case("dense, long", INTS, [[1, 2, 3]], {"x[*]": fixed("int32", [2])})
case("dense, padded", INTS, RAGGED, {"x[*]": fixed("int32", [3], [7, 8, 9])})
case("dense, padded with a scalar", INTS, RAGGED, {"x[*]": fixed("int32", [3], 0)})
case("dense, open shape", INTS, RAGGED, {"x[*]": fixed("int32", [None], -1)})
case("dense, open shape, even", INTS, [[1, 2], [3, 4]], {"x[*]": fixed("int32", [None])})
case("dense, open shape, uneven", INTS, RAGGED, {"x[*]": fixed("int32", [None])})
case("matrix", array(INTS), [[[1, 2], [3, 4]]] * 4, {"x[*][*]": fixed("int32", [2, 2])})
case("matrix, flattened", array(INTS), [[[1, 2], [3, 4]]], {"x[*][*]": fixed("int32", [4])})
case(
    "matrix, padded",
    array(INTS),
    [[[1], [3, 4]], [[5]]],
    {"x[*][*]": fixed("int32", [2, 2], [[6, 7], [8, 9]])},
)
case("index", INTS, [[1, 2], [3, 4, 5]], {"x[1]": fixed("int32"), "x[0]": fixed("int32")})
case("index past the end", INTS, [[1, 2, 3, 4], [3]], {"x[3]": fixed("int32")})
case(
    "index past the end, with a default",
    INTS,
    [[1, 2, 3, 4], [3]],
    {"x[3]": fixed("int32", default=0)},
)
case("index, then all", array(INTS), [[[1], [2, 3]], [[4], [5]]], {"x[1][*]": varlen("int32")})
case("map", mapping("int"), [{"a": 1, "b": 2}, {"b": 3}], {"x['b']": fixed("int32")})
case("map, no such key", mapping("int"), [{"a": 1}, {}], {"x['a']": fixed("int32")})
case(
    "map, no such key, with a default",
    mapping("int"),
    [{"a": 1}, {}],
    {"x['a']": fixed("int32", default=0)},
)
case(
    "map of records",
    mapping(record("In", a=INTS)),
    [{"k": {"a": [1, 2]}}],
    {"x['k'].a[*]": varlen("int32")},
)

PERSON = record(
    "Person", name=record("Name", first="string", last="string"), job="string", age="int"
)
PEOPLE = [
    [
        {"name": {"first": first, "last": last}, "job": job, "age": age}
        for first, last, job, age in row
    ]
    for row in (
        [("Al", "Al", "cook", 30), ("Bo", "Ek", "vet", 40), ("Cy", "Ek", "cook", 50)],
        [("Di", "Oh", "vet", 60)],
        [("Ed", "Ed", "cook", 70)],
    )
]
case("nested", PERSON, PEOPLE[0], {"x.name.first": fixed("string"), "x.age": fixed("int32")})
case("all, nested", array(PERSON), PEOPLE, {"x[*].name.last": varlen("string")})
case("index, nested", array(PERSON), PEOPLE, {"x[0].name.last": fixed("string")})
case("filter", array(PERSON), PEOPLE, {"x[job='cook'].age": varlen("int32")})
case("filter, reversed", array(PERSON), PEOPLE, {"x['vet'=job].name.first": varlen("string")})
case("filter, nested", array(PERSON), PEOPLE, {"x[name.last='Ek'].age": varlen("int32")})
case("filter, two fields", array(PERSON), PEOPLE, {"x[name.first=name.last].age": varlen("int32")})
case("filter, no match", array(PERSON), PEOPLE, {"x[job='spy'].age": varlen("int32")})
case("filter, dense", array(PERSON), PEOPLE[:2], {"x[job='vet'].age": fixed("int32", [1])})
whole_case(
    "filter from the top",
    record(wanted="string", x=array(PERSON)),
    [[{"wanted": job, "x": row} for job, row in zip(["cook", "vet", "vet"], PEOPLE, strict=True)]],
    {"x[job=@wanted].age": varlen("int32")},
)

CELLS = array(record("Cell", i="long", j="long", v="float"))
GRID = [[{"i": 3, "j": 0, "v": 0.5}, {"i": 1, "j": 2, "v": 1.5}], [], [{"i": 0, "j": 1, "v": 2.5}]]
case("sparse", CELLS, GRID, {"x": sparse("i", "v", 5)})
case("sparse, said to be sorted", CELLS, GRID, {"x": sparse("i", "v", 5, already_sorted=True)})
case("sparse, two indexes", CELLS, GRID, {"x": sparse(["j", "i"], "v", [3, 5])})
case("sparse, index too large", CELLS, GRID, {"x": sparse("i", "v", 2)})
case("sparse and its values", CELLS, GRID, {"x": sparse("i", "v", 5), "x[*].j": varlen("int64")})
whole_case(
    "sparse from the top",
    record(i=array("long"), v=array("float")),
    [[{"i": [2, 0], "v": [0.5, 1.5]}, {"i": [1], "v": [2.5]}]],
    {"any": sparse("@i[*]", "@v[*]", 3)},
)

case("int read as long", "int", [1], {"x": fixed("int64")}, "long")
case("long read as double", "long", [2**53 + 1], {"x": fixed("float64")}, "double")
case("float read as double", "float", [0.1], {"x": fixed("float64")}, "double")
case("string read as bytes", "string", ["a"], TEXT, "bytes")
case("long read as int", "long", [1], INT, "int")
case("read as nullable", "int", [1], INT, ["null", "int"])
case("read as not nullable", ["null", "int"], [1, 2], INT, "int")
case(
    "null read as not nullable", ["null", "int"], [1, None], {"x": fixed("int32", default=0)}, "int"
)
case("enum in another order", enum("A", "B"), ["A", "B"], TEXT, enum("C", "B", "A"))
case("enum that lost a symbol", enum("A", "B"), ["A", "B"], TEXT, enum("A"))
case("enum with a default", enum("A", "B"), ["A", "B"], TEXT, enum("A", "Z", default="Z"))
OLD, ROWS = record(a="int", b="string"), [[{"a": 1, "b": "p"}, {"a": 2, "b": "q"}]]
A, B, C = {"a": fixed("int32")}, {"b": fixed("string")}, {"c": fixed("int32")}
whole_case("field dropped", OLD, ROWS, B, record(b="string"))
whole_case("fields swapped", OLD, ROWS, A | B, record(b="string", a="int"))
whole_case("field added", OLD, ROWS, A | C, record(a="int", c=("int", {"default": 5})))
whole_case("field added with no default", OLD, ROWS, C, record(a="int", c="int"))
whole_case(
    "array added", OLD, ROWS, {"c[*]": varlen("int32")}, record(a="int", c=(INTS, {"default": [5]}))
)
whole_case("field renamed", OLD, ROWS, C, record(c=("int", {"aliases": ["a"]})))
whole_case("record renamed", OLD, ROWS, A, record("Other", a="int"))

for codec in ("deflate", "snappy", "zstandard", "bzip2", "xz"):
    whole_case(codec, OLD, ROWS, A | B, codec=codec)

FILES = [
    [{"x": 100 * file + n} for n in range(size)] for file, size in enumerate([9, 2, 0, 13, 4, 6])
]
for name, options in {
    "several files": {},
    "two epochs": {"num_epochs": 2, "batch_size": 10},
    "endless": {"num_epochs": None, "batch_size": 7},
    "no epochs": {"num_epochs": 0},
    "in threes": {"batch_size": 3},
    "final batch dropped": {"drop_final_batch": True},
    "one read": {"num_parallel_reads": 1},
    "two reads": {"num_parallel_reads": 2},
    "three reads": {"num_parallel_reads": 3},
    "sixteen reads": {"num_parallel_reads": 16},
    "small buffers": {"reader_buffer_size": 64, "prefetch_buffer_size": 0},
    "no such file": {"file_pattern": "no-such-folder/*.avro"},
}.items():
    whole_case(name, record(x="int"), FILES, INT, **options)
