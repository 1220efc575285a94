"""Splits, the editable schema, and columns of media."""

import collections
import json

import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.table import Table
from shardwright.schema.splits import splits_of
from tests.support import samples


def numbers(start, stop, header="n,user\n"):
    return header + "".join(f"{n},u{n % 50}\n" for n in range(start, stop))


def by_split(result, column="n"):
    return {name: [r[column] for r in samples.examples(result, name)] for name in result.splits}


def test_splits_come_from_folders_or_file_names(build, tmp_path):
    files = {
        "Train/part-2.csv": numbers(0, 2),
        "Train/part-10.csv": numbers(2, 3),
        "Train/_SUCCESS": "",
        "reviews_test-00000-of-00001.csv": "n\n9\n",
        "README.md": "",
    }
    source = samples.write_files(tmp_path / "in", {k: v.encode() for k, v in files.items()})
    result = build(source)
    assert by_split(result) == {"test": [9], "train": [0, 1, 2]}
    assert samples.examples(result, "test") == [{"n": 9, "user": None}]
    assert (
        samples.contents(
            build(samples.archive(tmp_path / "in.zip", samples.contents(source))).path
        ).keys()
        == samples.contents(result.path).keys()
    )
    (source / "submission.csv").write_text("n\n1\n")
    with pytest.raises(BuildError, match=r"submission\.csv: its path names no split"):
        build(source)


@pytest.mark.parametrize(
    "expected",
    [
        {"split=train/part-0.csv": "train", "split=test/part-0.csv": "test"},
        {"TrainData.csv": "train", "train2Data.csv": "train", "TEST_data.csv": "test"},
        {"dev_matched-0-of-1.csv": "dev_matched", "dev_other-0-of-1.csv": "dev_other"},
        {"eval/train.csv": "eval_train", "eval/test.csv": "eval_test"},
        {"train-0-of-1.csv": "train", "unsupervised-0-of-1.csv": "unsupervised"},
        {"bike_train-0-of-1": "train", "cup_train-0-of-1": "train", "contest.csv": None},
        {"ptb.char.train.txt": "train", "wiki.Valid.raw.gz": "valid", "cooking.test": "test"},
        {"train.eval.csv": "train", "dev/a.test.csv": "dev", "a.train.test.csv": None},
        {"data-0-of-2.csv": None, "data-1-of-2.csv": None},
    ],
)
def test_the_split_that_a_path_names(expected):
    assert splits_of(expected) == expected


def test_a_delta_table_is_refused_and_sparks_leavings_are_not_data(build, tmp_path):
    files = {"_extra/a.csv": b"n\n1\n", "part-00001-x.csv": b"", "_SUCCESS": b""}
    source = samples.write_files(tmp_path / "in", files)
    assert samples.examples(build(source)) == [{"n": 1}]
    with pytest.raises(BuildError, match="deleted rows"):
        build(samples.write_files(source, {"_delta_log/0.json": b"{}"}))


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        ("1 0 -1", [1, 0, -1], ["0", "1"]),
        ("2 NA 0", [2, None, 0], ["0", "1", "2"]),
        ("900001 5 10", [2, 0, 1], ["5", "10", "900001"]),
        ("NA b a", [0, 2, 1], ["NA", "a", "b"]),
    ],
)
def test_labels_that_are_numbers_keep_them(cells, labels, classes, build):
    result = build("\n".join(["y", *cells.split()]), label_column="y")
    assert by_split(result, "y") == {"train": labels}
    assert shardwright.open(result.path).class_names == classes


def test_a_schema_names_and_orders_the_classes(rows, tmp_path):
    (tmp_path / "schema").write_text('{"a": {"label": ["y", "x"]}, "b": {"label": ["no", "yes"]}}')
    options = {"schema": str(tmp_path / "schema"), "label_column": "a"}
    assert rows('{"a": "x", "b": 1}', "t.jsonl", **options) == [{"a": 1, "b": 1}]


def test_a_key_goes_by_its_value_and_a_large_block_is_dealt_in_stretches(build, monkeypatch):
    monkeypatch.setattr("shardwright.sources.table.source.MIN_RANGE", 7)
    options = {"split_fractions": "a=0.5,b=0.5", "split_key": "n", "num_shards": 3}
    whole = by_split(build("n\n" + "".join(f"{n}\n" for n in range(99)), **options))
    assert sorted(whole["a"] + whole["b"]) == list(range(99))
    assert by_split(build("n\n" + "".join(f"{n}.0\n" for n in range(99)), **options)) == whole


def test_hive_partitions_become_columns(rows, tmp_path):
    files = {"city=S%C3%A3o/0.csv": b"n\n1\n", "city=__HIVE_DEFAULT_PARTITION__/0.csv": b"n\n2\n"}
    found = rows(samples.write_files(tmp_path / "in", files))
    assert found == [{"n": 1, "city": "São"}, {"n": 2, "city": None}]


def test_splits_come_from_a_column(build):
    content = "n,set\n1,train\n2,TEST\n3,foo\n4,foo_bar\n5,\n6,train\n"
    with pytest.raises(BuildError, match="line 6: its set names no split"):
        build(content, split_column="set")
    result = build(content, split_column="set", on_error="skip")
    assert by_split(result) == {"foo": [3], "foo_bar": [4], "test": [2], "train": [1, 6]}


