"""A stock builder's gs:// paths go through our client, and never through TensorFlow's or gcsfs."""

import functools
import hashlib
import http.server
import socket

import pytest
import tensorflow as tf
from etils import epath

import shardwright
from shardwright.formats.tfds import gcs_paths
from tests.support import samples
from tests.support.cloud.fixtures import in_background
from tests.support.cloud.gcs import Fault

BUILDER = """
import apache_beam as beam
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf
IMPORT

def read(path):
    with tf.io.gfile.GFile(path) as file:
        return path.rpartition("/")[2], {"text": file.read()}


class Words(BASE.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Give a folder of text files."

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        paths = tf.io.gfile.glob(f"{dl_manager.download_and_extract('URL')}/*/*.txt")
        (self.data_path / "notes.txt").write_text("kept")
        return {
            "train": beam.Create(paths) | beam.Map(read),
            "test": self._generate_examples(dl_manager.manual_dir),
        }

    def _generate_examples(self, folder):
        for path in folder.iterdir():
            yield path.name, {"text": path.read_text()}
"""


@pytest.fixture
def as_a_user(monkeypatch):
    """Takes away the setting that keeps TensorFlow's client, which is C++, from reaching Google."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("it needs a network that has only loopback: run it under .ci/offline")
    monkeypatch.delenv("EPATH_USE_TF")


@pytest.fixture
def write_builder(tmp_path):
    archive = samples.archive(tmp_path / "www/w.zip", {"a/1.txt": b"one", "b/2.txt": b"two"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with in_background(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        url, data = f"http://127.0.0.1:{server.server_port}/w.zip", archive.read_bytes()

        def write(base):
            text = BUILDER.replace("URL", url).replace("BASE", base)
            text = text.replace("IMPORT", "import shardwright" if base == "shardwright" else "")
            checksum = f"{url}\t{len(data)}\t{hashlib.sha256(data).hexdigest()}\tw.zip\n"
            files = {"words.py": text.encode(), "checksums.tsv": checksum.encode()}
            samples.write_files(tmp_path / "words", files)
            return tmp_path / "words/words.py"

        yield write


@pytest.mark.parametrize(
    "command",
    [
        "shardwright",
        pytest.param("processes", marks=pytest.mark.slow),
        pytest.param("tfds", marks=pytest.mark.slow),
    ],
)
def test_a_stock_builder_downloads_extracts_and_builds_in_a_bucket(
    command, as_a_user, write_builder, gcs
):
    gcs.put("in/3.txt", b"three")
    if command == "tfds":
        where = ["--manual_dir=gs://bucket/in", "--data_dir=gs://bucket/out"]
        samples.run("tfds", "build", write_builder("shardwright"), *where)
    else:
        where = ["gs://bucket/in", "--data-dir=gs://bucket/out", "--no-throughput"]
        if command == "processes":
            where += ["--direct_running_mode=multi_processing", "--workers=2"]
        samples.run("shardwright", "build", write_builder("tfds.core"), *where)
    path = "gs://bucket/out/words/1.0.0"
    for split, texts in {"train": ["one", "two"], "test": ["three"]}.items():
        assert sorted(example["text"] for example in shardwright.open(path, split)) == texts
    assert gcs.contents(path)["notes.txt"] == b"kept"
    assert sorted(gcs.contents("out/downloads/extracted").values()) == [b"one", b"two"]


@pytest.fixture(params=["local", "gcs"])
def root(request, tmp_path):
    """The local folder shows what epath and TensorFlow themselves do."""
    with gcs_paths.through_our_client():
        if request.param == "local":
            yield str(tmp_path)
        else:
            request.getfixturevalue("as_a_user")
            request.getfixturevalue("gcs")
            yield "gs://bucket/root"


def test_epath_behaves_as_on_a_disk(root, tmp_path_factory):
    top, elsewhere = epath.Path(root), epath.Path(tmp_path_factory.mktemp("elsewhere"))
    (top / "a/b").mkdir(parents=True)
    assert ((top / "a/b").is_dir(), list((top / "a/b").iterdir())) == (True, [])
    (top / "a/b/1.txt").write_text("é\r\n")
    with (top / "a/b/1.txt").open("a") as file:
        file.write("more")
    (elsewhere / "2.bin").write_bytes(b"12345")
    (elsewhere / "2.bin").copy(top / "a/2.bin")
    with pytest.raises(FileExistsError):
        (top / "a/2.bin").rename(top / "a/b/1.txt")
    (top / "a").rename(top / "c")
    assert not (top / "a").exists()
    assert [path.read_text() for path in top.glob("*/?/*.txt")] == ["é\nmore"]
    walked = [(str(path)[len(root) :], folders, names) for path, folders, names in top.walk()]
    assert walked == [("", ["c"], []), ("/c", ["b"], ["2.bin"]), ("/c/b", [], ["1.txt"])]
    assert ((top / "c/2.bin").stat().length, (top / "c").stat().is_directory) == (5, True)
    assert (top / "c/2.bin").replace(elsewhere / "3.bin").read_bytes() == b"12345"
    for missing in ((top / "c/2.bin").read_bytes, (top / "c/2.bin").unlink, (top / "a").rmtree):
        with pytest.raises(FileNotFoundError):
            missing()
    (top / "c").rmtree()
    assert not (top / "c/b/1.txt").exists()


def test_gfile_behaves_as_on_a_disk(root):
    gfile = tf.io.gfile
    gfile.makedirs(f"{root}/a")
    with gfile.GFile(f"{root}/a/1", "w") as file:
        file.write("one\r\nt\rwo\n")
    gfile.copy(f"{root}/a/1", f"{root}/a/2")
    with pytest.raises(tf.errors.AlreadyExistsError):
        gfile.rename(f"{root}/a/1", f"{root}/a/2")
    gfile.rename(f"{root}/a/1", f"{root}/a/3")
    assert list(gfile.GFile(f"{root}/a/2")) == ["one\n", "two\n"]
    with gfile.GFile(f"{root}/a/3", "rb") as file:
        file.seek(-3, 2)
        assert (file.tell(), file.read(), file.size()) == (7, b"wo\n", 10)
    assert sorted(gfile.glob(f"{root}/*/[1-3]")) == [f"{root}/a/2", f"{root}/a/3"]
    gfile.remove(f"{root}/a/2")
    assert list(gfile.walk(root)) == [(root, ["a"], []), (f"{root}/a", [], ["3"])]
    gfile.rmtree(f"{root}/a")
    assert not gfile.exists(f"{root}/a")
    with pytest.raises(tf.errors.NotFoundError):
        gfile.GFile(f"{root}/a/3").read()


@gcs_paths.through_our_client()
def test_a_file_is_read_in_one_download_and_a_failed_write_leaves_nothing(gcs):
    gcs.put("a", bytes(100_000))
    assert epath.Path("gs://bucket/a").read_bytes() == bytes(100_000)
    assert sum(line.startswith("GET /download") for line in gcs.log) == 1
    gcs.faults.append(Fault("^PUT", 403))
    with pytest.raises(PermissionError, match="gs://bucket/b"):
        epath.Path("gs://bucket/b").write_bytes(bytes(9 << 20))
    assert list(gcs.objects) == ["a"]


def test_outside_a_build_epath_keeps_its_own_client():
    program = """
from etils import epath
from shardwright import builder
before = epath.Path("gs://bucket/a")._backend
with builder.gcs_paths.through_our_client():
    assert epath.Path("gs://bucket/a")._backend is not before
assert epath.Path("gs://bucket/a")._backend is before
"""
    samples.run("python", "-c", program)
