"""Updates 20 GB of photos with 1% more, three fewer and two changed, beside a full build.

It then makes the same change to a few photos on an emulated GCS, and counts what is downloaded.
"""

import argparse
import os
import pathlib
import re
import shutil
import statistics
import urllib.parse

from benchmarks import measure, scale, workloads
from shardwright import storage
from tests.support.cloud.fixtures import in_background
from tests.support.cloud.gcs import Gcs

REMOVED, CHANGED = 3, 2
PHOTOS_ON_GCS = 200


def change(source: pathlib.Path, photos: list[pathlib.Path], count: int) -> None:
    """The new files are copies, since a new link would change the time stamp of the old ones."""
    present = sorted(source.rglob("*.jpg"))
    chosen = present[:: count // (REMOVED + CHANGED)][: REMOVED + CHANGED]
    for path in chosen[REMOVED:]:
        path.write_bytes(path.read_bytes() + b"\0")
    for path in chosen[:REMOVED]:
        path.unlink()
    for number in range(count // 100):
        folder = present[number * 100].parent
        shutil.copyfile(photos[number % len(photos)], folder / f"new{number}.jpg")


def make_source(folder: pathlib.Path, photos: list[pathlib.Path], count: int) -> pathlib.Path:
    """The files that will change have no other link, whose time stamp would change with them."""
    source = scale.linked(folder, photos, count)
    for path in sorted(source.rglob("*.jpg"))[:: count // (REMOVED + CHANGED)]:
        data = path.read_bytes()
        path.unlink()
        path.write_bytes(data)
    return source


def sizes_by_inode(folder: pathlib.Path) -> dict[int, int]:
    statuses = (path.stat() for path in folder.rglob("*") if path.is_file())
    return {status.st_ino: status.st_size for status in statuses}


def unchanged_downloads(work: pathlib.Path, photos: list[pathlib.Path]) -> int:
    """Returns how many unchanged inputs an update downloads from GCS, with no cache to help it."""
    source = make_source(work / "in", photos, PHOTOS_ON_GCS)
    command = [*measure.BUILD, "gs://bucket/in", "--data-dir=gs://bucket/out", *measure.ONLY_WRITE]
    with in_background(Gcs()) as gcs:
        gcs.block_on_close = False
        os.environ.update(STORAGE_EMULATOR_HOST=gcs.url, NO_GCE_CHECK="true")
        gcs.put_folder(source, "in")
        measure.run([*command, "--shard-size=2MB"])
        before = gcs.contents("in")
        change(source, photos, PHOTOS_ON_GCS)
        storage.get_filesystem("gs://bucket").remove_tree("gs://bucket/in")
        gcs.put_folder(source, "in")
        os.environ["XDG_CACHE_HOME"] += "-other"
        gcs.log.clear()
        measure.run([*command, "--shard-size=2MB", "--update", "--version=1.1.0"])
        downloads = (urllib.parse.unquote(line) for line in gcs.log if "alt=media" in line)
        read = set(re.findall(r"/in/(\S+\.jpg)", " ".join(downloads)))
        new = {name for name, data in gcs.contents("in").items() if before.get(name) != data}
    if not new or not read >= new:
        raise SystemExit(f"The log of the emulator lacks the downloads of {new - read}")
    return len(read - new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=1)
    parser.add_argument("--runs", type=int, dest="rounds", default=1, help="the same as --rounds")
    parser.add_argument("--gigabytes", type=float, default=20)
    options = parser.parse_args()
    work, photos = options.work / "update", workloads.photos(options.photos)
    count = round(options.gigabytes * 1e9 / statistics.mean(p.stat().st_size for p in photos))
    os.environ["XDG_CACHE_HOME"] = str(work.resolve() / "cache")
    times, shares = [], []
    print("| Photos | Build, s | Update, s | Build, MB | Update, MB |\n|---|---|---|---|---|")
    for _ in range(options.rounds):
        shutil.rmtree(work, ignore_errors=True)
        source, out = make_source(work / "in", photos, count), work / "out"
        command = [*measure.BUILD, source, "--data-dir", out, *measure.ONLY_WRITE]
        measure.wait_until_idle()
        full, before = measure.run(command), sizes_by_inode(out)
        change(source, photos, count)
        measure.wait_until_idle()
        update = measure.run([*command, "--update", "--version", "1.1.0"])
        total = sum(before.values())
        written = sum(size for inode, size in sizes_by_inode(out).items() if inode not in before)
        times.append(update.seconds / full.seconds)
        shares.append(100 * written / total)
        print(
            f"| {count:,} | {full.seconds:.1f} | {update.seconds:.1f} | {total / 1e6:,.0f} | "
            f"{written / 1e6:,.0f} |",
            flush=True,
        )
    shutil.rmtree(work)
    needless = unchanged_downloads(work, photos)
    shutil.rmtree(work)
    time, share = statistics.median(times), statistics.median(shares)
    measure.print_target("an update writes at most 5% of the bytes", share, share <= 5)
    measure.print_target("and takes at most a third of the time", time, time <= 1 / 3)
    measure.print_target("on GCS it downloads no unchanged input", needless, not needless)


if __name__ == "__main__":
    main()
