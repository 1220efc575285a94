import os

import pytest

from shardwright import BuildError, UsageError
from shardwright.sources.folder import FolderOptions
from shardwright.sources.image_folder import ImageFolderSource
from tests.support import samples
from tests.support.samples import write_files


def listed(root, **options):
    return ImageFolderSource(str(root), FolderOptions(**options)).list()


def places(listing):
    return {item.key: f"{item.split}:{item.group}" for item in listing.items}


LAYOUTS = {
    "classes": {"cat/1.jpg": "train:cat", "dog/1.jpg": "train:dog"},
    "splits": {"Train/cat/1.jpg": "train:cat", "val/dog/1.jpg": "val:dog"},
    "one split": {"valid/cat/1.jpg": "valid:cat"},
    "splits without classes": {"train/a.jpg": "train:", "test/b.jpg": "test:"},
    "an unlabelled split": {
        "train/a/1.jpg": "train:a",
        "train/b/1.jpg": "train:b",
        "new/b.jpg": "new:",
    },
    "a split of another name": {
        "train/a/1.jpg": "train:a",
        "train/b/1.jpg": "train:b",
        "holdout/b/1.jpg": "holdout:b",
    },
    "classes with one subfolder": {
        "train/images/1.jpg": "train:train",
        "bus/images/1.jpg": "train:bus",
    },
    "classes with subfolders": {
        "train/steam/1.jpg": "train:train",
        "train/diesel/1.jpg": "train:train",
        "bus/city/1.jpg": "train:bus",
    },
    "similar split names": {"train/a.jpg": "train:", "train_extra/a.jpg": "train_extra:"},
    "compound split names": {"seg_train/a/1.jpg": "seg_train:a", "seg_test/a/1.jpg": "seg_test:a"},
    "a class called train": {"train/1.jpg": "train:train", "bus/1.jpg": "train:bus"},
    "a nested class called train": {"train/old/1.jpg": "train:train", "bus/1.jpg": "train:bus"},
    "a class that starts with train": {
        "train/1.jpg": "train:train",
        "trainer/1.jpg": "train:trainer",
    },
    "nested classes": {"cat/1.jpg": "train:cat", "cat/more/2.jpg": "train:cat"},
    "nested under splits": {"train/cat/2020/may/1.jpg": "train:cat"},
    "no folders": {"train.png": "train:", "b.jpg": "train:"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_and_classes_are_found(layout, tmp_path):
    listing = listed(write_files(tmp_path, list(LAYOUTS[layout])))
    assert places(listing) == LAYOUTS[layout]
    assert not listing.rejected


def test_a_tree_that_reads_both_ways_gets_a_note_and_an_option(tmp_path):
    write_files(tmp_path, ["foo/a/1.jpg", "foo/b/1.jpg", "foo_bar/a/1.jpg"])
    assert set(places(listed(tmp_path)).values()) == {"foo:a", "foo:b", "foo_bar:a"}
    assert "--layout classes" in listed(tmp_path).notes[0]
    assert listed(tmp_path, layout="classes").class_names == ["foo", "foo_bar"]


def test_classes_are_numbered_in_name_order_over_all_splits(tmp_path):
    write_files(tmp_path, ["train/b/1.jpg", "train/10/1.jpg", "test/B/1.jpg", "test/9/1.jpg"])
    (tmp_path / "train/a").mkdir()
    listing = listed(tmp_path)
    assert listing.class_names == ["10", "9", "B", "a", "b"]
    assert "Classes with no images: a." in listing.notes


def test_clutter_is_neither_example_nor_class(tmp_path):
    clutter = [".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "__MACOSX/cat/a.jpg"]
    write_files(tmp_path, ["cat/a.jpg", ".ipynb_checkpoints/a.jpg", *clutter])
    write_files(tmp_path, {"README": b"BMW photos", "docs/notes.txt": b"P1 is a cat"})
    listing = listed(tmp_path)
    assert (places(listing), listing.class_names) == ({"cat/a.jpg": "train:cat"}, ["cat"])
    assert listing.notes == ["Skipped files that are not images: README, docs/notes.txt."]


def test_an_image_is_found_under_any_extension(tmp_path):
    png = samples.encoded(samples.picture(), "PNG")
    files = {"a/none": png, "a/odd.dat": samples.jpeg(), "a/LOUD.JPG": png, "a/broken.jpg": b""}
    assert set(places(listed(write_files(tmp_path, files)))) == set(files)


def test_links_are_followed_but_not_in_a_loop(tmp_path):
    root = write_files(tmp_path / "in", ["cat/1.jpg"])
    (root / "dog").symlink_to(write_files(tmp_path / "elsewhere", ["2.jpg"]))
    (root / "cat/again").symlink_to(root)
    assert places(listed(root)) == {"cat/1.jpg": "train:cat", "dog/2.jpg": "train:dog"}


def test_what_cannot_be_placed_or_read_is_rejected_by_name(tmp_path):
    write_files(tmp_path, ["train/cat/1.jpg", "train/stray.jpg", "cover.jpg"])
    (tmp_path / "train/cat/gone.jpg").symlink_to("nowhere")
    (tmp_path / "train/dog").symlink_to("nowhere")
    os.mkfifo(tmp_path / "train/cat/pipe.jpg")
    (tmp_path / "test").mkdir()
    write_files(tmp_path, {"val/cat/notes.txt": b"to do"})
    assert dict(listed(tmp_path).rejected) == {
        "cover.jpg": "it lies beside the split folders, not in one",
        "test/": "a split with no images",
        "val/": "a split with no images",
        "train/cat/gone.jpg": "a broken link",
        "train/cat/pipe.jpg": "not a regular file",
        "train/dog": "a broken link",
        "train/stray.jpg": "it lies beside the class folders, not in one",
    }


def test_a_labels_file_sets_the_order(tmp_path):
    root = write_files(tmp_path / "in", ["cat/1.jpg", "dog/1.jpg"])
    labels = tmp_path / "labels.txt"
    labels.write_bytes(b"\xef\xbb\xbfdog\r\nfox\r\ncat\r\n\r\n")
    assert listed(root, labels_file=labels).class_names == ["dog", "fox", "cat"]
    for text, message in [("dog", "lacks classes.*cat"), ("cat\ndog\ncat", "line 3 repeats")]:
        labels.write_text(text)
        with pytest.raises(BuildError, match=message):
            listed(root, labels_file=labels)


def test_a_pattern_takes_the_class_from_the_file_name(tmp_path):
    write_files(tmp_path, ["train/cat.1.jpg", "train/dog.1.jpg", "train/7.jpg"])
    listing = listed(tmp_path, label_pattern=r"^([a-z]+)\.")
    assert places(listing) == {"train/cat.1.jpg": "train:cat", "train/dog.1.jpg": "train:dog"}
    assert [source for source, _ in listing.rejected] == ["train/7.jpg"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b"x"}, "holds no images, only notes.txt"),
        (["Train/a/1.jpg", "train/a/2.jpg"], "both name the split"),
        (["train/caf\xe9/1.jpg", "test/cafe\u0301/1.jpg"], "two Unicode forms"),
        (["cat /1.jpg"], "a space at one end"),
    ],
)
def test_a_folder_that_cannot_be_built_says_why(files, message, tmp_path):
    with pytest.raises(BuildError, match=message):
        listed(write_files(tmp_path, files))


def test_a_missing_folder_is_wrong_usage(tmp_path):
    with pytest.raises(UsageError, match="nowhere does not exist"):
        listed(tmp_path / "nowhere")


def test_what_may_give_wrong_labels_gets_a_note(tmp_path):
    write_files(tmp_path, ["train/a/1.jpg", "train/.22/1.jpg", "val/images/1.jpg"])
    (tmp_path / "train/b").symlink_to("a")
    (tmp_path / "train/a/up").symlink_to(tmp_path.parent)
    listing = listed(tmp_path)
    assert sorted(places(listing)) == ["train/a/1.jpg", "train/b/1.jpg", "val/images/1.jpg"]
    assert listing.notes == [
        "Skipped hidden files and folders: .22.",
        "Links within the source list files twice: train/b/ is train/a/.",
        "No class of val is in train. Check that these are classes: images.",
    ]


def test_a_source_one_level_too_high_is_refused(tmp_path):
    with pytest.raises(UsageError, match="data/ holds the splits test, train"):
        listed(write_files(tmp_path, ["data/train/a/1.jpg", "data/test/a/1.jpg"]))
