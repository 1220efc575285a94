"""Tables of labels, lists of splits and sidecars, joined to the files of a folder."""

import json

import pandas as pd
import pytest

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.image_folder import ImageFolderSource
from shardwright.builders.table import Table
from shardwright.builders.video_sequences import VideoSequences
from shardwright.sources import labels
from shardwright.sources.folder_options import FolderOptions
from tests.support import samples
from tests.support.movies import movie
from tests.support.samples import jpeg

IMAGENET = ["train/a/1.jpg", "train/b/1.jpg", "val/x.jpg", "val/y.jpg"]


def tree(root, images, texts):
    samples.write_files(root, images)
    return samples.write_files(
        root, {name: t if isinstance(t, bytes) else t.encode() for name, t in texts.items()}
    )


def listed(root, **options):
    return ImageFolderSource(str(root), FolderOptions(**options)).list()


def places(listing):
    return {item.key: f"{item.split}:{item.group}" for item in listing.items}


def rows(listing):
    return {item.key: labels.values(item) for item in listing.items}


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "header", ["file_name ,label ,Note ", " File Name,LABEL,Note", "FILE_NAME,\u00a0Label, Note"]
)
@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_spaces_and_letter_case_in_a_header_change_nothing(header, name, tmp_path):
    cells = [["a.jpg", "cat", "x"], ["b.jpg", "dog", "y"]]
    text = "\n".join([header, *map(",".join, cells)])
    if name.endswith("jsonl"):
        text = json_lines(*(dict(zip(header.split(","), row, strict=True)) for row in cells))
    listing = listed(tree(tmp_path, ["a.jpg", "b.jpg"], {name: text}))
    assert places(listing) == {"a.jpg": "train:cat", "b.jpg": "train:dog"}
    assert rows(listing) == {"a.jpg": {"Note": "x"}, "b.jpg": {"Note": "y"}}


def test_an_option_finds_its_column_in_any_letter_case(tmp_path):
    source = tree(tmp_path, ["a.jpg"], {"t.csv": "ID ,Breed ,Set\na,pug,test\n"})
    options = {"file_column": "id", "label_column": "breed", "split_column": "set"}
    assert places(listed(source, label_table=["t.csv"], **options)) == {"a.jpg": "test:pug"}


def test_an_empty_metadata_file_is_refused(tmp_path):
    with pytest.raises(BuildError, match=r"metadata\.csv: .*empty"):
        listed(tree(tmp_path, ["a.jpg"], {"metadata.csv": ""}))


def test_a_column_of_numbers_that_stays_text_gets_a_note(tmp_path):
    text = "file_name,label,price\na.jpg,x,1 200\nb.jpg,y,5\n"
    [note] = listed(tree(tmp_path, ["a.jpg", "b.jpg"], {"metadata.csv": text})).notes
    assert note.endswith("gaps between their thousands, such as '1 200'.")


def test_the_files_of_a_test_table_do_not_stay_in_train(tmp_path):
    texts = {"train.csv": "a.jpg,cat\n", "test.csv": "b.jpg,cat\n"}
    source = tree(tmp_path, ["a.jpg", "b.jpg"], texts)
    with pytest.raises(UsageError, match=r"--split-list SPLIT=test\.csv"):
        listed(source, label_table=list(texts))
    listing = listed(source, label_table=list(texts), split_list=["test=test.csv"])
    assert places(listing) == {"a.jpg": "train:cat", "b.jpg": "test:cat"}


def test_two_spellings_of_the_label_column_are_refused(tmp_path):
    source = tree(tmp_path, ["a.jpg"], {"metadata.csv": "file_name,Label,LABEL\na.jpg,x,y\n"})
    with pytest.raises(BuildError, match=r"'LABEL'.* are all label"):
        listed(source)


