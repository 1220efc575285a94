"""Builds a table of 1,000,000 rows and 2 GB of FLAC beside stock TFDS on Beam, in turns, as whole
processes; and measures the memory of a build of 150 MB videos."""

import argparse
import csv
import pathlib
import shutil
import statistics
import sys
from collections.abc import Callable

import numpy as np

from benchmarks import measure, workloads
from shardwright.formats.tfrecord import framing
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field, list_of

STOCK = pathlib.Path(__file__).parent / "peers/stock_tfds.py"
ROWS, FLAC_BYTES, VIDEO_BYTES, VIDEOS = 1_000_000, 2 * 10**9, 150 * 10**6, 8
PEER = "stock TFDS on Beam"


def write_table(path: pathlib.Path, _: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    cities = np.array(["Paris", "São Paulo", "Lagos", "Osaka", "Washington, D.C."])
    counts = random.integers(0, 100, ROWS)
    columns = {
        "id": np.arange(ROWS),
        "user": random.integers(0, 2**40, ROWS),
        "price": random.random(ROWS) * 1000,
        "weight": random.normal(70, 10, ROWS).round(2),
        "count": np.where(counts < 5, "", counts.astype(str)),
        "city": cities[random.integers(0, len(cities), ROWS)],
        "paid": np.where(random.random(ROWS) < 0.5, "true", "false"),
        "note": np.char.add("order ", random.integers(0, 10**9, ROWS).astype(str)),
    }
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        csv.writer(file, lineterminator="\n").writerows([list(columns), *rows])


def write_speech(folder: pathlib.Path, options: argparse.Namespace) -> None:
    originals = sorted(options.speech.rglob("*.flac"))
    count = round(FLAC_BYTES / statistics.mean(path.stat().st_size for path in originals))
    for number in range(count):
        speaker, name = number // 50, f"{number // 50}-1-{number % 50:04}"
        chapter = folder / f"train-clean/{speaker}/1"
        chapter.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(originals[number % len(originals)], chapter / f"{name}.flac")
        with (chapter / f"{speaker}-1.trans.txt").open("a") as transcript:
            print(name, "SOME WORDS THAT WERE READ ALOUD " * 5, file=transcript)


def write_videos(path: pathlib.Path, options: argparse.Namespace) -> None:
    photos = [each.read_bytes() for each in workloads.photos(options.photos)[:1]]
    frames = photos * round(VIDEO_BYTES / sum(map(len, photos)))
    codec = ExampleCodec(
        [Field("count", "int"), list_of("image/encoded", "image", packing="steps")]
    )
    with path.open("wb") as file:
        record = codec.encode({"count": len(frames), "image/encoded": frames})
        file.writelines([*framing.frame(record)] * VIDEOS)


def cached_input(
    name: str, write: Callable[..., None], options: argparse.Namespace
) -> pathlib.Path:
    path = options.work.resolve() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path.with_name("unfinished"), options)
        path.with_name("unfinished").rename(path)
    return path


def compare(
    variants: dict[str, list[object]], source: pathlib.Path, out: pathlib.Path, rounds: int
) -> dict[str, tuple[float, float]]:
    """Prints a table, and returns each variant's median seconds and peak MB."""
    runs: dict[str, list[measure.Run]] = {name: [] for name in variants}
    for _ in range(rounds):
        workloads.warm(source)
        for name, command in variants.items():
            measure.wait_until_idle()
            runs[name].append(measure.run(command))
            shutil.rmtree(out)
    print(f"\n| {source.name} | Seconds | Peak MB |\n|---|---|---|")
    found = {}
    for name, results in runs.items():
        seconds, _, memory = zip(*results, strict=True)
        print(f"| {name} | {measure.median_and_range(seconds)} | {max(memory):,.0f} |", flush=True)
        found[name] = statistics.median(seconds), max(memory)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=3)
    parser.add_argument("--speech", type=pathlib.Path, required=True, help="a folder of FLAC files")
    parser.add_argument("--only", nargs="*", default=["table", "speech", "video"])
    options = parser.parse_args()
    out = options.work / "out"

    def ours(builder: str, source: pathlib.Path, *flags: str) -> list[object]:
        return [*measure.BUILD[:2], builder, source, "--data-dir", out, *measure.ONLY_WRITE, *flags]

    for workload, builder, name, write, other in [
        ("table", "table", "table.csv", write_table, "--format=avro"),
        ("speech", "librispeech_flac", "speech", write_speech, "--check=header"),
    ]:
        if workload in options.only:
            source = cached_input(name, write, options)
            variants = {
                "ours": ours(builder, source),
                f"ours, {other}": ours(builder, source, other),
                PEER: [sys.executable, STOCK, workload, source, out],
            }
            found = compare(variants, source, out, options.rounds)
            ratio, peak = found.pop(PEER)[0] / found["ours"][0], max(m for _, m in found.values())
            measure.print_target(f"{workload}: at least 5x {PEER}", ratio, ratio >= 5)
            measure.print_target(f"{workload}: under 1,000 MB", peak, peak < 1000)
    if "video" in options.only:
        source = cached_input("videos.tfrecord", write_videos, options)
        flags = ["--format=tfrecord", "--format=avro", "--video-layout=sequence", "--clip-length=8"]
        variants = {flag: ours("video_sequences", source, "--workers=1", flag) for flag in flags}
        peak = max(memory for _, memory in compare(variants, source, out, 1).values())
        print(f"One worker, start-up included: {peak * 1e6 / VIDEO_BYTES:.1f} times a record")


if __name__ == "__main__":
    main()
