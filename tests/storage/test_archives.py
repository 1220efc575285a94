import bz2
import gzip
import io
import itertools
import json
import lzma
import random
import tarfile
import zipfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright
from shardwright import BuildError, UsageError
from shardwright.builders.audio_folder import AudioFolder
from shardwright.storage import archives, inflate, listing, spool
from shardwright.storage.input_file import FileRange, InputFile
from tests.support import samples
from tests.support.cloud.gcs import Fault
from tests.support.samples import archive, jpeg

ENDINGS = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]


def found(result):
    names = shardwright.open(result.path, "all").class_names
    return {
        (split, names[each["label"]] if each["label"] >= 0 else None, each["filename"])
        for split in result.splits
        for each in samples.examples(result, split)
    }


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_archive_gives_the_same_shards_as_its_folder(ending, pets, tmp_path):
    litter = {"__MACOSX/train/._0.jpg": b"x", "train/cat/.DS_Store": b"x"}
    packed = archive(tmp_path / f"pets.{ending}", {**samples.contents(pets), **litter})
    built = [
        samples.build(each, tmp_path / each.name.upper(), num_shards=3) for each in (pets, packed)
    ]
    first, second = (samples.contents(each.path) for each in built)
    assert first.pop("manifest.json") != second.pop("manifest.json")
    assert first == second
    assert samples.build(packed, tmp_path / packed.name.upper(), num_shards=3).shards_written == 0


@pytest.mark.parametrize(
    ("packed", "expected"),
    [
        (
            {"photos.zip": ["photos/cat/1.jpg", "photos/dog/1.jpg"]},
            {
                ("train", "cat", "photos.zip/photos/cat/1.jpg"),
                ("train", "dog", "photos.zip/photos/dog/1.jpg"),
            },
        ),
        (
            {"train.zip": ["cat/1.jpg", "dog/1.jpg"], "test.tar": ["test/cat/2.jpg"]},
            {
                ("train", "cat", "train.zip/cat/1.jpg"),
                ("train", "dog", "train.zip/dog/1.jpg"),
                ("test", "cat", "test.tar/test/cat/2.jpg"),
            },
        ),
        (
            {"val/n014.tar": ["./1.jpg"], "val/n029.tar": ["1.jpg"]},
            {("val", "n014", "val/n014.tar/1.jpg"), ("val", "n029", "val/n029.tar/1.jpg")},
        ),
        (
            {"part-1.tar": ["cat/1.jpg"], "part-2.tar": ["../../dog/é.jpg"]},
            {("train", "cat", "part-1.tar/cat/1.jpg"), ("train", "dog", "part-2.tar/dog/é.jpg")},
        ),
        (
            {"cat.zip": ["cat/s1/1.jpg"], "dog.zip": ["dog/s2/1.jpg"]},
            {("train", "cat", "cat.zip/cat/s1/1.jpg"), ("train", "dog", "dog.zip/dog/s2/1.jpg")},
        ),
        (
            {"shard0.tar": ["1.jpg"], "shard1.tar": ["shard1/2.jpg"]},
            {("train", None, "shard0.tar/1.jpg"), ("train", None, "shard1.tar/shard1/2.jpg")},
        ),
    ],
    ids=["wrapped", "splits", "classes", "parts", "nested classes", "shards"],
)
def test_splits_and_classes_are_found_through_archives(packed, expected, tmp_path):
    for name, members in packed.items():
        archive(tmp_path / "in" / name, dict.fromkeys(members, jpeg()))
    assert found(samples.build(tmp_path / "in", tmp_path)) == expected


def test_imagenets_tar_of_tars(tmp_path):
    inner = {
        f"n0{n}.tar": archive(tmp_path / "x.tar", {"a.JPEG": jpeg(n)}).read_bytes()
        for n in (14, 29)
    }
    result = samples.build(archive(tmp_path / "all.tar", inner), tmp_path)
    assert found(result) == {("train", "n014", "n014/a.JPEG"), ("train", "n029", "n029/a.JPEG")}


