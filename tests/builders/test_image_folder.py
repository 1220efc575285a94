import os

import pytest

from shardwright import BuildError, UsageError
from shardwright.builders.image_folder import ImageFolder, ImageFolderSource
from shardwright.sources.folder_options import FolderOptions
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
    "doubled splits": {
        "training_set/training_set/cats/1.jpg": "training_set:cats",
        "training_set/training_set/dogs/1.jpg": "training_set:dogs",
        "test_set/test_set/cats/1.jpg": "test_set:cats",
        "seg_pred/seg_pred/1.jpg": "seg_pred:",
    },
    "doubled splits without classes": {
        "train/train/1.jpg": "train:",
        "test1/test1/1.jpg": "test1:",
    },
    "a class called train in a split": {
        "train/train/1.jpg": "train:train",
        "train/bus/1.jpg": "train:bus",
        "test/train/1.jpg": "test:train",
    },
    "split words": {"train_images/1.jpg": "train_images:", "test_images/1.jpg": "test_images:"},
    "split words in other spellings": {
        "Training Data/1.jpg": "training_data:",
        "testset/1.jpg": "testset:",
        "ValImages/1.jpg": "valimages:",
    },
    "split words around a name": {
        "ISIC_Train/1.jpg": "isic_train:",
        "ISIC_Test/1.jpg": "isic_test:",
    },
    "two splits and another folder": {
        "train/1.jpg": "train:",
        "test/1.jpg": "test:",
        "extra/1.jpg": "extra:",
    },
    "split words with other endings": {
        "train_audio/a/1.jpg": "train_audio:a",
        "v2.test_soundscapes/1.jpg": "v2_test_soundscapes:",
    },
    "a folder that repeats its split": {"train/a/1.jpg": "train:a", "val/x_val/1.jpg": "val:"},
    "classes with split words": {
        "train_station/1.jpg": "train:train_station",
        "test_tube/1.jpg": "train:test_tube",
    },
    "kinds of train": {"toy_train/1.jpg": "train:toy_train", "old_train/1.jpg": "train:old_train"},
    "a folder that names the content": {
        "train/a/images/1.jpg": "train:a",
        "train/b/images/1.jpg": "train:b",
        "val/images/1.jpg": "val:",
        "test/unknown/1.jpg": "test:",
    },
    "classes below the content": {"train/JPEGImages/a/1.jpg": "train:a", "val/a/1.jpg": "val:a"},
    "classes below another name": {
        "train/v2/a/1.jpg": "train:a",
        "train/v2/b/1.jpg": "train:b",
        "val/a/1.jpg": "val:a",
        "val/b/1.jpg": "val:b",
    },
    "wrapped splits": {"x/x/train/a/1.jpg": "train:a", "x/x/test/a/1.jpg": "test:a"},
    "wrapped classes": {"Pets/cat/1.jpg": "train:cat", "Pets/dog/1.jpg": "train:dog"},
    "wrapped files": {"images/1.jpg": "train:"},
    "one class": {"cat/images/1.jpg": "train:cat"},
    "splits inside classes": {
        "cat/train/1.jpg": "train:cat",
        "cat/test/1.jpg": "test:cat",
        "dog/train/1.jpg": "train:dog",
    },
    "numbered classes": {"00000/1.ppm": "train:00000", "00001/1.ppm": "train:00001"},
    "no folders": {"train.png": "train:", "b.jpg": "train:"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_and_classes_are_found(layout, tmp_path):
    listing = listed(write_files(tmp_path, list(LAYOUTS[layout])))
    assert places(listing) == LAYOUTS[layout]
    assert not listing.rejected


# The one folder of an archive is a wrapper even if it could be a class.
@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"one class", "nested classes"}))
def test_an_archive_has_the_layout_of_its_folder(layout, tmp_path):
    packed = samples.archive(tmp_path / "archive.zip", dict.fromkeys(LAYOUTS[layout], b""))
    assert places(listed(packed)) == LAYOUTS[layout]


@pytest.mark.parametrize(
    ("layout", "place"),
    [("flat", "train:"), ("classes", "train:a"), ("_/class/split", "c:b"), ("split", "a:")],
)
def test_the_levels_can_be_stated(layout, place, tmp_path):
    assert places(listed(write_files(tmp_path, ["a/b/c/1.jpg"]), layout=layout)) == {
        "a/b/c/1.jpg": place
    }
    with pytest.raises(UsageError, match="split/_/class"):
        listed(tmp_path, layout=f"{layout}/split/split")


@pytest.mark.parametrize(
    ("folders", "warning"),
    [
        (["train/a", "train/b", "test/a"], "only one class: test (a)"),
        (["train_station", "test_tube"], "look like split names"),
        (["00000", "00001"], "look like shard numbers"),
        (["fold1", "fold2"], "look like shard numbers"),
        (["train/images", "train/masks"], "look like kinds of file"),
        (["a/train", "b/test"], "their subfolders as splits"),
        (["Pets/a", "Pets/b"], "Ignored Pets/"),
    ],
)
def test_a_doubtful_layout_gets_a_warning_that_names_the_option(folders, warning, tmp_path):
    notes = listed(write_files(tmp_path, [f"{folder}/1.jpg" for folder in folders])).notes
    assert any(warning in note and "--layout" in note for note in notes), notes


def test_a_build_prints_what_it_inferred(tmp_path, capsys):
    source = write_files(tmp_path / "in", ["train/0/a.jpg", "train/1/b.jpg", "test/c.jpg"])
    result = ImageFolder(data_dir=tmp_path).build(source, dry_run=True)
    assert capsys.readouterr().err.splitlines() == [
        "Classes: 2 (0, 1)",
        "Split test: 1, such as test/c.jpg",
        "Split train: 2, such as train/0/a.jpg (0), train/1/b.jpg (1)",
    ]
    assert result.notes[0] == "No classes in test: the label there is -1."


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
    assert listing.notes[1:] == ["Skipped files that are not images: README, docs/notes.txt."]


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
    write_files(tmp_path, ["train/a/1.jpg", "train/.22/1.jpg", "val/c/1.jpg"])
    (tmp_path / "train/b").symlink_to("a")
    (tmp_path / "train/a/up").symlink_to(tmp_path.parent)
    listing = listed(tmp_path)
    assert sorted(places(listing)) == ["train/a/1.jpg", "train/b/1.jpg", "val/c/1.jpg"]
    assert listing.notes[:2] == [
        "Skipped hidden files and folders: .22.",
        "Links within the source list files twice: train/b/ is train/a/.",
    ]
    assert "No class of val is in train. Check these: c." in listing.notes[2]