@pytest.mark.parametrize("where", ["disk", "zip", "gcs"])
def test_metadata_columns_become_features(where, tmp_path, request):
    train = json_lines(
        {"file_name": "0.jpg", "label": "kite", "size": [1, 2], "any": 1, "image": "x"},
        {"file_name": "more/1.jpg", "label": "boat", "size": [], "any": "a", "image": "y"},
    )
    texts = {"train/metadata.jsonl": train, "test/metadata.csv": "file_name,text\r\n0.jpg,é\r\n"}
    source = tree(tmp_path / "in", ["train/0.jpg", "train/more/1.jpg", "test/0.jpg"], texts)
    if where == "zip":
        source = samples.archive(tmp_path / "in.zip", samples.contents(source))
    elif where == "gcs":
        source = request.getfixturevalue("gcs").put_folder(source, "in")
    result = samples.build(source, tmp_path)
    assert shardwright.open(result.path).class_names == ["boat", "kite"]
    names = ("label", "size", "any", "image_", "text")
    assert {e["filename"]: [e[n] for n in names] for e in samples.examples(result, "all")} == {
        "train/0.jpg": [1, [1, 2], 1, "x", None],
        "train/more/1.jpg": [0, [], "a", "y", None],
        "test/0.jpg": [-1, None, None, None, "é"],
    }


def test_a_changed_table_is_a_changed_input(tmp_path):
    source = tree(tmp_path / "in", ["0.jpg"], {"metadata.csv": "file_name,text\n0.jpg,old\n"})
    assert samples.through_tfds(samples.build(source, tmp_path))[0]["text"] == b"old"
    tree(source, [], {"metadata.csv": "file_name,text\n0.jpg,new\n"})
    with pytest.raises(BuildError, match="Pass --overwrite"):
        samples.build(source, tmp_path)


def test_a_column_of_file_names_adds_those_files(tmp_path):
    table = {"metadata.csv": "twin_file_name,file_name\nmasks/0.jpg,images/0.jpg\n"}
    result = samples.build(tree(tmp_path / "in", ["images/0.jpg", "masks/0.jpg"], table), tmp_path)
    assert samples.examples(result) == [
        {"image": jpeg(0), "label": -1, "filename": "images/0.jpg", "twin": jpeg(1)}
    ]


def test_audio_and_video_are_joined_too(tmp_path):
    sounds = {name: samples.sound() for name in ("no/0.flac", "yes/0.flac")}
    table = {"metadata.csv": "file_name,text\nno/0.flac,No\nyes/0.flac,Yes\n"}
    result = samples.build(tree(tmp_path / "a", sounds, table), tmp_path, AudioFolder)
    assert {(e["label"], e["text"]) for e in samples.examples(result)} == {(0, "No"), (1, "Yes")}
    texts = {"about.csv": "id,class,fps\nv,run,25\nw,sit,30\n", "held.txt": "w.avi 7\n"}
    source = tree(tmp_path / "v", ["frames/v/1.jpg", "frames/w/1.jpg"], texts)
    options = {"label_table": "about.csv", "split_list": "test=held.txt", "video_layout": "frame"}
    (frame,) = samples.examples(samples.build(source, tmp_path, VideoSequences, **options), "test")
    assert (frame["sequence_id"], frame["label"], frame["fps"]) == ("frames/w", 1, 30)