def test_hashed_fractions_are_near_their_share_and_stay_as_the_table_grows(build):
    small = by_split(build(numbers(0, 2000), split_fractions="train=0.8,test=0.2", num_shards=3))
    large = by_split(build(numbers(-500, 2500), split_fractions={"test": 0.2, "train": 0.8}))
    assert sorted(small["train"] + small["test"]) == list(range(2000))
    assert 340 < len(small["test"]) < 460
    assert [n for n in large["test"] if 0 <= n < 2000] == small["test"]
    users = by_split(
        build(numbers(0, 500), split_fractions="a=50%,b=50%", split_key="user"), "user"
    )
    assert not set(users["a"]) & set(users["b"])
    with pytest.raises(BuildError, match="Split test is empty"):
        build(numbers(0, 2), split_fractions="train=0.9999,test=0.0001")
    with pytest.raises(UsageError, match=r"add up to 0\.9"):
        build(numbers(0, 2), split_fractions="train=0.8,test=0.1")


def test_the_schema_can_be_printed_edited_and_passed_back(tmp_path, build):
    source = tmp_path / "t.csv"
    source.write_text(
        'zip,price,when,tags,junk\n12345,1.5,2024-01-02,"[1]",x\n,2,2024-01-03,[],y\n'
    )
    schema = json.loads(samples.run("shardwright", "schema", "table", source).stdout)
    assert schema == {
        "zip": "int64?",
        "price": "float64",
        "when": "date",
        "tags": "text",
        "junk": "text",
    }
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema))
    assert samples.examples(build(source, schema=str(path))) == samples.examples(build(source))

    path.write_text(
        '{"zip": "text?", "price": "float32", "when": "text", "tags": {"list": "int8"}}'
    )
    result = build(source, schema=str(path))
    assert samples.examples(result) == [
        {"zip": "12345", "price": 1.5, "when": "2024-01-02", "tags": [1]},
        {"zip": None, "price": 2.0, "when": "2024-01-03", "tags": []},
    ]
    assert "junk" in result.notes[0]
    for wrong, error, message in [
        ({"price": "int64"}, BuildError, r"t\.csv: line 2: its price, '1\.5', is not a valid int"),
        ({"zip": "int8?"}, BuildError, "line 2: its zip, 12345, does not fit in int8"),
        ({"zip": "int64"}, BuildError, "line 3: its zip, '', is not"),
        ({"zip": "integer"}, UsageError, "'zip' has the unknown type"),
        ({"Zip": "text"}, UsageError, "no column 'Zip'"),
    ]:
        path.write_text(json.dumps(wrong))
        with pytest.raises(error, match=message):
            build(source, schema=str(path))


@pytest.fixture
def manifest(tmp_path):
    files = {f"img/{n}.jpg": samples.jpeg(n) for n in range(3)} | {"a.flac": samples.sound()}
    files["list.csv"] = (
        b"photo,voice,caption,kind\nimg/0.jpg,a.flac,One,dog\nimg/1.jpg,,Two,cat\n"
        b"./img/2.jpg,a.flac,Three,dog\n"
    )
    return samples.write_files(tmp_path / "in", files)


MARKS = {"image_column": "photo", "audio_column": ["voice"], "label_column": ["kind"]}


@pytest.mark.parametrize("given", ["file", "folder", "archive"])
def test_columns_of_paths_become_media(given, manifest, build, tmp_path):
    packed = samples.archive(tmp_path / "in.tar", samples.contents(manifest))
    source = {"file": manifest / "list.csv", "folder": manifest, "archive": packed}[given]
    result = build(source, config="avro" if given == "folder" else "tfrecord", **MARKS)
    found = samples.examples(result)
    assert [row["photo"] for row in found] == [samples.jpeg(n) for n in range(3)]
    assert [row["voice"] for row in found] == [samples.sound(), None, samples.sound()]
    assert [(row["photo_path"], row["kind"]) for row in found[:2]] == [
        ("img/0.jpg", 1),
        ("img/1.jpg", 0),
    ]
    dataset = shardwright.open(result.path, decode=True)
    assert dataset.class_names == ["cat", "dog"]
    assert (dataset[0]["photo"].shape, dataset[0]["voice"].shape) == ((64, 96, 3), (8000,))
    if given == "file":
        assert [row["voice_is_null"] for row in samples.through_tfds(result)] == [
            False,
            True,
            False,
        ]


def test_missing_broken_and_changed_media_is_named(manifest, tmp_path):
    def build(**options):
        return samples.build(manifest / "list.csv", tmp_path / "out", Table, **MARKS, **options)

    build()
    (manifest / "img/0.jpg").write_bytes(samples.jpeg(0)[:-900] + bytes(900))
    with pytest.raises(BuildError, match="content has since changed"):
        build()
    with pytest.raises(BuildError, match=r"list\.csv, line 2 \(\S+img/0\.jpg\): truncated JPEG"):
        build(overwrite=True)
    (manifest / "img/1.jpg").unlink()
    with pytest.raises(
        BuildError, match=r"list\.csv, line 3: its photo, 'img/1\.jpg', is not a file"
    ):
        build(overwrite=True)
    result = build(overwrite=True, on_error="skip")
    assert collections.Counter(row["caption"] for row in samples.examples(result)) == {"Three": 1}


def test_a_value_is_never_taken_for_another_class(build, rows, tmp_path):
    schema = tmp_path / "schema"
    schema.write_text('{"a": {"label": ["1", "2"]}}')
    with pytest.raises(BuildError, match="line 3: its a, '0', is not one of the classes"):
        build("a\n1\n0\n", schema=str(schema))
    schema.write_text('{"a": {"label": ["1.1", "1.10"]}, "b": {"label": ["false", "true"]}}')
    assert rows("a,b\n1.10,true\n", schema=str(schema)) == [{"a": 1, "b": 1}]
    assert "Read -1 in 'a' as no label" in build("a\n1\n-1\n", label_column="a").notes[0]
