"""Under split fractions, equal files share a split, and stored examples keep theirs."""

import pathlib
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardwright import BuildError, storage
from shardwright.formats import manifest
from shardwright.schema.splits import Fractions
from shardwright.sources import tar_blocks
from shardwright.writer.held_out.division import Division
from tests.support import samples
from tests.support.source_updates import build, photo

FRACTIONS = "train=0.6,test=0.4"
PHOTOS = {f"{'cat' if n % 2 else 'dog'}/{n}.jpg": photo(n) for n in range(24)}


def divided(builder, source, tmp_path, **options):
    return build(builder, source, tmp_path / "out", split_fractions=FRACTIONS, **options)


def splits_by(result, feature):
    """The splits that hold each value of a feature."""
    found = {}
    for split in ("train", "test"):
        for example in samples.examples(result, split):
            found.setdefault(example[feature], set()).add(split)
    return found


def by_name(result):
    found = splits_by(result, "filename")
    return {name.rpartition("/")[2]: splits for name, splits in found.items()}


def test_copies_join_their_originals_which_keep_their_hashed_splits(tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    alone = divided("image_folder", source, tmp_path / "alone")
    copies = {name.replace(".", " copy."): data for name, data in PHOTOS.items()}
    split_of = Fractions.parse(FRACTIONS).split_of
    assert any(split_of(name) != split_of(copy) for name, copy in zip(PHOTOS, copies, strict=True))
    samples.write_files(source, copies)
    result = divided("image_folder", source, tmp_path)
    assert splits_by(result, "image") == splits_by(alone, "image")
    assert len(splits_by(result, "filename")) == 2 * len(PHOTOS)
    for again in ({}, {"update": True}, {"overwrite": True}):
        assert divided("image_folder", source, tmp_path, **again).shards_written == 0


@pytest.mark.parametrize(
    ("how", "has_ledger"),
    [
        ({"update": True}, True),
        ({"update": True, "version": "1.1.0"}, False),
        ({"overwrite": True}, True),
    ],
)
def test_renamed_corrected_and_copied_files_keep_their_splits(how, has_ledger, tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    first = divided("image_folder", source, tmp_path)
    before = splits_by(first, "image")
    if not has_ledger:
        pathlib.Path(first.path, ".ledger").unlink()
    (source / "cat").rename(source / "kitten")
    for n in (0, 2, 4, 6):
        (source / f"dog/{n}.jpg").rename(source / f"kitten/fixed-{n}.jpg")
        (source / f"dog/again-{n}.jpg").write_bytes(photo(n + 8))
    assert splits_by(divided("image_folder", source, tmp_path, **how), "image") == before
    assert divided("image_folder", source, tmp_path, **how).shards_written == 0


def test_in_a_bucket_the_second_plan_leaves_no_shard_of_the_first(gcs, tmp_path):
    copies = {name.replace(".", " copy."): data for name, data in PHOTOS.items()}
    source = samples.write_files(tmp_path / "in", PHOTOS | copies)
    options = {"split_fractions": FRACTIONS, "shard_size": 2500}
    result = build("image_folder", source, "gs://bucket/out", **options)
    assert set(map(len, splits_by(result, "image").values())) == {1}
    names = storage.get_filesystem(result.path).names(result.path)
    shards = manifest.load(result.path).shards
    assert {name for name in names if "-of-" in name} == {shard.name for shard in shards}


def test_a_renamed_class_keeps_its_splits_although_its_images_are_converted(tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    before = by_name(divided("image_folder", source, tmp_path))
    (source / "cat").rename(source / "kitten")
    assert by_name(divided("image_folder", source, tmp_path, overwrite=True, quality=50)) == before


def test_equal_files_that_an_earlier_release_parted_each_keep_their_split(tmp_path):
    copies = {name.replace(".", " copy."): data for name, data in PHOTOS.items()}
    source = samples.write_files(tmp_path / "in", PHOTOS | copies)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Division, "check", lambda *_: None)
        before = by_name(divided("image_folder", source, tmp_path))
    (source / "cat").rename(source / "kitten")
    assert by_name(divided("image_folder", source, tmp_path, update=True)) == before


def test_rows_that_name_images_keep_their_splits_when_labels_are_corrected(tmp_path):
    def table(label):
        lines = [f"{name},{label},question {n}\n" for name in PHOTOS for n in range(2)]
        return {"all.csv": ("image,label,question\n" + "".join(lines)).encode()}

    source = samples.write_files(tmp_path / "in", PHOTOS | table("yes"))
    options = {"image_column": ["image"]}
    before = splits_by(divided("table", source / "all.csv", tmp_path, **options), "image")
    assert set(map(len, before.values())) == {1}
    samples.write_files(source, table("maybe"))
    result = divided("table", source / "all.csv", tmp_path, update=True, **options)
    assert splits_by(result, "image") == before


def write_rows(path, numbers, label=lambda n: n % 3):
    lines = (f"{n},text {n},{label(n)},{label(n) * 2}\n" for n in numbers)
    path.write_text("id,text,label,double\n" + "".join(lines))
    return path


@pytest.mark.parametrize(
    ("how", "options"), [("update", {}), ("overwrite", {}), ("update", {"shuffle": True})]
)
def test_corrected_rows_stop_a_build_until_a_key_is_declared(how, options, tmp_path):
    source = write_rows(tmp_path / "rows.csv", range(60))
    path = divided("table", source, tmp_path, **options).path
    stored = samples.contents(path)
    write_rows(source, range(60), lambda n: (n + (n < 20)) % 3)
    with pytest.raises(BuildError, match=r"(?s)would move to .*--split-key"):
        divided("table", source, tmp_path, **options, **{how: True})
    assert samples.contents(path) == stored
    keyed = {**options, "split_key": "id"}
    before = splits_by(divided("table", source, tmp_path, overwrite=True, **keyed), "id")
    write_rows(source, range(60))
    assert splits_by(divided("table", source, tmp_path, update=True, **keyed), "id") == before


def test_repeated_removed_and_added_rows_need_no_key(tmp_path):
    source = write_rows(tmp_path / "rows.csv", [*range(60), *range(30)])
    before = splits_by(divided("table", source, tmp_path), "id")
    write_rows(source, range(20, 90))
    after = splits_by(divided("table", source, tmp_path, update=True), "id")
    assert sorted(after) == list(range(20, 90))
    assert all(after[n] == before[n] for n in range(20, 60))


def test_tar_blocks_stop_at_a_move_or_a_copy_and_listed_members_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_blocks, "BLOCK_SIZE", 3000)
    photos = {f"{n:03}.jpg": photo(n) for n in range(40)}
    source = samples.archive(tmp_path / "in/photos.tar", photos).parent
    before = splits_by(divided("image_folder", source, tmp_path, tar_order=True), "image")
    samples.archive(source / "photos.tar", dict(list(photos.items())[1:]))
    with pytest.raises(BuildError, match=r"(?s)would move to .*--split-key.*without --tar-order"):
        divided("image_folder", source, tmp_path, tar_order=True, update=True)
    del before[photo(0)]
    assert splits_by(divided("image_folder", source, tmp_path, overwrite=True), "image") == before
    samples.archive(source / "copies.tar", {f"copy{name}": data for name, data in photos.items()})
    with pytest.raises(BuildError, match=r"different splits:\n.*jpg \(test\) = .*jpg \(train\)"):
        divided("image_folder", source, tmp_path / "other", tar_order=True)


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


CORRECTIONS = {
    "repeated texts": lambda n, fixed: (f"t{n // 2}", f"label{n % 2}{'!' * fixed}", 0, 0),
    "one repeated text": lambda n, fixed: (f"t{max(n, 1)}", n % 2 + 2 * fixed, int(fixed), 0),
    "a key of two columns": lambda n, fixed: (
        n // 20,
        n % 20,
        *[n % 2 + 2 * (fixed and n < 99)] * 2,
    ),
}


@pytest.mark.parametrize("kind", CORRECTIONS)
def test_corrections_are_found_where_no_column_identifies_a_row(kind, tmp_path):
    def table(fixed):
        rows = (CORRECTIONS[kind](n, fixed) for n in range(400))
        return write_table(tmp_path / "rows.csv", "a,b,c,d", rows)

    divided("table", table(False), tmp_path)
    with pytest.raises(BuildError, match=r"(?s)would move to .*--split-key"):
        divided("table", table(True), tmp_path, update=True)


@pytest.mark.parametrize("step", [10, 30, 120])
def test_unrelated_rows_that_agree_by_chance_are_no_correction(step, tmp_path):
    draw = random.Random(step)
    rows = [(n, draw.randrange(18, 80), draw.choice("ab")) for n in range(300 + step)]
    path = tmp_path / "rows.csv"
    divided("table", write_table(path, "id,age,label", rows[:300]), tmp_path)
    result = divided("table", write_table(path, "id,age,label", rows[step:]), tmp_path, update=True)
    assert sorted(splits_by(result, "id")) == list(range(step, 300 + step))


def test_equal_images_inside_a_table_stop_the_build_until_a_key_is_declared(tmp_path):
    rows = [{"image": photo(n % 12), "scene": n % 12, "question": n} for n in range(48)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    arguments, options = ("table", tmp_path / "rows.parquet", tmp_path), {"image_column": ["image"]}
    with pytest.raises(BuildError, match=r"(?s)different splits:.*--split-key"):
        divided(*arguments, **options)
    result = divided(*arguments, **options, split_key="scene")
    assert set(map(len, splits_by(result, "image").values())) == {1}


def test_an_image_keeps_its_split_when_its_mask_is_corrected(tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    size = Image.open(source / "dog/0.jpg").size

    def table(value):
        Image.new("L", size, value).save(source / f"mask{value}.png")
        rows = [(name, f"mask{value}.png") for name in PHOTOS]
        return write_table(source / "all.csv", "image,mask", rows)

    options = {"image_column": ["image"], "mask_column": ["mask"]}
    before = splits_by(divided("table", table(1), tmp_path, **options), "image")
    result = divided("table", table(2), tmp_path, update=True, **options)
    assert splits_by(result, "image") == before


@pytest.mark.parametrize("how", [{"update": True}, {"overwrite": True, "version": "1.1.0"}])
def test_an_edited_file_in_a_renamed_class_keeps_its_split(how, tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    before = by_name(divided("image_folder", source, tmp_path))
    for path in (source / "cat").rename(source / "kitten").iterdir():
        path.write_bytes(photo(100 + int(path.stem)))
    assert by_name(divided("image_folder", source, tmp_path, **how)) == before


def test_renamed_files_stay_held_out_when_the_fractions_of_other_splits_change(tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    before = by_name(divided("image_folder", source, tmp_path))
    (source / "cat").rename(source / "kitten")
    divided("image_folder", source, tmp_path, update=True)
    options = {"split_fractions": "train=0.3,validation=0.3,test=0.4", "overwrite": True}
    after = by_name(build("image_folder", source, tmp_path / "out", **options))
    assert all(after[name] == {"test"} for name in before if before[name] == {"test"})


def test_files_that_are_renamed_and_converted_at_once_stop_the_build(tmp_path):
    source = samples.write_files(tmp_path / "in", PHOTOS)
    divided("image_folder", source, tmp_path)
    (source / "dog/0.jpg").rename(source / "dog/zero.jpg")
    with pytest.raises(BuildError, match="--update with the stored options first"):
        divided("image_folder", source, tmp_path, overwrite=True, quality=50)