def test_the_rules_of_layout_apply_to_folders_of_frames(tmp_path):
    videos = ["train_set/train_set/run/v", "train_set/train_set/sit/v", "test_videos/frames/w"]
    samples.write_files(tmp_path, [f"{video}/1.jpg" for video in videos])
    found = places(VideoSequences().source(str(tmp_path)).list())
    assert [found[video] for video in videos] == ["train_set:run", "train_set:sit", "test_videos:"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val_labels.csv", "ImageId,Kind\nx,b\ny,a\n"),
        ("labels.csv", "\ufeffKind;Path\r\nb;val\\x.jpg\r\na;./val/y.jpg\r\n"),
        ("labels.csv", "n,path,label\n0,/kaggle/input/val/x.jpg,b\n1,/kaggle/input/val/y.jpg,a"),
        ("labels.csv", "id,label\nx,b\ny,a\n".encode("utf-16")),
        ("val/val_annotations.txt", "x.jpg\tb\t0\t9\ny.jpg\ta\t0\t9\n"),
        ("labels.tsv", "image.name\timage.kind\nx\tb\ny\ta\n"),
        ("labels.txt", "x.jpg b\ny.jpg a\n"),
        ("labels.jsonl", json_lines({"f": "x", "c": "b"}, {"f": "y", "c": "a"})),
        ("labels.parquet", pd.DataFrame({"f": ["x", "y"], "c": ["b", "a"]}).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_a_flat_split_gets_its_labels_from_a_table(name, text, tmp_path):
    tree(tmp_path, IMAGENET, {name: text})
    assert (
        f"To read {name} as a table of labels, pass --label-table FILE." in listed(tmp_path).notes
    )
    listing = listed(tmp_path, label_table=name)
    assert [places(listing)[name] for name in IMAGENET] == ["train:a", "train:b", "val:b", "val:a"]
    assert (listing.class_names, listing.rejected) == (["a", "b"], [])


def test_numbers_beside_names_need_a_labels_file(tmp_path):
    source = tree(tmp_path / "in", IMAGENET, {"../val.txt": "x 0\ny 1\n", "../names": "b\na\n"})
    with pytest.raises(BuildError, match="Pass --labels-file"):
        listed(source, label_table=tmp_path / "val.txt")
    listing = listed(source, label_table=tmp_path / "val.txt", labels_file=tmp_path / "names")
    assert [places(listing)[name] for name in IMAGENET[2:]] == ["val:b", "val:a"]


def test_numbers_that_follow_the_folders_keep_their_names(tmp_path):
    table = {"metadata.csv": "file_name,label\ncat/1.jpg,1\ndog/1.jpg,0\n"}
    listing = listed(tree(tmp_path, ["cat/1.jpg", "dog/1.jpg"], table))
    assert (listing.class_names, places(listing)["cat/1.jpg"]) == (["dog", "cat"], "train:cat")


def test_a_table_looks_in_the_split_that_it_is_named_for(tmp_path):
    images = ["train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg"]
    tree(tmp_path, images, {"train.csv": "id,breed\n1,pug\n2,lab\n"})
    assert rows(listed(tmp_path, label_table="train.csv"))[images[0]] == {"breed": "pug"}
    found = places(listed(tmp_path, label_table="train.csv", label_column="breed"))
    assert [found[n] for n in images] == ["train_images:pug", "train_images:lab", "test_images:"]


def test_whatever_has_no_partner_is_named(tmp_path):
    table = "id,label\nx,a\nx,b\ngone,a\n1.jpg,a\nz,\n"
    listing = listed(
        tree(tmp_path, [*IMAGENET, "val/z.jpg"], {"t.csv": table}), label_table="t.csv"
    )
    assert listing.rejected == [
        ("t.csv", "row 3: 'gone' names no file of the source"),
        (
            "t.csv",
            "row 4: '1.jpg' may be any of train/a/1.jpg, train/b/1.jpg; give more of its path",
        ),
        ("val/x.jpg", "its class is given as both 'a' and 'b'"),
        ("val/y.jpg", "it has no row in t.csv"),
    ]
    assert places(listing)["val/z.jpg"] == "val:"


def test_several_rows_for_a_file_give_a_list(tmp_path):
    table = "image,caption,split\nx.jpg,A cat,Test\nx.jpg,A pet,Test\ny.jpg,A dog,train\n"
    tree(tmp_path, ["x.jpg", "y.jpg"], {"captions.txt": table})
    listing = listed(tmp_path, label_table="captions.txt", split_column="split")
    assert rows(listing) == {
        "x.jpg": {"caption": ["A cat", "A pet"]},
        "y.jpg": {"caption": ["A dog"]},
    }
    assert places(listing) == {"x.jpg": "test:", "y.jpg": "train:"}


def test_lists_move_files_into_splits(tmp_path):
    lists = {"testing_list.txt": "a/1.jpg\r\n\r\nb/gone.jpg\r\n", "train.txt": "a/2 0\n"}
    tree(tmp_path, ["a/1.jpg", "a/2.jpg", "b/1.jpg"], lists)
    assert "testing_list.txt, train.txt as a list of a split" in listed(tmp_path).notes[-1]
    listing = listed(tmp_path, split_list="test=testing_list.txt")
    assert places(listing) == {"a/1.jpg": "test:a", "a/2.jpg": "train:a", "b/1.jpg": "train:b"}
    assert "line 3: 'b/gone.jpg' names no file" in listing.rejected[0][1]
    listing = listed(tmp_path, split_list=["test=testing_list.txt", "train=train.txt"])
    assert listing.rejected[0] == ("b/1.jpg", "it is not in train.txt, nor in another split list")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n2,1\n", {}, "choose one with --file-column"),
        ("a,b\n7,8\n", {}, "No column of t.csv names a file"),
        ("a,b\n1,x\n", {"label_column": "c"}, "the columns of the labels are: a, b"),
        ("a,b\n1,0.5\n", {"label_column": "b"}, "holds no names or integers"),
        ("a,b\n1,é\n".encode("cp1252"), {}, "t.csv: .*--table-option encoding=VALUE"),
        ("", {"label_table": "u.csv"}, "u.csv is not one file"),
        ("a,b\n1,x\n", {"split_list": "t.csv"}, "like test=testing_list.txt"),
    ],
)
def test_a_table_that_cannot_be_joined_says_why(text, options, message, tmp_path):
    tree(tmp_path, ["1.jpg", "2.jpg"], {"t.csv": text})
    with pytest.raises((BuildError, UsageError), match=message):
        listed(tmp_path, **{"label_table": "t.csv", **options})


