"""What each release stored still opens, and can be rerun, updated and repaired."""

import dataclasses
import itertools
import json
import pathlib
import shutil
import tarfile

import pytest

import shardwright
from shardwright.builders.image_folder import ImageFolder
from shardwright.pipelines import verify
from tests.integration.stored import cases
from tests.support import samples

FIRST, SECOND = "c384840", "0917ea5"
RECORDED = {release: cases.recorded_values(release) for release in (FIRST, SECOND)}
TOKEN = b"made-up-token-5678"
REPEAT_IMAGES = ("hashed-images", "hashed-webdataset", "updated", "updated-version")


@dataclasses.dataclass
class Stored:
    """A test's own copy of a recorded dataset, and of its inputs."""

    name: str
    inputs: pathlib.Path
    code: pathlib.Path
    data_dir: pathlib.Path
    path: pathlib.Path
    values: dict

    def run(self, flags="", data_dir=None):
        command = cases.COMMANDS[self.name]
        return command.run(self.inputs, data_dir or self.data_dir, flags, self.code)

    def shards(self):
        return sorted(self.path.glob("*-of-*"))

    def stamps(self):
        return {each: (each.stat().st_ino, each.stat().st_mtime_ns) for each in self.shards()}

    def damage(self):
        shard = self.shards()[0]
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 1
        shard.write_bytes(data)
        assert shard.name in " ".join(verify.run(str(self.path)).problems)

    def shows_token(self):
        content = b"".join(samples.contents(self.data_dir).values())
        return TOKEN in content or TOKEN.hex().encode() in content

    def assert_as_recorded(self):
        # Unlike `==`, this tells 1 from 1.0 and True, and sees the order of the features.
        assert json.dumps(cases.read(self.path), indent=1) == json.dumps(self.values, indent=1)

    def assert_sound(self):
        assert verify.run(str(self.path)).problems == []
        assert not self.shows_token()


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    cases.unpack("inputs", folder / "stored_inputs")
    for release in RECORDED:
        cases.unpack(release, folder / release)
    return folder


@pytest.fixture
def copy_of(unpacked, tmp_path):
    def copy(release, name):
        recorded = RECORDED[release][name]
        data_dir = shutil.copytree(unpacked / release / name, tmp_path / "datasets")
        return Stored(
            name=name,
            inputs=shutil.copytree(unpacked / "stored_inputs", tmp_path / "inputs"),
            code=unpacked / "stored_inputs",
            data_dir=data_dir,
            path=data_dir / recorded["path"],
            values={"classes": recorded["classes"], "splits": recorded["splits"]},
        )

    return copy


def with_distinct_images(inputs, folder):
    """Returns a copy of the inputs in which no two images of a hashed case are equal.

    The recorded ones repeat, and a new build would put those in one split, whatever their hashes.
    """
    shutil.copytree(inputs, folder)
    for path in [*folder.glob("many_images/*/*"), *folder.glob("grown_images/*/*")]:
        path.write_bytes(path.read_bytes() + str(path.relative_to(folder)).encode())
    for path in folder.glob("shards/**/*.tar"):
        with tarfile.open(path) as archive:
            files = {each.name: archive.extractfile(each).read() for each in archive}
        images = (name for name in files if name.endswith(".jpg"))
        samples.archive(path, files | {name: files[name] + name.encode() for name in images})
    return folder


def key_of(name, example):
    return tuple(example[feature] for feature in cases.COMMANDS[name].key)


def order_of(name, values):
    splits = values["splits"]
    return {split: [key_of(name, each) for each in splits[split]] for split in splits}


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RECORDED for name in RECORDED[release]]
)
def test_a_stored_dataset_opens_with_the_same_values(release, name, copy_of):
    stored = copy_of(release, name)
    stored.assert_as_recorded()
    problems = verify.run(str(stored.path)).problems
    assert [each for each in problems if not each.startswith(".ledger holds the text")] == []


