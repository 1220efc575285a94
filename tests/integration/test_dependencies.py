"""Checks the ranges and the lock, and uses the dependencies that other quick tests do not reach.

`make test-versions` runs these tests with the lowest and the highest versions.
"""

import pathlib
import tomllib

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.dataframe.convert import to_pcollection
from apache_beam.dataframe.io import read_csv
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import shardwright
from shardwright import storage
from shardwright.pipelines import cli
from shardwright.storage import checksums
from tests.support import samples
from tests.support.cloud.workers import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
RANGES = [Requirement(text) for text in PROJECT["dependencies"]]


def test_every_dependency_has_a_lower_bound():
    unbounded = [each for each in RANGES if ">=" not in str(each.specifier)]
    assert not unbounded


def test_the_lock_is_within_the_ranges_and_the_tests_use_the_same_versions():
    def pins(name):
        return [Requirement(line) for line in (REPOSITORY / name).read_text().splitlines()]

    locked = {(pin.name, str(pin.specifier)) for pin in pins("requirements.txt")}
    assert locked <= {(pin.name, str(pin.specifier)) for pin in pins("requirements-dev.txt")}
    for wanted in RANGES:
        versions = [pin[2:] for name, pin in locked if name == canonicalize_name(wanted.name)]
        assert versions, wanted
        assert all(version in wanted.specifier for version in versions), wanted


@pytest.mark.parametrize("kind", [bytes, memoryview])
def test_a_checksum_takes_bytes_or_a_view(kind):
    assert checksums.crc32c(kind(b"123456789")) == 0xE3069283
    assert checksums.extend_crc32c(checksums.crc32c(b"1234"), kind(b"56789")) == 0xE3069283


def rows_of_csv(pipeline, path):
    return pipeline | beam.io.ReadFromCsv(path)


def sums_of_a_dataframe(pipeline, path):
    frame = pipeline | read_csv(path)
    return to_pcollection(frame.groupby("shop").sum(), include_indexes=True)


@pytest.mark.parametrize(
    ("read", "expected"),
    [(rows_of_csv, [(1, 2), (1, 3), (2, 7)]), (sums_of_a_dataframe, [(1, 5), (2, 7)])],
)
def test_beams_csv_reader_and_dataframes_feed_a_dataset(read, expected, tmp_path):
    (tmp_path / "sales.csv").write_text("shop,sold\n1,2\n1,3\n2,7\n")
    features = {"shop": np.int64, "sold": np.int64}
    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = read(pipeline, str(tmp_path / "sales.csv"))
        keyed = rows | beam.Map(lambda row: (f"{row.shop}-{row.sold}", row._asdict()))
        keyed | shardwright.WriteDataset(tmp_path / "out", "sales", features)
    (manifest,) = (tmp_path / "out").rglob("manifest.json")
    with shardwright.open(manifest.parent) as dataset:
        assert sorted((each["shop"], each["sold"]) for each in dataset) == expected


def test_jinja_renders_a_datasets_page(pets, tmp_path):
    dataset, page = samples.build(pets, tmp_path).path, tmp_path / "page.html"
    assert cli.main(["inspect", dataset, "--html", str(page)]) == 0
    assert all(name in page.read_text() for name in samples.CLASSES)


def test_gcsfs_reads_a_bucket(gcs):
    """TFDS uses it for gs:// paths where there is no TensorFlow."""
    storage.write("gs://bucket/folder/a.txt", b"words")
    program = (
        "import fsspec; "
        "print(fsspec.filesystem('gs', token='anon').cat_file('gs://bucket/folder/a.txt'))"
    )
    assert samples.run("python", "-c", program).stdout == "b'words'\n"


def test_the_extensions_parse_arguments_as_the_oldest_python_needs():
    """The wheel's tag promises Python 3.11, whichever Python has built it."""
    built = list(pathlib.Path(shardwright.__file__).parent.rglob("*.abi3.so"))
    if not built:
        pytest.skip("no extension is built")
    for path in built:
        code = path.read_bytes()
        assert (b"PyArg_ParseTuple" in code) == (b"_PyArg_ParseTuple_SizeT" in code), path.name