def test_labels_that_differ_in_letter_case_stop_a_folder_and_a_table(tmp_path):
    source = tree(
        tmp_path / "in",
        ["a.jpg", "b.jpg"],
        {"metadata.csv": "file_name,label\na.jpg,CAT\nb.jpg,cat\n"},
    )
    with pytest.raises(BuildError, match=r"letter case.*--labels-file"):
        listed(source)
    table = source / "metadata.csv"
    with pytest.raises(BuildError, match=r"letter case.*--schema"):
        samples.build(table, tmp_path, Table, label_column="label")
    (schema := tmp_path / "schema.json").write_text('{"label": {"label": ["cat", "CAT"]}}')
    result = samples.build(table, tmp_path, Table, label_column="label", schema=str(schema))
    assert [each["label"] for each in samples.examples(result)] == [1, 0]


def test_a_table_in_another_encoding_is_read_with_an_option(tmp_path):
    tree(tmp_path, ["1.jpg"], {"metadata.csv": "file_name,b\n1.jpg,é\n".encode("cp1252")})
    assert rows(listed(tmp_path, table_option="encoding=cp1252")) == {"1.jpg": {"b": "é"}}
    assert rows(listed(tmp_path, sidecars="no")) == {"1.jpg": {}}


def test_numbered_folders_give_what_their_tar_shards_give(tmp_path):
    for shard in ("00000", "00001"):
        files = {f"{shard}0.jpg": jpeg(), f"{shard}0.txt": shard.encode(), f"{shard}0.json": b"{}"}
        samples.write_files(tmp_path / "files" / shard, files)
        samples.archive(tmp_path / f"tars/{shard}.tar", files)
    built = [
        samples.build(tmp_path / name, tmp_path, name=f"{name}_") for name in ("files", "tars")
    ]
    first, second = ({e["text"]: {**e, "filename": ""} for e in samples.examples(b)} for b in built)
    assert first == second
    assert first["00001"]["label"] == -1


def test_video_files_have_sidecars_and_tables_too(tmp_path):
    files = {"00000/7.mp4": movie(2), "00000/7.txt": "A clip", "00000/7.json": '{"n": [7]}'}
    source = tree(
        tmp_path / "in", [], files | {"metadata.csv": "file_name,year\n00000/7.mp4,1999\n"}
    )
    (video,) = samples.examples(samples.build(source, tmp_path, VideoSequences))
    assert (video["text"], video["metadata"], video["year"]) == ("A clip", {"n": [7]}, 1999)
    assert "label" not in video


def test_sidecars_in_class_folders_are_read_on_request(tmp_path):
    tree(tmp_path, ["a/x.1.jpg", "b/x.2.jpg"], {"a/x.1.txt": "One", "b/x.2.txt": "Two"})
    assert listed(tmp_path).notes[-1].endswith("pass --sidecars yes.")
    assert not listed(tmp_path).fields
    assert [field.name for field in listed(tmp_path, sidecars="yes").fields] == ["text"]


@pytest.mark.parametrize("name", ["Metadata.csv", "METADATA.CSV"])
def test_metadata_is_read_in_any_letter_case(name, tmp_path):
    root = tree(tmp_path, ["a.jpg"], {name: "file_name,label\na.jpg,cat\n"})
    assert places(listed(root)) == {"a.jpg": "train:cat"}


def test_a_file_that_only_another_column_names_gets_the_option(tmp_path):
    root = tree(tmp_path, ["a.jpg", "am.png"], {"metadata.csv": "file_name,mask\na.jpg,am.png\n"})
    [(name, reason)] = listed(root).rejected
    assert name == "am.png"
    assert "--mask-column mask" in reason