@pytest.mark.parametrize("name", [name for name, it in cases.COMMANDS.items() if not it.before])
def test_a_new_build_has_the_recorded_splits_and_order(name, unpacked, tmp_path):
    inputs = unpacked / "stored_inputs"
    if name in REPEAT_IMAGES:
        inputs = with_distinct_images(inputs, tmp_path / "inputs")
    built = cases.read(cases.COMMANDS[name].run(inputs, tmp_path / "out")["path"])
    for recorded in [values[name] for values in RECORDED.values() if name in values]:
        assert order_of(name, built) == order_of(name, recorded)
        assert built["classes"] == recorded["classes"]


def test_write_dataset_has_the_recorded_order(tmp_path):
    built = cases.read(cases.write_dataset(tmp_path, cases.SINK_NUMBERS))
    assert built["splits"] == RECORDED[SECOND][cases.SINK]["splits"]


@pytest.mark.parametrize("name", [name for name in RECORDED[SECOND] if name != cases.SINK])
def test_a_rerun_writes_no_shard(name, copy_of):
    stored = copy_of(SECOND, name)
    before = stored.stamps()
    stored.run()
    assert stored.stamps() == before
    stored.assert_as_recorded()
    stored.assert_sound()


def test_a_rerun_of_a_dataset_with_no_ledger_stops_and_names_the_ways_on(copy_of):
    stored = copy_of(FIRST, "image_folder-tfrecord")
    before, source = stored.stamps(), stored.inputs / "image_folder"
    settings = json.loads((stored.path / "manifest.json").read_text())["settings"]
    builder = ImageFolder(data_dir=stored.data_dir, config=settings.pop("format"), **settings)
    with pytest.raises(shardwright.BuildError, match=r"no record of its inputs.*--update"):
        builder.build(source, progress=False)
    assert stored.stamps() == before


@dataclasses.dataclass(frozen=True)
class Change:
    """A change to a source, with the keys of the examples that it removes and adds."""

    new_files: dict[str, bytes]
    added: set[tuple]
    lost_file: str | None = None
    removed: set[tuple] = dataclasses.field(default_factory=set)
    # The feature that holds class numbers, and the classes that it gains.
    label: str | None = None
    new_classes: tuple[str, ...] = ()


def of_images(folder):
    return Change(
        new_files={f"{folder}/ant/0.jpg": samples.jpeg(50, (16, 12))},
        added={("ant/0.jpg",)},
        lost_file=f"{folder}/c1/1.jpg",
        removed={("c1/1.jpg",)},
        label="label",
        new_classes=("ant",),
    )


ORDERS = Change(
    new_files={"orders/3.csv": b"id,kind,price\n60,ant,0.5\n61,dog,1.5\n"},
    added={(60,), (61,)},
    lost_file="orders/1.csv",
    removed={(n,) for n in range(20, 40)},
    label="kind",
    new_classes=("ant",),
)
NEW_POEM = Change(new_files={"poems/3.txt": b"One\nTwo\n"}, added={("One",), ("Two",)})
CHANGES = {
    "image_folder-tfrecord": of_images("image_folder"),
    "image_folder-avro": of_images("image_folder"),
    "image_folder-array_record": of_images("image_folder"),
    "hashed-images": of_images("many_images"),
    "updated": of_images("grown_images"),
    "updated-version": of_images("grown_images"),
    "orders": ORDERS,
    "hashed-orders": ORDERS,
    "shuffled-orders": ORDERS,
    "text-tfrecord": Change(
        new_files={"stories/1.txt": b"Rewritten.\n"},
        added={("1.txt", "Rewritten.")},
        removed={("1.txt", ""), *(("1.txt", f"Line {n} of story 1.") for n in range(12))},
    ),
    "hashed-text": Change(new_files={"stories/3.txt": b"A\nB\n\nC\n"}, added={("A\nB",), ("C",)}),
    "token-builder": dataclasses.replace(
        NEW_POEM, lost_file="poems/0.txt", removed={(f"Verse {n} of poem 0.",) for n in range(8)}
    ),
    "stock-tfrecord": NEW_POEM,
}


