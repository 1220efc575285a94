"""The cases of tables and text."""

import sys
from collections.abc import Iterator

from . import model
from .model import OUT, Case, Input, Program, Setting, build, built, generated, script

FORMATS = ("tfrecord", "avro", "array_record")
THREE_SPLITS = "--split-fractions=train=0.8,validation=0.1,test=0.1"
MOST_MB = 700


def cases(setting: Setting) -> Iterator[Case]:
    yield from _one_table(setting)
    yield from _other_sources(setting)
    yield from _readers(setting)
    yield from _on_beam(setting)


def _polars(source: Input) -> Program:
    return script("polars to Avro", "table_writers", "polars", source, OUT)


def _one_table(setting: Setting) -> Iterator[Case]:
    rows = setting.count(2_000_000)
    name, source = f"{rows:,} rows of CSV", generated("columns_csv", rows, suffix=".csv")
    plain = build("table", source)
    yield Case(name, plain, [_polars(source)])
    for title, flag, most_times in [
        ("build in three splits", THREE_SPLITS, 1.7),
        ("", "--shuffle", 2),
        ("", "--compression=gzip", 2),
        ("", "--format=avro", None),
        ("", "--format=array_record", None),
    ]:
        yield Case(name, build("table", source, flag, name=title), [plain], most_times, MOST_MB)
    yield from model.jobs_on_a_dataset(
        name,
        "table",
        source,
        *("avro", "parquet", "array_record", "mds"),
        most_times={"verify": 0.8, "convert to avro": 1.5, "convert to parquet": 1.5},
    )
    for file_format in FORMATS[1:]:
        dataset = built("table", source, file_format)
        convert = ("convert", dataset, "--format=tfrecord", "--data-dir", OUT)
        yield Case(name, model.shardwright(f"verify {file_format}", "verify", dataset), [plain])
        yield Case(name, model.shardwright(f"convert from {file_format}", *convert), [plain])
    one_shard = built("table", source, "tfrecord", "--num-shards=1")
    shard = one_shard / f"{one_shard.inside}/table-train.tfrecord-00000-of-00001"
    yield Case(name, model.shardwright("index", "index", shard, "--out", OUT), [plain])


def _other_sources(setting: Setting) -> Iterator[Case]:
    for what, kind, large, suffix, most_times in [
        ("rows of CSV", "columns_csv", 5_000_000, ".csv", 2.5),
        ("rows of Parquet", "columns_parquet", 5_000_000, ".parquet", None),
        ("small CSV files", "small_csv_files", 3_000, "", None),
        ("nested JSON rows", "events_jsonl", 1_000_000, ".jsonl", None),
        ("embeddings", "embeddings_parquet", 200_000, ".parquet", None),
        ("JSON documents", "documents_jsonl", 500_000, ".jsonl", None),
        ("lines of text", "lines_txt", 2_000_000, ".txt", None),
    ]:
        count = setting.count(large)
        name, source = f"{count:,} {what}", generated(kind, count, suffix=suffix)
        builder = "text" if suffix == ".txt" else "table"
        plain = build(builder, source)
        yield Case(name, plain, [_polars(source)], most_times, MOST_MB)
        if kind in ("events_jsonl", "embeddings_parquet", "lines_txt"):
            dataset = built(builder, source)
            convert = ("convert", dataset, "--format=parquet", "--data-dir", OUT)
            for program in (
                build(builder, source, THREE_SPLITS, name="build in three splits"),
                build(builder, source, "--shuffle"),
                model.shardwright("verify", "verify", dataset),
                model.shardwright("convert to parquet", *convert),
            ):
                yield Case(name, program, [plain])


def _reader(
    name: str, function: str, *arguments: object, python: object = sys.executable
) -> Program:
    return script(name, "table_readers", function, *arguments, python=python, times_itself=True)


def _hugging_face(setting: Setting, source: Input, rows: int, way: str) -> Program:
    arguments = ("hugging_face", source, rows, way, OUT)
    return _reader("Hugging Face Datasets", *arguments, python=setting.peer_python)


def _readers(setting: Setting) -> Iterator[Case]:
    for what, kind, large in [
        ("rows", "columns_parquet", 1_000_000),
        ("embeddings", "embeddings_parquet", 200_000),
    ]:
        rows = setting.count(large)
        name, source = f"{rows:,} {what}", generated(kind, rows, suffix=".parquet")
        hugging_face = {
            way: _hugging_face(setting, source, rows, way)
            for way in ("batches", "shuffled", "loop", "random")
        }
        parser = _reader("`parse_example`", "parse_example", built("table", source), rows)
        for file_format in FORMATS if what == "rows" else FORMATS[:1]:
            dataset = built("table", source, file_format)
            for title, way, peer in [
                ("batches()", "batches", hugging_face["batches"]),
                ("shuffled batches()", "shuffled", hugging_face["shuffled"]),
                ("a plain loop", "loop", hugging_face["loop"]),
                ("ds[i]", "random", hugging_face["random"]),
                ("to_torch()", "to_torch", hugging_face["loop"]),
                ("to_tf()", "to_tf", parser),
            ]:
                ours = _reader(f"{title} on {file_format}", "ours", dataset, rows, way)
                yield Case(name, ours, [peer])
        avro = built("table", source, "avro")
        yield Case(name, _reader("make_avro_record_dataset", "avro_into_tf", avro, rows), [parser])


def _on_beam(setting: Setting) -> Iterator[Case]:
    rows = setting.count(500_000)
    name, source = f"{rows:,} rows", generated("columns_parquet", rows, suffix=".parquet")
    dataset = built("table", source)
    for ours, theirs, our_input in [
        ("ReadDataset", "ReadFromParquet", dataset),
        ("ReadDataset_batches", "ReadFromParquetBatched", dataset),
        ("WriteDataset", "WriteToParquet", source),
        ("WriteDataset_batches", "WriteToParquetBatched", source),
    ]:
        yield Case(
            name,
            script(ours.replace("_", " with "), "beam_io", ours, our_input, OUT, rows),
            [script(theirs, "beam_io", theirs, source, OUT, rows)],
            None if "batches" in ours else 1,
        )
