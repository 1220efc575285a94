"""On a remote runner the launcher downloads under 1% of the source, and the bytes are the same."""

import gzip
import io
import itertools
import json
import pickle
import random
import zlib

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardwright
from shardwright import BuildError
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.librispeech_flac import LibrispeechFlac
from shardwright.builders.table import Table
from shardwright.builders.text import Text
from shardwright.runners import preflight, results
from shardwright.sources.table.source import TableSource
from shardwright.writer.worker import Worker
from tests.support import samples
from tests.support.cloud.cluster import FLAGS, Cluster
from tests.support.cloud.gcs import Fault
from tests.support.samples import contents

OUT = "gs://bucket/out"


@pytest.fixture
def remotely(gcs, monkeypatch):
    """Builds, and returns the number of jobs and the bytes that the launcher downloaded."""
    monkeypatch.setattr(preflight, "problems", lambda *_: [])

    def build(builder, **options):
        cluster, before = Cluster(gcs), gcs.downloaded
        samples.build(
            "gs://bucket/in", OUT, builder, beam_runner=cluster, beam_options=FLAGS, **options
        )
        return cluster.jobs, gcs.downloaded - before - cluster.downloaded

    return build


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def webdataset(ending):
    def write(folder):
        photo = samples.encoded(samples.picture(0))
        for part in range(2):
            files = {"README": b"hello"}
            for n in range(10 * part, 10 * part + 10):
                files |= {f"{n}.jpg": photo + noise(n, 150_000), f"{n}.cls": b"%d" % (n % 3)}
            samples.archive(folder / f"part-{part}.{ending}", files)
        return ImageFolder, {}

    return write


def nested(folder):
    photo = samples.encoded(samples.picture(0))
    for name in "ab":
        samples.archive(
            folder / f"{name}.tar", {f"{n}.jpg": photo + noise(n, 300_000) for n in range(5)}
        )
    inner = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name in inner:
        (folder / name).unlink()
    samples.archive(folder / "train.zip", inner)
    return ImageFolder, {}


def by_blocks(folder):
    return webdataset("tar")(folder)[0], {"tar_order": True}


def speech(folder):
    files = {"LibriSpeech/SPEAKERS.TXT": b"7 | F | dev | 1 | Reader\n"}
    files["LibriSpeech/dev/7/1/7-1.trans.txt"] = b"".join(b"7-1-%d A\n" % n for n in range(4))
    for n in range(4):
        files[f"LibriSpeech/dev/7/1/7-1-{n}.flac"] = samples.sound(n)
    samples.archive(folder / "dev.tar.gz", {**files, "LibriSpeech/BOOKS.TXT": noise(0, 3 << 20)})
    return LibrispeechFlac, {}


def rows(part):
    return [{"id": n, "kind": "ab"[n % 2], "text": noise(n + part, 4000).hex()} for n in range(200)]


def parquet(folder):
    for part in range(2):
        pq.write_table(pa.Table.from_pylist(rows(part)), folder / f"{part}.parquet", 100)
    return Table, {"label_column": "kind", "split_fractions": "train=0.5,test=0.5"}


def avro(folder):
    types = {"id": "long", "kind": "string", "text": "string"}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    with (folder / "a.avro").open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, rows(0))
    return Table, {}


def json_lines(folder):
    for part in range(3):
        text = "".join(f"{json.dumps(row)}\n" for row in rows(part))
        (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress(text.encode(), 1))
    return Table, {}


def csv_with_a_key_that_widens(folder):
    for part, end in enumerate(["", "x"]):
        lines = [f"{row['id']}{end},{row['text']}\n" for row in rows(part)]
        (folder / f"{part}.csv").write_text("".join(["id,text\n", *lines]))
    return Table, {"split_key": "id", "split_fractions": "train=0.5,test=0.5"}


def text(folder):
    (folder / "a.txt").write_text("".join(f"{row['text']}\n" for row in rows(0) + rows(500)))
    return Text, {}


KINDS = {"tar": webdataset("tar"), "tar.gz": webdataset("tar.gz"), "zip": webdataset("zip")}
KINDS |= {f.__name__: f for f in (nested, by_blocks, speech, parquet, avro, json_lines, text)}
KINDS["csv"] = csv_with_a_key_that_widens