def in_any_order(examples):
    return sorted(json.dumps(example) for example in examples)


def with_class_names(values, label):
    """Returns each split's examples, apart from their order and the numbers of their classes."""

    def named(example):
        return example | {label: values["classes"][example[label]]} if label else example

    return {split: in_any_order(map(named, its)) for split, its in values["splits"].items()}


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RECORDED for name in CHANGES if name in RECORDED[release]],
)
def test_an_update_follows_the_source_and_keeps_classes_and_splits(
    release, name, copy_of, tmp_path
):
    stored, change = copy_of(release, name), CHANGES[name]
    samples.write_files(stored.inputs, change.new_files)
    if change.lost_file:
        (stored.inputs / change.lost_file).unlink()
    stored.run("--update")
    stored.assert_sound()

    updated, added = cases.read(stored.path), set()
    assert updated["classes"] == [*stored.values["classes"], *change.new_classes]
    for split, examples in updated["splits"].items():
        before = stored.values["splits"][split]
        kept = [each for each in before if key_of(name, each) not in change.removed]
        others = [each for each in examples if key_of(name, each) not in change.added]
        assert in_any_order(others) == in_any_order(kept)
        added |= {key_of(name, each) for each in examples} & change.added
    assert added == change.added
    inputs = stored.inputs
    if name in REPEAT_IMAGES:
        inputs = with_distinct_images(inputs, tmp_path / "distinct")
    anew = dataclasses.replace(stored, inputs=inputs)
    fresh = cases.read(anew.run(data_dir=tmp_path / "fresh")["path"])
    for values in (updated, fresh) if name in REPEAT_IMAGES else ():
        for example in itertools.chain(*values["splits"].values()):
            del example["image"]
    assert with_class_names(updated, change.label) == with_class_names(fresh, change.label)

    stamps = stored.stamps()
    stored.run()
    assert stored.stamps() == stamps


@pytest.mark.parametrize("name", [*CHANGES, "gzip"])
def test_a_damaged_shard_is_written_again(name, copy_of):
    stored = copy_of(SECOND, name)
    stored.damage()
    # A TFDS builder's examples have no address, so one shard of them cannot be loaded again.
    stored.run("--overwrite" if name.startswith("stock") else "--repair")
    if cases.COMMANDS[name].before:
        # An updated dataset's repair is an update, so the examples move to the end of their split.
        repaired = cases.read(stored.path)
        assert repaired["classes"] == stored.values["classes"]
        assert with_class_names(repaired, "label") == with_class_names(stored.values, "label")
    else:
        stored.assert_as_recorded()
    stored.assert_sound()


def test_verify_reports_the_text_of_a_builder_in_a_ledger(copy_of):
    stored = copy_of(SECOND, "token-builder")
    assert stored.shows_token()
    (problem,) = verify.run(str(stored.path)).problems
    assert ".ledger holds the text of the builder's source files" in problem


def test_write_dataset_keeps_and_updates_its_dataset(copy_of):
    stored = copy_of(SECOND, cases.SINK)
    before = stored.stamps()
    cases.write_dataset(stored.data_dir, cases.SINK_NUMBERS)
    assert stored.stamps() == before

    cases.write_dataset(stored.data_dir, range(23), update=True)
    stored.assert_sound()
    updated = cases.read(stored.path)
    assert updated["classes"] == stored.values["classes"]
    examples = sorted(updated["splits"]["train"], key=lambda example: example["id"])
    assert examples == [cases.sink_example(number) for number in range(23)]


def test_write_dataset_replaces_a_damaged_dataset(copy_of):
    stored = copy_of(SECOND, cases.SINK)
    stored.damage()
    cases.write_dataset(stored.data_dir, cases.SINK_NUMBERS, overwrite=True)
    stored.assert_as_recorded()
    stored.assert_sound()