def test_webdataset_shards_give_labels_captions_and_metadata(tmp_path):
    for shard, numbers in {
        "pets-train-000": (0, 10),
        "pets-train-001": (2,),
        "pets-val-000": (3,),
    }.items():
        files = {}
        for n in numbers:
            files |= {f"{n}.jpg": jpeg(n), f"{n}.cls": b"%d\n" % n, f"{n}.txt": b"Pet %d" % n}
            files |= {f"{n}.json": json.dumps({"n": [n]}).encode()} if n else {}
        archive(tmp_path / f"in/{shard}.tar", files)
    result = samples.build(tmp_path / "in", tmp_path)
    by_label = {each["label"]: each for each in samples.examples(result)}
    assert (set(result.splits), set(by_label)) == ({"train", "val"}, {0, 2, 10})
    assert result.notes[-1:] == (
        "These have no .json file, so their metadata is null: pets-train-000.tar/0.jpg.",
    )
    assert by_label[10] == {
        "image": jpeg(10),
        "label": 10,
        "filename": "pets-train-000.tar/10.jpg",
        "text": "Pet 10",
        "metadata": {"n": [10]},
    }
    assert by_label[0]["metadata"] is None
    assert samples.through_tfds(result, "val")[0]["text"] == b"Pet 3"


def test_audio_in_a_zip_on_gcs(gcs, tmp_path):
    files = {f"{name}/{n}.flac": samples.sound(n) for name in ("yes", "no") for n in range(3)}
    shardwright.storage.write(
        "gs://bucket/in.zip", archive(tmp_path / "in.zip", files).read_bytes()
    )
    result = samples.build("gs://bucket/in.zip", tmp_path, AudioFolder)
    assert {each["filename"]: each["audio"] for each in samples.examples(result)} == files


def test_an_archive_beside_its_extracted_files_is_not_read_twice(tmp_path):
    source = samples.write_files(tmp_path / "in", ["cat/1.jpg", "dog/2.jpg"])
    archive(source / "download.zip", samples.contents(source))
    result = samples.build(source, tmp_path)
    assert result.splits["train"]["examples"] == 2
    assert "download.zip" in result.notes[0]
    archive(source / "download.zip", {"cat/1.jpg": jpeg(0), "dog/2.jpg": jpeg(1), "dog/3.jpg": b""})
    with pytest.raises(BuildError, match=r"download\.zip: most of it .* but not dog/3\.jpg"):
        samples.build(source, tmp_path)
    source = samples.write_files(tmp_path / "other", ["train/cat/1.jpg"])
    archive(source / "test.zip", {"cat/1.jpg": jpeg(0)})
    assert set(samples.build(source, tmp_path / "out").splits) == {"train", "test"}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kept", [0.5, 0.8])
