"""The two promises, held against what the released commit did. record.py made the files."""

import dataclasses
import json
import pathlib
import re
import shutil
import zipfile

import pytest

import shardwright
from shardwright.builders.librispeech_flac import LibrispeechFlac
from shardwright.builders.table import Table
from shardwright.pipelines import verify
from tests.integration.release import cases
from tests.support import samples
from tests.writer.updating.test_sources import counts, described

RELEASED = json.loads(cases.INTERFACE.read_text())
FLAGS = RELEASED.pop("flags")
# Only `shardwright.open` could make the arguments of Dataset's constructor.
CALLS = [name for name, found in RELEASED.items() if found is not None and name != "Dataset"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(cases.ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def stored_data(folder):
    """Each file's bytes. The reasons for skipped inputs may be reworded, so they are left out."""
    files = samples.contents(folder)
    for name in [name for name in files if name.endswith("manifest.json")]:
        # The one file that the release did not write. Only an update reads it.
        files.pop(name.removesuffix("manifest.json") + ".ledger", None)
        manifest = json.loads(files[name])
        if manifest["skipped"]:
            manifest["skipped"] = [each["source"] for each in manifest["skipped"]]
            files[name] = manifest | {"plan_digest": None}
    return files


def stamps(folder):
    paths = pathlib.Path(folder).rglob("*")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.is_file()}


@pytest.mark.parametrize("case", cases.CASES)
def test_a_command_stores_the_released_bytes(case, release, tmp_path):
    cases.run(cases.CASES[case], release / "inputs", tmp_path)
    assert stored_data(tmp_path) == stored_data(release / "datasets" / case)


@pytest.mark.parametrize("case", [case for case in cases.CASES if case.startswith("hashed")])
def test_each_row_stays_in_its_hashed_split(case, release, tmp_path):
    path = pathlib.Path(cases.run(cases.CASES[case], release / "inputs", tmp_path)["path"])
    released = release / "datasets" / case / path.relative_to(tmp_path)
    for split in ("train", "test", "validation"):
        assert list(shardwright.open(path, split)) == list(shardwright.open(released, split)) != []


@pytest.mark.parametrize("case", cases.CASES)
def test_a_rerun_on_a_released_dataset_writes_nothing(case, release, tmp_path):
    data_dir = shutil.copytree(release / "datasets" / case, tmp_path / "datasets")
    before = stamps(data_dir)
    report = cases.run(cases.CASES[case], release / "inputs", data_dir)
    assert report["shards_written"] == 0 < report["shards_reused"]
    assert stamps(data_dir) == before


@pytest.mark.parametrize("case", [f"{name}-avro" for name in cases.BUILDERS])
def test_an_update_finds_each_input_of_a_released_dataset(case, release, tmp_path):
    data_dir = shutil.copytree(release / "datasets" / case, tmp_path / "datasets")
    report = cases.run(f"{cases.CASES[case]} --update", release / "inputs", data_dir)
    assert report["changes"] == {"added": 0, "removed": 0, "changed": 0}
    assert stored_data(data_dir) == stored_data(release / "datasets" / case)


@pytest.mark.parametrize(
    "case",
    [
        *(f"{name}-tfrecord" for name in cases.BUILDERS),
        *("imagenet-keys", "speakers", "clips-of-speech", "video-as-clips", "hashed-key"),
    ],
)
def test_an_unchanged_copy_of_a_released_builder_builds_the_same(case, release, tmp_path):
    _, name, rest = cases.CASES[case].split(" ", 2)
    command = f"build {release / 'builders' / name}.py {rest}"
    cases.run(command, release / "inputs", tmp_path)
    assert stored_data(tmp_path) == stored_data(release / "datasets" / case)


def test_a_subclass_with_its_own_features_keeps_the_speakers(release, tmp_path):
    class Speech(LibrispeechFlac, skip_registration=True):
        def features(self, listing):
            return self.FEATURES

    result = samples.build(release / "inputs/speech.tar.gz", tmp_path, Speech)
    assert {each["speaker_name"] for each in samples.examples(result)} == {"A Reader"}


@dataclasses.dataclass
class Remade:
    root: str
    inner: shardwright.Source

    def list(self):
        listing = self.inner.list()
        items = [shardwright.Item(*item[:7]) for item in listing.items]
        return shardwright.Listing(items, fields=listing.fields, ordered=True, dealt=True)

    def load(self, item, files):
        return self.inner.load(item, files)


def test_a_source_that_remakes_a_tables_items_keeps_its_hashed_splits(release, tmp_path):
    class Wrapper(Table, skip_registration=True):
        def source(self, root):
            return Remade(root, super().source(root))

    fractions = cases.FRACTIONS.split()[1]
    built = samples.build(release / "inputs/rows.csv", tmp_path, Wrapper, split_fractions=fractions)
    released = release / "datasets/hashed-csv/table/tfrecord/1.0.0"
    for split in ("train", "test", "validation"):
        assert samples.examples(built, split) == list(shardwright.open(released, split))


def test_every_released_name_is_still_public():
    assert RELEASED.keys() - cases.public_objects().keys() == set()


@pytest.mark.parametrize("name", CALLS)
def test_every_released_call_still_binds_the_same_way(name):
    released, now = RELEASED[name], cases.parameters(cases.public_objects()[name])
    positional = [each for each in released if each[1].startswith("POSITIONAL")]
    assert [each[0] for each in now[: len(positional)]] == [each[0] for each in positional]
    assert [each for each in released if each not in now] == []
    required = [each for each in now if each[2] is None and not each[1].startswith("VAR")]
    assert [each for each in required if each not in released] == []


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_still_there(command):
    now = set(re.findall(r"(?m)^  (--[\w-]+)", cases.help_text(command)))
    assert set(FLAGS[command]) <= now


@pytest.mark.parametrize("case", [name for name, it in cases.CASES.items() if it[:5] == "build"])
def test_every_released_dataset_follows_its_source(case, release, tmp_path):
    """The first update finds nothing new. For the second, a folder loses its last file."""
    command, inputs = cases.CASES[case], shutil.copytree(release / "inputs", tmp_path / "in")
    out = shutil.copytree(release / "datasets" / case, tmp_path / "out")
    assert cases.run(f"{command} --update --dry-run", inputs, out)["changes"] == counts()
    files = sorted(p for p in (inputs / command.split()[2]).rglob("*") if p.is_file())
    if files[1:] and "libri" not in command and case != "media-table":
        files[-1].unlink()
    path = cases.run(f"{command} --update --version 1.1.0", inputs, out)["path"]
    assert described(path) == described(cases.run(command, inputs, tmp_path / "fresh")["path"])
    assert verify.run(path).ok
    assert cases.run(f"{command} --version 1.1.0", inputs, out)["shards_written"] == 0
