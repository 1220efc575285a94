"""A build by blocks must hold the examples that a listing of each member gives."""

import io
import random
import tarfile

import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.image_folder import ImageFolder
from shardwright.sources import tar_blocks
from tests.support import samples

PHOTOS = [samples.encoded(samples.picture(n)) for n in range(30)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tar_blocks, "BLOCK_SIZE", 6000)


def write_tar(path, entries):
    """`entries` are (name, content), where a text as the content makes a link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in entries:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.LNKTYPE, content
            else:
                info.size = len(content)
            tar.addfile(info, io.BytesIO(content) if info.size else None)


def shard(numbers, folder="", **sidecars):
    return [
        entry
        for n in numbers
        for entry in [
            (f"{folder}{n:03}.jpg", PHOTOS[n]),
            *((f"{folder}{n:03}.{end}", make(n).encode()) for end, make in sidecars.items()),
        ]
    ]


def held(result):
    """Returns the examples of each split in their stored order, and the features."""
    opened = {split: shardwright.open(result.path, split) for split in result.splits}
    manifest = shardwright.formats.manifest.load(result.path)
    return {split: list(dataset) for split, dataset in opened.items()}, manifest.fields


def assert_alike(source, out, builder=ImageFolder, **options):
    listed = samples.build(source, out / "listed", builder, **options)
    blocks = samples.build(source, out / "blocks", builder, tar_order=True, **options)
    (expected, fields), (found, found_fields) = held(listed), held(blocks)
    by_name = {s: sorted(its, key=lambda each: each["filename"]) for s, its in expected.items()}
    assert (found, found_fields) == (by_name, fields)
    assert len(blocks.skipped) == len(listed.skipped)
    return blocks


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
@pytest.mark.parametrize("seed", range(2))
def test_webdataset_shards(ending, seed, tmp_path):
    chance = random.Random(seed)
    sidecars = {"cls": lambda n: str(n % 4), "json": lambda n: f'{{"n": {n}}}'}
    for name, numbers in {
        "train-0": range(9),
        "train-1": range(9, 21),
        "val-0": range(21, 30),
    }.items():
        entries = []
        for n in numbers:
            its = shard([n], **sidecars, **({"txt": str} if chance.random() < 0.7 else {}))
            entries += [*chance.sample(its, len(its)), *[(f"._{n}.jpg", b"x")] * (n % 5 == 0)]
        write_tar(tmp_path / f"in/{name}.{ending}", [("README", b"hello"), *entries])
    result = assert_alike(tmp_path / "in", tmp_path, num_shards=chance.randint(2, 5))
    assert any("README" in note for note in result.notes)


def test_an_archive_for_each_class_and_one_archive_alone(tmp_path):
    write_tar(tmp_path / "in/cat.tar", shard(range(6)))
    write_tar(tmp_path / "in/dog.tar", shard(range(6, 12)))
    assert_alike(tmp_path / "in", tmp_path)
    assert_alike(tmp_path / "in/cat.tar", tmp_path / "alone", max_examples_per_split=100)


def test_dotted_names_keep_their_sidecars(tmp_path):
    sidecars = {
        "a.v1.txt": "One",
        "a.v2.txt": "Two",
        "a.v3.txt": "Its picture is missing",
        "k.caption.txt": "Three",
        "k.image.txt": "Four",
        "k.info.json": '{"n": 5}',
        "m.txt": "Six",
        "m.caption.txt": "Seven",
        "n.jpg.txt": "Eight",
    }
    pictures = dict(
        zip(["a.v1.jpg", "a.v2.jpg", "k.jpg", "m.left.jpg", "n.jpg"], PHOTOS, strict=False)
    )
    files = pictures | {name: text.encode() for name, text in sidecars.items()}
    write_tar(tmp_path / "in/0.tar", sorted(files.items()))
    result = assert_alike(tmp_path / "in", tmp_path)
    usual = ("image", "label", "filename")
    assert [
        {name: value for name, value in each.items() if value and name not in usual}
        for each in samples.examples(result)
    ] == [
        {"text": "One"},
        {"text": "Two"},
        {"caption": "Three", "image_": "Four", "info": {"n": 5}},
        {"text": "Six", "caption": "Seven"},
        {"text": "Eight"},
    ]
    assert any("a.v3.txt" in note for note in result.notes)


@pytest.mark.parametrize("tar_order", [False, True])
@pytest.mark.parametrize(
    ("folders", "layout", "splits", "classes"),
    [
        ("0 1", "auto", ["train"], []),
        ("00/00 00/01 01/00", "auto", ["train"], []),
        ("train/part-1 train/part-2 val/part-1", "auto", ["train", "val"], []),
        ("cat/0 cat/1 dog/0", "auto", ["train"], ["cat", "dog"]),
        ("747 bus", "auto", ["train"], ["747", "bus"]),
        ("0 1", "classes", ["train"], ["0", "1"]),
    ],
)
def test_numbered_folders_of_shards_are_not_classes(
    folders, layout, splits, classes, tar_order, tmp_path
):
    for number, folder in enumerate(folders.split()):
        write_tar(tmp_path / folder / "shard-000.tar", shard([number]))
    listing = ImageFolder(layout=layout, tar_order=tar_order).source(str(tmp_path)).list()
    assert sorted({item.split for item in listing.items}) == splits
    assert (list(listing.class_names), list(listing.rejected)) == (classes, [])


def test_one_numbered_archive_does_not_undo_numbered_classes(tmp_path):
    write_tar(tmp_path / "1/more-2.tar", shard([2]))
    samples.write_files(tmp_path, ["0/a.jpg", "1/b.jpg"])
    listing = ImageFolder().source(str(tmp_path)).list()
    assert sorted(item.group for item in listing.items) == ["0", "1", "1"]


def test_folders_need_a_layout(tmp_path):
    entries = [*shard(range(5), "test/a/"), *shard(range(5, 9), "train/a/")]
    write_tar(tmp_path / "in/all.tar", [*entries, *shard(range(9, 14), "train/b/")])
    with pytest.raises(UsageError, match=r"all\.tar has folders, as in test/a/000\.jpg"):
        samples.build(tmp_path / "in", tmp_path / "out", tar_order=True)
    assert_alike(tmp_path / "in", tmp_path, layout="split/class")


def test_numbers_take_the_names_of_a_labels_file(tmp_path):
    write_tar(tmp_path / "in/0.tar", shard(range(8), cls=lambda n: str(n % 2)))
    (tmp_path / "names.txt").write_text("zebra\nant\n")
    assert_alike(tmp_path / "in", tmp_path, labels_file=str(tmp_path / "names.txt"))


def test_audio(tmp_path):
    entries = [
        e
        for n in range(6)
        for e in [(f"{n}.cls", b"k%d" % (n % 2)), (f"{n}.wav", samples.sound(n))]
    ]
    write_tar(tmp_path / "in/0.tar", entries)
    assert_alike(tmp_path / "in", tmp_path, AudioFolder)


def test_bad_members_are_named_and_skipped(tmp_path):
    entries = shard(range(12), cls=lambda n: "" if n == 3 else "a")
    entries[10] = "005.jpg", b"not a picture"
    write_tar(tmp_path / "in/0.tar", [*entries[:-1], ("001.jpg", PHOTOS[0])])
    with pytest.raises(BuildError, match=r"0\.tar/001\.jpg: the archive has two files"):
        samples.build(tmp_path / "in", tmp_path / "out", tar_order=True)
    result = assert_alike(tmp_path / "in", tmp_path, on_error="skip")
    assert result.splits["train"]["examples"] == 8
    assert any("0.tar/005.jpg" in each.reason for each in result.skipped)


def test_what_blocks_cannot_hold_is_refused(tmp_path):
    def refused(error, message, **files):
        for name, entries in files.items():
            write_tar(tmp_path / message[:4] / f"{name}.tar", entries)
        with pytest.raises(error, match=message):
            samples.build(tmp_path / message[:4], tmp_path / "out", tar_order=True)

    refused(BuildError, "link, which", a=[*shard([0]), ("b.jpg", "000.jpg")])
    refused(BuildError, "has none, although", part0=shard([0], cls=str), part1=shard([1]))
    samples.write_files(tmp_path / "a.jp", {"a.jpg": PHOTOS[0]})
    refused(UsageError, "a.jpg is not in a tar", b=shard([1]))


@pytest.mark.parametrize(("limit", "is_ordered"), [(19, True), (20, False)])
def test_only_a_source_above_the_limit_loses_its_shuffle(limit, is_ordered, tmp_path, monkeypatch):
    write_tar(tmp_path / "in/part-0.tar", shard(range(20)))
    monkeypatch.setattr(tar_blocks, "MAX_LISTED", limit)
    monkeypatch.setattr(tar_blocks, "seems_too_large", lambda *_: True)
    names = [
        each["filename"]
        for each in held(samples.build(tmp_path / "in", tmp_path / "out"))[0]["train"]
    ]
    assert (names == sorted(names)) == is_ordered


def test_a_sample_finds_a_source_that_is_too_large(tmp_path, monkeypatch):
    write_tar(tmp_path / "in/part-0.tar.gz", shard(range(30)))
    for name, value in {"MAX_LISTED": 10, "_MIN_SOURCE_SIZE": 1, "_SAMPLE_SIZE": 12000}.items():
        monkeypatch.setattr(tar_blocks, name, value)
    assert any(
        "keep the order" in note for note in samples.build(tmp_path / "in", tmp_path / "out").notes
    )


def test_an_update_adds_an_archive(tmp_path):
    write_tar(tmp_path / "in/part-0.tar", shard(range(8), cls=lambda n: "m"))
    samples.build(tmp_path / "in", tmp_path / "out", tar_order=True)
    write_tar(tmp_path / "in/part-1.tar", shard(range(8, 12), cls=lambda n: "a"))
    result = samples.build(tmp_path / "in", tmp_path / "out", tar_order=True, update=True)
    assert [each["label"] for each in held(result)[0]["train"]] == [0] * 8 + [1] * 4
    write_tar(tmp_path / "in/part-2.tar", shard(range(12, 16), cls=lambda n: "m"))
    result = samples.build(tmp_path / "in", tmp_path / "out", tar_order=True, update=True)
    assert (result.shards_reused, result.shards_written) == (1, 1)


def test_an_update_follows_the_names_of_numbered_classes(tmp_path):
    options = {"tar_order": True, "labels_file": str(tmp_path / "names"), "update": True}
    for number, names in enumerate(["x\ny\n", "z\ny\n"]):
        (tmp_path / "names").write_text(names)
        write_tar(tmp_path / f"in/part-{number}.tar", shard([number], cls=str))
        result = samples.build(tmp_path / "in", tmp_path / "out", **options)
    dataset = shardwright.open(result.path)
    assert [dataset.class_names[each["label"]] for each in dataset] == ["z", "y"]


def test_an_update_notices_that_an_archives_name_has_become_a_class(tmp_path):
    write_tar(tmp_path / "in/dog.tar", shard(range(3)))
    samples.build(tmp_path / "in", tmp_path / "out", tar_order=True)
    write_tar(tmp_path / "in/cat.tar", shard(range(3, 5)))
    result = samples.build(tmp_path / "in", tmp_path / "out", tar_order=True, update=True)
    assert sorted(each["label"] for each in held(result)[0]["train"]) == [0, 0, 1, 1, 1]