def test_a_truncated_archive_is_named(ending, kept, pets, tmp_path):
    packed = archive(tmp_path / f"in/pets.{ending}", samples.contents(pets))
    packed.write_bytes(packed.read_bytes()[: int(packed.stat().st_size * kept) // 512 * 512])
    with pytest.raises(BuildError, match=rf"in/pets\.{ending}: .*truncated"):
        samples.build(tmp_path / "in", tmp_path)


def test_a_tar_truncated_between_members_or_joined_to_another_is_named(tmp_path):
    packed = archive(tmp_path / "a.tar", {"a/1.jpg": jpeg(1), "a/2.jpg": jpeg(2)})
    with tarfile.open(packed) as opened:
        second = opened.getmembers()[1].offset
    for data in (packed.read_bytes() * 2, packed.read_bytes()[:second]):
        packed.write_bytes(data)
        with pytest.raises(BuildError, match=r"a\.tar: it is a truncated or damaged archive"):
            samples.build(packed, tmp_path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_damaged_and_duplicate_members_are_named_and_can_be_skipped(tmp_path):
    packed = archive(tmp_path / "a.zip", {f"a/{n}.jpg": jpeg(n) for n in range(4)})
    with zipfile.ZipFile(packed, "a") as opened:
        opened.writestr("a/3.jpg", jpeg(9))
    data = bytearray(packed.read_bytes())
    data[data.index(jpeg(0)) + 15] ^= 1  # The JPEG's own check would not see this.
    packed.write_bytes(data)
    assert samples.build(packed, tmp_path, on_error="skip").skipped == (
        ("a/0.jpg", "it fails the archive's checksum"),
        ("a/3.jpg", "the archive has two files of this name"),
    )


def test_large_gzipped_archives_are_read_in_their_order(pets, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_GZIPPED_TO_SHUFFLE", 1000)
    files = samples.contents(pets / "train")
    result = samples.build(archive(tmp_path / "a.tgz", files), tmp_path, num_shards=2)
    assert [each["filename"] for each in samples.examples(result)] == list(files)
    assert "gunzip" in result.notes[0]


@given(st.randoms(use_true_random=True), st.lists(st.integers(0, 400_000), min_size=2, max_size=12))
def test_any_range_of_a_gzip_file_can_be_read(tmp_path_factory, random, offsets):
    parts = [random.randbytes(50_000) + bytes(100_000) + random.randbytes(50_000) for _ in "ab"]
    path = tmp_path_factory.getbasetemp() / "two.gz"
    path.write_bytes(b"".join(gzip.compress(part, 1) for part in parts) + bytes(9))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inflate, "_FIRST_SPACING", 20_000)
        patch.setattr(inflate, "_MAX_CHECKPOINTS", 6)
        patch.setattr(inflate, "_CHECKPOINTS", inflate._Checkpoints())
        whole = archives.uncompressed(str(path), FileRange("", path.stat().st_size))
        assert whole.size == 400_000
        for start, stop in map(sorted, itertools.pairwise(offsets)):
            part = InputFile(str(path), whole.part(start, stop - start))
            assert part.read() == b"".join(parts)[start:stop]


def test_hashed_fractions_divide_train_and_stay_as_it_grows(tmp_path):
    def tested(count):
        names = [f"train/{name}/{n}.jpg" for name in "ab" for n in range(count)]
        image = jpeg()
        files = {name: image + name.encode() for name in [*names, "test/a/0.jpg"]}
        source = samples.write_files(tmp_path / "in", files)
        result = samples.build(source, tmp_path / str(count), split_fractions="train=0.75,val=0.25")
        assert sum(split["examples"] for split in result.splits.values()) == 2 * count + 1
        return {each["filename"] for each in samples.examples(result, "val")}

    before, after = tested(100), tested(150)
    assert 30 < len(before) < 70
    assert before == {name for name in after if int(name[8:-4]) < 100}
    with pytest.raises(UsageError, match="name test, which the source already has"):
        samples.build(tmp_path / "in", tmp_path, split_fractions="train=0.5,test=0.5")


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, spool.zstd.compress])
def test_a_worker_decompresses_for_itself_what_cannot_be_read_in_place(
    compress, tmp_path, monkeypatch
):
    monkeypatch.setattr(spool, "_CHUNK_SIZE", 1000)
    files = {f"{n}.jpg": jpeg(n) for n in range(3)}
    tar = archive(tmp_path / "a.tar", files).read_bytes()
    packed = compress(tar[:3000]) + compress(tar[3000:])  # As parallel compressors write it.
    source = samples.write_files(tmp_path / "in", {"a.tar.zst": packed}) / "a.tar.zst"
    listed = shardwright.find_files(source)
    spool.release()
    assert {file.name: InputFile("", file).read() for file in listed} == files
    source.write_bytes(packed[:20] + bytes(99) + packed[119:])
    with pytest.raises(BuildError, match=r"a\.tar\.zst: .*damaged"):
        shardwright.find_files(source)


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_name_without_the_utf8_flag(encoding, tmp_path):
    name, path = "café.txt".encode(encoding), tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as made:
        made.writestr("x" * len(name), b"text")
    path.write_bytes(path.read_bytes().replace(b"x" * len(name), name))
    assert [file.name.rpartition("/")[2] for file in shardwright.find_files(path)] == ["café.txt"]


def test_a_part_of_a_member_stops_at_its_end(tmp_path):
    (file, _) = shardwright.find_files(archive(tmp_path / "a.tar", {"a": b"abcde", "b": b"f"}))
    assert [InputFile("", file.part(at, 3)).read() for at in (0, 3, 6)] == [b"abc", b"de", b""]


@pytest.mark.parametrize("tar_order", [False, True])
def test_the_parts_of_a_key_are_not_taken_for_examples(tar_order, tmp_path):
    def count(name, members, **options):
        packed = archive(tmp_path / f"{name}.tar", dict.fromkeys(members, jpeg()))
        result = samples.build(packed, tmp_path / name, tar_order=tar_order, **options)
        return len(samples.examples(result))

    parts = ["k.jpg", "l.jpg", "k.mask.png", "l.mask.png"]
    with pytest.raises(BuildError, match=r"k\.jpg and k\.mask\.png share a key.*--sidecars yes"):
        count("parts", parts)
    with pytest.raises(BuildError, match="share a key"):
        count("wrapped", [f"data/{name}" for name in parts], layout="class")
    assert count("parts", parts, sidecars="yes") == 4
    assert count("numbers", ["cat.1.jpg", "cat.2.jpg"]) == 2
    assert count("rare", ["a.jpg", "photo.jpg", "photo.v2.jpg"]) == 3
    assert count("classes", ["cat/photo.jpg", "cat/photo.v2.jpg"], layout="class") == 2


def test_a_sidecar_that_is_unreadable_or_shared_is_named(tmp_path):
    files = dict.fromkeys(["0.jpg", "1.jpg", "1.mask.jpg"], jpeg()) | {"1.txt": b"One"}
    packed = archive(tmp_path / "a.tar", files | {"0.txt": b"Nought", "./0.txt": b"Zero"})
    with pytest.raises(BuildError, match=r"1\.jpg and 1\.mask\.jpg share 1\.txt.*--sidecars yes"):
        samples.build(packed, tmp_path, on_error="skip")
    result = samples.build(packed, tmp_path, on_error="skip", sidecars="yes")
    assert result.skipped == (("0.jpg", "0.txt: the archive has two files of this name"),)
    assert [each["text"] for each in samples.examples(result)] == ["One", "One"]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_huge_name_is_called_too_long(name, tmp_path):
    packed = archive(tmp_path / name, {"1.jpg": jpeg(), "x" * 5_000_000: b""})
    [(_, reason)] = shardwright.list_files(packed).broken
    assert "has a name or attributes of 5,000," in reason
    assert reason.endswith("the limit is 4 MB")


def test_a_zip_file_that_cannot_be_downloaded_is_not_taken_for_a_damaged_one(gcs, tmp_path):
    gcs.put("in/a.zip", archive(tmp_path / "a.zip", {"1.jpg": jpeg()}).read_bytes())
    gcs.faults.append(Fault("^GET /download", 403, after=1))
    with pytest.raises(PermissionError, match="injected"):
        shardwright.list_files("gs://bucket/in")


def test_hadoops_folder_markers_are_not_inputs(tmp_path):
    samples.write_files(tmp_path, {"train_$folder$": b"", "train/a.txt": b"a"})
    assert [file.name for file in shardwright.list_files(tmp_path).files] == ["train/a.txt"]


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
def test_plain_headers_are_read_as_tarfile_reads_them(tar_format, monkeypatch):
    def entries(data):
        stream, found = io.BytesIO(data), []
        try:
            for name, info in archives.read_tar(stream):
                found.append((name, info.type, info.size, info.offset_data))
        except (tarfile.TarError, ValueError, shardwright.BadInputError) as error:
            return found, str(error)
        return found, stream.tell()

    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tar_format) as made:
        for number, name in enumerate(
            ["a", "b/", "./b/c", "x" * 100, "d", "long/" * 30 + "é", "e"]
        ):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = 256 * number, 1.5
            if name.endswith("/"):
                member.type, member.size = tarfile.DIRTYPE, 0
            made.addfile(member, io.BytesIO(b"\xff" * member.size))
    whole, rng = out.getvalue(), random.Random(0)
    variants = [whole, *(whole[:size] for size in range(0, 9000, 200))]
    for at in (rng.randrange(9000) for _ in range(400)):
        variants.append(whole[:at] + bytes([rng.choice(b"\x000159x ")]) + whole[at + 1 :])
    plain = mock.Mock(wraps=archives._plain_header)
    monkeypatch.setattr(archives, "_plain_header", plain)
    assert len(entries(whole)[0]) == 7
    assert plain.call_count >= 5
    found = list(map(entries, variants))
    monkeypatch.setattr(archives, "_plain_header", lambda stream, offset: None)
    assert found == list(map(entries, variants))
