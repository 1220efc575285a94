"""The settings of each source, and how those in the ledgers of stored datasets compare."""

import json

import pytest

from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from shardwright.builders.text import Text
from shardwright.builders.video_sequences import VideoSequences
from shardwright.sources.migration import source_settings
from tests.support import samples

# These are as the ledgers of 0917ea5 hold them, for the default options.
TABLE = {
    **{name: [] for name in ("audio_column", "image_column", "label_column")},
    **dict.fromkeys(["decimal", "delimiter", "encoding", "escape", "header", "media_root"]),
    **dict.fromkeys(["quote", "schema", "skip_rows", "split_column", "split_key"]),
}
TEXT = {"encoding": None, "unit": "line"}
VIDEO = {"last_clip": "pad", "layout": "auto", "video_layout": "video"} | dict.fromkeys(
    ["clip_length", "clip_stride", "label_pattern", "labels_file", "schema"]
)
TAR = {"label_pattern": None, "layout": "auto", "sidecars": "auto", "tar_order": True}
TAR["labels_file_names_numbers"] = False


@pytest.fixture
def settings(tmp_path):
    """Returns the settings of a builder's source, as a ledger would hold them."""
    files = {"table/a.csv": b"n,x\n1,2\n", "text/a.txt": b"a\n", "frames/a/0.jpg": samples.jpeg()}
    samples.write_files(tmp_path, files)
    samples.archive(tmp_path / "images/a.tar", {"0.jpg": samples.jpeg()})
    roots = {Table: "table", Text: "text", ImageFolder: "images", VideoSequences: "frames"}

    def settings(builder, **options):
        source = builder(data_dir=tmp_path, **options).source(str(tmp_path / roots[builder]))
        return json.loads(json.dumps(source.list().settings))

    return settings


@pytest.mark.parametrize(
    ("builder", "recorded", "options", "differing"),
    [
        (Table, TABLE, {}, set()),
        (Table, TABLE, {"shuffle": True}, {"shuffle", "seed"}),
        (Table, TABLE, {"delimiter": ","}, {"delimiter"}),
        (Table, {**TABLE, "shuffle_seed": 0}, {"shuffle": True}, set()),
        (Table, {**TABLE, "shuffle_seed": 0}, {"shuffle": True, "seed": 0}, set()),
        (Table, {**TABLE, "shuffle_seed": 0}, {}, {"shuffle", "seed"}),
        (Text, TEXT, {}, set()),
        (Text, TEXT, {"unit": "file"}, {"unit"}),
        (Text, {**TEXT, "shuffle_seed": 0}, {"shuffle": True}, set()),
        (Text, {**TEXT, "shuffle_seed": 3}, {"shuffle": True, "seed": 4}, {"seed"}),
        (ImageFolder, {}, {}, set()),
        (ImageFolder, {}, {"layout": "flat", "sidecars": "no", "keys": "imagenet"}, set()),
        (ImageFolder, {}, {"tar_order": True}, {"tar_order"}),
        (ImageFolder, TAR, {"tar_order": True}, set()),
        (ImageFolder, TAR, {"tar_order": True, "layout": "flat", "sidecars": "yes"}, set()),
        (ImageFolder, {**TAR, "layout": "flat"}, {"tar_order": True}, {"layout"}),
        (ImageFolder, TAR, {}, {"tar_order", "labels_file_names_numbers"}),
        (VideoSequences, VIDEO, {"sidecars": "no"}, set()),
        (VideoSequences, VIDEO, {"clip_length": 2}, {"clip_length", "video_layout"}),
        (VideoSequences, {**VIDEO, "frame_rate": 2.0}, {}, {"frame_rate"}),
    ],
)
def test_a_ledger_with_some_options_differs_only_where_they_do(
    settings, builder, recorded, options, differing
):
    current = settings(builder, **options)
    migrated = source_settings(recorded, current)
    assert migrated.keys() >= current.keys()
    assert {name for name in migrated if migrated[name] != current.get(name)} == differing


def test_a_missing_frame_rate_was_not_given(settings):
    current = {**settings(VideoSequences), "frame_rate": 2.0}
    assert source_settings(VIDEO, current)["frame_rate"] is None


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        (Table, {"shuffle": True}),
        (Text, {"shuffle": True}),
        (ImageFolder, {"sidecars": "no"}),
        (VideoSequences, {"sidecars": "no"}),
    ],
)
def test_a_complete_record_stays_as_it_is(settings, builder, options):
    plain, other = settings(builder), settings(builder, **options)
    assert plain != other
    assert (source_settings(plain, other), source_settings(other, plain)) == (plain, other)


def test_a_new_setting_of_a_users_source_is_a_change():
    assert source_settings({"size": 1}, {"size": 1, "layout": "flat"}) == {"size": 1}


def test_no_path_is_a_setting(settings, tmp_path):
    files = {"classes": b"a\n", "rows.csv": b"file,note\n0.jpg,x\n", "list": b"0.jpg\n"}
    samples.write_files(tmp_path, files)
    paths = {
        "labels_file": str(tmp_path / "classes"),
        "label_table": [tmp_path / "rows.csv"],
        "split_list": [f"test={tmp_path / 'list'}"],
    }
    assert settings(ImageFolder, **paths) == settings(ImageFolder)
    assert settings(Table, media_root=str(tmp_path)) == settings(Table)
    assert "schema" not in settings(Table) | settings(VideoSequences)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_blocks_end_where_the_ledgers_of_stored_datasets_have_them(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes((("é" * 99 + "\n") * 25_000).encode(encoding))
    listing = Text(data_dir=tmp_path, encoding=encoding).source(str(tmp_path)).list()
    assert [item.count for item in listing.items] == [10_486, 10_486, 4_028]


@pytest.mark.parametrize(("header", "recorded"), [("yes", "yes"), ("no", None)])
def test_a_table_built_without_the_option_had_a_header(header, recorded):
    assert source_settings(TABLE, TABLE | {"header": header})["header"] == recorded