@pytest.mark.parametrize("kind", KINDS)
def test_a_build_and_its_reruns(kind, remotely, gcs, tmp_path, monkeypatch):
    (source := tmp_path / "in").mkdir()
    builder, options = KINDS[kind](source)
    samples.build(source, tmp_path / "local", builder, **options)
    gcs.put_folder(source, "in")
    limit = sum(map(len, gcs.contents("in").values())) / 100

    jobs, downloaded = remotely(builder, **options)
    assert gcs.contents(OUT) == contents(tmp_path / "local")
    assert (jobs, downloaded < limit) == ({"zip": 1, "csv": 3}.get(kind, 2), True)

    jobs, downloaded = remotely(builder, **options)
    assert (jobs, downloaded < limit) == (0, True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another launcher"))
    jobs, downloaded = remotely(builder, **options)
    assert (jobs <= 1, downloaded < limit) == (True, True)


def test_a_resumed_build_and_a_changed_archive(remotely, gcs, tmp_path):
    (source := tmp_path / "in").mkdir()
    webdataset("tar")(source)
    samples.build(source, tmp_path / "local", num_shards=4)
    gcs.put_folder(source, "in")
    gcs.faults.append(Fault(r"^POST /upload.*receipts", 403, times=float("inf"), after=2))
    with pytest.raises(BuildError, match="injected"):
        remotely(ImageFolder, num_shards=4)
    gcs.faults.clear()
    gcs.uploaded.clear()

    jobs, downloaded = remotely(ImageFolder, num_shards=4)
    assert (jobs, downloaded < 30_000) == (2, True)  # One checks the shards' inputs, one writes.
    assert gcs.contents(OUT) == contents(tmp_path / "local")
    assert len([name for name in gcs.uploaded if "1.0.0/image_folder-" in name]) == 2

    data = bytearray((source / "part-1.tar").read_bytes())
    data[100_000] ^= 1
    gcs.put("in/part-1.tar", bytes(data))
    with pytest.raises(BuildError, match="content has since changed"):
        remotely(ImageFolder, num_shards=4)


def test_a_launcher_with_other_cores_uses_the_kept_scans(remotely, gcs, tmp_path, monkeypatch):
    text(tmp_path)
    gcs.put_folder(tmp_path, "in")
    monkeypatch.setattr("shardwright.util.concurrency.core_count", lambda: 1)
    assert remotely(Text)[0] == 2
    monkeypatch.setattr("shardwright.util.concurrency.core_count", lambda: 8)
    assert remotely(Text)[0] == 0


def test_an_error_in_a_scan_is_reported_as_it_is_locally_and_not_kept(remotely, gcs):
    gcs.put("in/a.csv", b"a,b\n" + b"1,caf\xe9\n" * 50_000)
    with pytest.raises(BuildError) as locally:
        samples.build("gs://bucket/in", OUT, Table)
    with pytest.raises(BuildError) as on_workers:
        remotely(Table)
    assert str(on_workers.value) == str(locally.value)
    assert not [name for name in gcs.contents("temp") if ".batches" not in name]


def test_the_launchers_copy_of_a_table_of_labels_is_not_left_to_the_workers(remotely, gcs):
    for n in range(4):
        gcs.put(f"in/{n}.jpg", samples.jpeg(n))
    lines = "".join(f"{n}.jpg,{'word ' * 20_000}\n" for n in range(4))
    gcs.put("in/metadata.csv", f"file_name,text\n{lines}".encode())
    jobs, _ = remotely(ImageFolder)
    assert jobs == 1


def test_a_builders_items_can_open_avro_files_in_a_bucket(gcs, tmp_path):
    class Counts(shardwright.Builder, skip_registration=True):
        FEATURES = {"rows": np.int64}

        def items(self, root):
            return [shardwright.Item("train", "a", meta=len(shardwright.open(root)))]

        @staticmethod
        def examples(item, files):
            yield {"rows": item.meta}

    avro(tmp_path)
    result = samples.build(gcs.put_folder(tmp_path, "in"), tmp_path / "out", Counts)
    assert samples.examples(result) == [{"rows": len(list(rows(0)))}]


def test_a_build_from_a_bucket_needs_no_cache(gcs, tmp_path, monkeypatch):
    text(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.txt"))
    result = samples.build(gcs.put_folder(tmp_path, "in"), tmp_path / "out", Text)
    assert result.splits["train"]["examples"] == 400


@pytest.mark.parametrize("value", [io.FileIO, results.read, Cluster])
def test_a_result_can_hold_only_data(value, tmp_path):
    (path := tmp_path / "result").write_bytes(zlib.compress(pickle.dumps([value])))
    with pytest.raises(BuildError, match="is not the result of a worker"):
        results.read(str(path))
    assert not path.exists()


@pytest.mark.parametrize("write", [parquet, json_lines])
def test_a_scan_downloads_a_table_once(write, gcs, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.sources.table.parquet_file._MAX_HELD", 1000)
    monkeypatch.setattr("shardwright.storage.buffers._BLOCK_SIZE", 1000)
    monkeypatch.setattr("shardwright.storage.spool._DOWNLOAD_SIZE", 300_000)
    monkeypatch.setattr("shardwright.storage.input_file._MIN_ON_DISK", 0)
    write(tmp_path)
    listing = TableSource(gcs.put_folder(tmp_path, "in")).list()
    assert gcs.downloaded == sum(map(len, gcs.contents("in").values()))
    local = TableSource(str(tmp_path)).list()
    assert [(i.files[0][:4], i.span) for i in listing.items] == [
        (i.files[0][:4], i.span) for i in local.items
    ]


@pytest.mark.parametrize(("write", "jobs"), [(json_lines, 3), (parquet, 9)])
def test_one_worker_gets_the_shards_of_a_compressed_file(
    write, jobs, remotely, gcs, tmp_path, monkeypatch
):
    (source := tmp_path / "in").mkdir()
    write(source)
    samples.build(source, tmp_path / "local", Table, num_shards=9)
    gcs.put_folder(source, "in")
    seen, run = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda *given: seen.append(given[1]) or run(*given))
    remotely(Table, num_shards=9)
    assert gcs.contents(OUT) == contents(tmp_path / "local")
    assert sum(not task.follows for task in seen) == jobs
    for earlier, task in itertools.pairwise(seen):
        assert not task.follows or int(task.name[-14:-9]) == int(earlier.name[-14:-9]) + 1
