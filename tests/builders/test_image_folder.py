import os
import re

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
    "a split of another name": {
        "train/a/1.jpg": "train:a",
        "train/b/1.jpg": "train:b",
        "test/a/1.jpg": "test:a",
        "holdout/b/1.jpg": "holdout:b",
    },
    "classes with one subfolder": {
        "car/images/1.jpg": "train:car",
        "bus/images/1.jpg": "train:bus",
    },
    "classes with a subfolder each": {"car/red/1.jpg": "train:car", "bus/city/1.jpg": "train:bus"},
    "many classes, with train": {
        f"{name}/1.jpg": f"train:{name}" for name in ["train", *"abcdefghi"]
    },
    "a mask as a class": {"mask/1.jpg": "train:mask", "no_mask/1.jpg": "train:no_mask"},
    "a mask beside a face": {"mask/1.jpg": "train:mask", "face/1.jpg": "train:face"},
    "photos as a class": {"photo/1.jpg": "train:photo", "sketch/1.jpg": "train:sketch"},
    "padded classes": {
        f"{split}/{name}/1.jpg": f"{split}:{name}"
        for split in ("train", "test")
        for name in ("00000", "00001")
    },
    "chapters": {"7/1/a.jpg": "train:7", "7/2/a.jpg": "train:7", "8/3/a.jpg": "train:8"},
    "subsets": {"train-clean/7/a.jpg": "train-clean:7", "dev-other/8/a.jpg": "dev-other:8"},
    "speakers": {"train/1/a.jpg": "train:1", "train/2/a.jpg": "train:2", "dev/3/a.jpg": "dev:3"},
    "similar split names": {"train/a.jpg": "train:", "train_extra/a.jpg": "train_extra:"},
    "compound split names": {"seg_train/a/1.jpg": "seg_train:a", "seg_test/a/1.jpg": "seg_test:a"},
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
    "a folder that repeats its split": {"train/a/1.jpg": "train:a", "val/x_val/1.jpg": "val:"},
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


# The folders, and for each layout that the error offers, the place of the first one's file.
TWO_READINGS = {
    "ford/red audi/red": {"splits": "ford:red", "classes": "train:ford"},
    "old/a old/b new/a loose": {"splits": "old:a", "classes": "train:old"},
    "test train holdout extra unlabeled": {"splits": "test:", "classes": "train:test"},
    "test/a train/a holdout/a extra/a unlabeled": {"splits": "test:a", "classes": "train:test"},
    "bus train": {"splits": "bus:", "classes": "train:bus"},
    "new train/a train/b": {"splits": "new:", "classes": "train:new"},
    "x/new/new/a x/train/train/a": {"_/splits": "new:a", "_/class": "train:new"},
    "train_images extra_images more_images": {
        "splits": "train_images:",
        "classes": "train:train_images",
    },
    "test_tube train_station": {"splits": "test_tube:", "classes": "train:test_tube"},
    "cat/test cat/train dog/train": {"class/split": "test:cat", "_/splits": "test:"},
    "pets/cat pets/dog cars/ford": {
        "splits": "pets:cat",
        "classes": "train:pets",
        "_/class": "train:cat",
    },
    "00000 00001": {"flat": "train:", "classes": "train:00000"},
    "fold1 fold2": {"flat": "train:", "classes": "train:fold1"},
    "train/images train/masks": {"split": "train:", "splits": "train:images"},
    "unlabeled cat dog": {"classes": "train:unlabeled"},
    "test/cats test/dogs train/cat train/dog": {"splits": "test:cats"},
    "test/dogs test/cat train/cat train/dog": {"splits": "test:dogs"},
    "test/000 train/000 train/001": {"split": "test:", "splits": "test:000"},
}


@pytest.mark.parametrize("folders", TWO_READINGS)
def test_a_tree_with_two_readings_stops_and_names_the_layout_of_each(folders, tmp_path):
    files = [f"{folder}/1.jpg" for folder in folders.split()]
    with pytest.raises(BuildError, match="two ways") as caught:
        listed(write_files(tmp_path, files))
    offered = re.findall(r"--layout ([\w/]+)", str(caught.value))
    found = {layout: places(listed(tmp_path, layout=layout))[files[0]] for layout in offered}
    assert found == TWO_READINGS[folders]


def test_classes_from_elsewhere_settle_a_doubt_about_classes_but_not_about_splits(tmp_path):
    folds = write_files(tmp_path / "folds", ["fold1/cat.jpg", "fold2/dog.jpg"])
    assert listed(folds, label_pattern=r"(\w+)\.").class_names == ["cat", "dog"]
    cars = write_files(tmp_path / "cars", ["ford/red/a.jpg", "audi/red/b.jpg"])
    with pytest.raises(BuildError, match="--layout splits"):
        listed(cars, label_pattern=r"(\w+)\.")


def test_an_update_can_state_the_layout_of_a_tree_that_has_gained_a_reading(tmp_path):
    source = write_files(tmp_path / "in", ["bus/1.jpg", "car/1.jpg"])
    samples.build(source, tmp_path)
    write_files(source, ["train/1.jpg"])
    result = samples.build(source, tmp_path, update=True, layout="classes")
    assert sorted(each["label"] for each in samples.examples(result)) == [0, 1, 2]


def test_classes_that_differ_in_letter_case_must_be_declared(tmp_path):
    source = write_files(tmp_path / "in", ["train/CAT/1.jpg", "test/cat/1.jpg"])
    with pytest.raises(BuildError, match=r"'CAT' and 'cat' differ only.*--labels-file"):
        listed(source)
    (tmp_path / "names").write_text("cat\nCAT\n")
    assert listed(source, labels_file=tmp_path / "names").class_names == ["cat", "CAT"]


def test_a_build_prints_what_it_inferred(tmp_path, capsys):
    source = write_files(tmp_path / "in", ["train/0/a.jpg", "train/1/b.jpg", "test/c.jpg"])
    result = ImageFolder(data_dir=tmp_path).build(source, dry_run=True)
    assert capsys.readouterr().err.splitlines() == [
        "Classes: 2 (0, 1)",
        "Split test: 1, such as test/c.jpg",
        "Split train: 2, such as train/0/a.jpg (0), train/1/b.jpg (1)",
    ]
    assert result.notes[0] == "No classes in test: the label there is -1."


def test_classes_are_numbered_in_name_order_over_all_splits(tmp_path):
    write_files(
        tmp_path,
        ["train/b/1.jpg", "train/10/1.jpg", "test/C/1.jpg", "test/9/1.jpg", "test/b/1.jpg"],
    )
    (tmp_path / "train/a").mkdir()
    listing = listed(tmp_path)
    assert listing.class_names == ["10", "9", "C", "a", "b"]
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
    listing = listed(tmp_path, layout="splits")
    assert sorted(places(listing)) == ["train/a/1.jpg", "train/b/1.jpg", "val/c/1.jpg"]
    assert listing.notes[:2] == [
        "Skipped hidden files and folders: .22.",
        "Links within the source list files twice: train/b/ is train/a/.",
    ]
    assert "No class of val is in train." in listing.notes


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        ("train/cat train/dog test/cat test/fox", "These classes are not in train: fox."),
        ("ford/red audi/blue", "(audi, ford) are the classes, and their subfolders are ignored."),
    ],
)
def test_unusual_classes_get_a_note(folders, note, tmp_path):
    listing = listed(write_files(tmp_path, [f"{folder}/1.jpg" for folder in folders.split()]))
    assert note in " ".join(listing.notes)
