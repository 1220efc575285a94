"""The requests and the bytes that reading a source takes."""

import random

import pytest

import shardwright
from shardwright import BuildError
from shardwright.sources.folder import IMAGES, FolderOptions, list_folder
from shardwright.storage import buffers, inflate, listing, local, spool
from shardwright.storage.input_file import InputFile
from shardwright.util import concurrency
from tests.support import samples

MEMBERS = {f"a/{n}.bin": random.Random(n).randbytes(2000) for n in range(1000)}


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(buffers, "_BLOCK_SIZE", 128 << 10)
    monkeypatch.setattr(buffers, "_MAX_BLOCKS", 8)
    monkeypatch.setattr(inflate, "_LONG_SEEK", 256 << 10)


def as_a_new_process(monkeypatch):
    monkeypatch.setattr(inflate, "_CHECKPOINTS", inflate._Checkpoints())
    buffers._RECENT.clear()
    spool.release()


def read_all(tree, files, threads):
    def read(file):
        assert InputFile(tree.root, file).read() == MEMBERS[file.name]

    list(concurrency.ordered_map(read, files, threads))


def requests(gcs):
    """Leaves out the look at the bucket, which Google's client takes in the background."""
    return [line for line in gcs.log if "/b/bucket?" not in line]


def upload(gcs, path, files):
    gcs.put(path.name, data := samples.archive(path, files).read_bytes())
    return f"gs://bucket/{path.name}", len(data)


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_each_process_downloads_a_tar_gz_about_once(is_shuffled, gcs, tmp_path, monkeypatch):
    if not is_shuffled:
        monkeypatch.setattr(listing, "MAX_GZIPPED_TO_SHUFFLE", 0)
    source, size = upload(gcs, tmp_path / "a.tar.gz", MEMBERS)
    tree = shardwright.list_files(source)
    assert gcs.downloaded < 1.2 * size
    as_a_new_process(monkeypatch)
    gcs.downloaded, steps = 0, concurrency.SHARED_STEPS.count
    files = random.Random(0).sample(tree.files, 500) if is_shuffled else tree.files[500:]
    read_all(tree, files, 8)
    assert gcs.downloaded < 1.2 * size
    assert len(requests(gcs)) < 100
    assert concurrency.SHARED_STEPS.count > steps


@pytest.mark.parametrize("has_room", [True, False])
def test_a_local_tar_gz_is_read_once_if_it_can_be_spooled(has_room, tmp_path, monkeypatch):
    path, read, sizes = samples.archive(tmp_path / "a.tgz", MEMBERS), local.LocalFile.read, []
    tree = shardwright.list_files(path)
    as_a_new_process(monkeypatch)
    monkeypatch.setattr(spool, "has_room", lambda size: has_room)
    monkeypatch.setattr(
        local.LocalFile, "read", lambda *given: sizes.append(len(data := read(*given))) or data
    )
    read_all(tree, random.Random(0).sample(tree.files, 200), 2)
    assert (sum(sizes) < 2 * path.stat().st_size) == has_room


@pytest.mark.parametrize("ending", ["tar", "zip"])
def test_neighbours_in_an_archive_share_a_request(ending, gcs, tmp_path):
    source, _ = upload(gcs, tmp_path / f"a.{ending}", dict(list(MEMBERS.items())[:30]))
    tree = shardwright.list_files(source)
    InputFile(tree.root, tree.files[0]).read()
    gcs.log.clear()
    files = [InputFile(tree.root, tree.files[n]) for n in (3, 1, 2, 20)]
    InputFile.prefetch_together(files)
    assert [file.read() for file in files] == [MEMBERS[file.name] for file in files]
    assert len(requests(gcs)) == 2
    gcs.put(f"a.{ending}", b"another")
    with pytest.raises(BuildError, match="changed during the build"):
        InputFile.prefetch_together([InputFile(tree.root, tree.files[5])])


@pytest.mark.parametrize("folder", ["train/cat", "train"])
def test_planning_images_with_sidecars_takes_the_listing_alone(folder, gcs):
    for number in range(10):
        gcs.put(f"in/{folder}/{number}.jpg", samples.jpeg())
        gcs.put(f"in/{folder}/{number}.json", b"{}")
    assert len(list_folder("gs://bucket/in", IMAGES, FolderOptions()).items) == 10
    assert len(requests(gcs)) == 1


@pytest.mark.parametrize("has_checksums", [True, False])
def test_the_threads_of_a_process_open_each_shard_once(has_checksums, gcs, pets, tmp_path):
    path = gcs.put_folder(samples.build(pets, tmp_path, num_shards=3).path, "out")
    for name, described in gcs.objects.items():
        if name.startswith("out/image_folder-") and not has_checksums:
            described["crc32c"] = ""
    dataset, gcs.latency = shardwright.open(path), 0.005
    gcs.log.clear()
    list(concurrency.ordered_map(dataset.__getitem__, range(60), 30))
    # A shard takes its metadata and its index, or else also its tail and a look at the manifest.
    assert len(requests(gcs)) == 60 + (3 * 2 if has_checksums else 3 * 4 + 1)


@pytest.mark.parametrize("bucket", ["gcs", "s3"], indirect=True)  # SeaweedFS drops one slash.
def test_an_object_with_a_doubled_slash_is_read_from_the_bucket(bucket):
    bucket.put("dir//c1/3.jpg", b"three")
    tree = shardwright.list_files(f"{bucket.root}/dir")
    found = {file.name: InputFile(tree.root, file).read() for file in tree.files}
    assert found == {"c1/3.jpg": b"three"}
