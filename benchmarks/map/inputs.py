"""Writes one input of the map. Usage: inputs.py KIND PATH COUNT [ORIGINALS]

It runs in a process of its own, since a child inherits its parent's peak of memory.
"""

import csv
import pathlib
import shutil
import statistics
import sys
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import av
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks import workloads

WIDTH = 768
ROWS_PER_SMALL_FILE = 100
VIDEO_FRAMES, VIDEO_SIZE, DISTINCT_VIDEOS = 300, (340, 256), 4


def columns(rows: int) -> pl.DataFrame:
    """Returns 8 columns: integers, floats, nulls, booleans, categories and short text."""
    random = np.random.default_rng(0)
    cities = pl.Series(["Paris", "São Paulo", "Lagos", "Osaka", "Washington, D.C."])
    counts = pl.Series(random.integers(0, 100, rows))
    return pl.DataFrame(
        {
            "id": np.arange(rows),
            "user": random.integers(0, 2**40, rows),
            "price": random.random(rows) * 1000,
            "weight": random.normal(70, 10, rows).round(2),
            "count": counts.set(counts < 5, None),
            "city": cities[random.integers(0, len(cities), rows)],
            "paid": random.random(rows) < 0.5,
            "note": "order " + pl.Series(random.integers(0, 10**9, rows)).cast(pl.String),
        }
    )


def columns_csv(path: pathlib.Path, rows: int) -> None:
    columns(rows).write_csv(path)


def columns_parquet(path: pathlib.Path, rows: int) -> None:
    table = columns(rows).to_arrow()
    plain = [f.with_type(pa.string()) if f.name in ("city", "note") else f for f in table.schema]
    pq.write_table(table.cast(pa.schema(plain)), path, row_group_size=100_000)


def small_csv_files(folder: pathlib.Path, files: int) -> None:
    folder.mkdir()
    for number, part in enumerate(
        columns(files * ROWS_PER_SMALL_FILE).iter_slices(ROWS_PER_SMALL_FILE)
    ):
        part.write_csv(folder / f"{number:05}.csv")


def events_jsonl(path: pathlib.Path, rows: int) -> None:
    """Each row has a time, a nested object and a list."""
    flat = columns(rows)
    flat.select(
        "id",
        time=pl.from_epoch(1_700_000_000 + pl.col("id") * 7).dt.to_string("%Y-%m-%dT%H:%M:%S"),
        place=pl.struct("city", "weight"),
        items=pl.int_ranges(pl.col("user") % 6),
        note="note",
    ).write_ndjson(path)


def embeddings_parquet(path: pathlib.Path, rows: int) -> None:
    random = np.random.default_rng(0)
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), WIDTH)})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, 20_000):
            ids = np.arange(start, min(rows, start + 20_000))
            values = random.standard_normal(WIDTH * len(ids), np.float32)
            vectors = pa.FixedSizeListArray.from_arrays(values, WIDTH)
            writer.write_table(pa.table([ids, vectors], schema=schema))


def _sentences(count: int) -> list[str]:
    """Each has about 90 characters, and about a third hold an accent."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyzé"))
    weights = np.append(np.full(26, 0.995 / 26), 0.005)
    words = ["".join(random.choice(letters, n, p=weights)) for n in random.integers(2, 10, 20_000)]
    return [" ".join(words[n] for n in row) for row in random.integers(0, 20_000, (count, 14))]


def documents_jsonl(path: pathlib.Path, rows: int) -> None:
    """Each document has about 1 kB."""
    sentences = _sentences(50_000)
    choices = np.random.default_rng(0).integers(0, len(sentences), (rows, 10))
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(choices.tolist()):
            text = "\\n".join(sentences[index] for index in row)
            url = f"https://example.com/{number}"
            file.write(f'{{"id": {number}, "url": "{url}", "text": "{text}"}}\n')


def lines_txt(path: pathlib.Path, lines: int) -> None:
    sentences = _sentences(50_000)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{sentences[n % len(sentences)]} {n}\n" for n in range(lines))


def _numbered(folder: pathlib.Path, count: int, suffix: str) -> Iterator[pathlib.Path]:
    for number in range(count):
        path = folder / f"train/c{number % workloads.CLASSES:02}/{number:07}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path


def photos(folder: pathlib.Path, count: int, originals: pathlib.Path) -> None:
    """The files are copies, since links would share cached pages."""
    found = workloads.photos(originals)
    for number, path in enumerate(_numbered(folder, count, ".JPEG")):
        shutil.copyfile(found[number % len(found)], path)


def _patches(
    folder: pathlib.Path, count: int, originals: pathlib.Path, suffix: str, side: int
) -> None:
    """Each image is another part of a photo."""
    random = np.random.default_rng(0)
    scenes = [
        Image.open(path).convert("RGB").resize((4 * side, 4 * side))
        for path in workloads.photos(originals)[:count]
    ]
    for number, path in enumerate(_numbered(folder, count, suffix)):
        left, top = random.integers(0, 3 * side, 2).tolist()
        scenes[number % len(scenes)].crop((left, top, left + side, top + side)).save(path)


def small_pngs(folder: pathlib.Path, count: int, originals: pathlib.Path) -> None:
    _patches(folder, count, originals, ".png", 32)


def labelled_jpegs(folder: pathlib.Path, count: int, originals: pathlib.Path) -> None:
    """They are 64 pixels square, and a `metadata.csv` gives each a caption."""
    _patches(folder, count, originals, ".jpg", 64)
    names = sorted(str(path.relative_to(folder / "train")) for path in folder.rglob("*.jpg"))
    with (folder / "train/metadata.csv").open("w", newline="", encoding="utf-8") as file:
        rows = zip(names, _sentences(count), strict=True)
        csv.writer(file).writerows([("file_name", "caption"), *rows])


def tar_of_small_pngs(path: pathlib.Path, count: int, originals: pathlib.Path) -> None:
    folder = path.with_name("members")
    small_pngs(folder, count, originals)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder / "train", "train")
    shutil.rmtree(folder)


def speech(folder: pathlib.Path, megabytes: int, originals: pathlib.Path) -> None:
    """The files are laid out as LibriSpeech."""
    found = sorted(originals.rglob("*.flac"))
    count = round(megabytes * 1e6 / statistics.mean(path.stat().st_size for path in found))
    for number in range(count):
        speaker = number // 50
        name = f"{speaker}-1-{number % 50:04}"
        chapter = folder / f"train-clean/{speaker}/1"
        chapter.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(found[number % len(found)], chapter / f"{name}.flac")
        with (chapter / f"{speaker}-1.trans.txt").open("a") as transcript:
            print(name, "SOME WORDS THAT WERE READ ALOUD " * 5, file=transcript)


def videos(folder: pathlib.Path, count: int, originals: pathlib.Path) -> None:
    folder.mkdir()
    found = workloads.photos(originals)
    for number in range(count):
        path = folder / f"{number:05}.mp4"
        if number < DISTINCT_VIDEOS:
            _write_pan(found[number], path)
        else:
            shutil.copyfile(folder / f"{number % DISTINCT_VIDEOS:05}.mp4", path)


def _write_pan(photo: pathlib.Path, path: pathlib.Path) -> None:
    """Writes ten seconds in which the view wanders over a photo and zooms, with a little grain."""
    image, random = Image.open(photo).convert("RGB").resize((680, 512)), np.random.default_rng(0)
    with av.open(str(path), "w") as file:
        stream: Any = file.add_stream("libx264", 30)
        stream.width, stream.height = VIDEO_SIZE
        for number in range(VIDEO_FRAMES):
            x, y, zoom = (1 + np.sin(number / np.array([23, 31, 47]))) / 2
            width, height = 340 * (1 + zoom / 2), 256 * (1 + zoom / 2)
            left, top = x * (680 - width), y * (512 - height)
            box = left, top, left + width, top + height
            pixels = np.asarray(image.resize(VIDEO_SIZE, Image.Resampling.BILINEAR, box))
            grain = random.integers(0, 4, (*pixels.shape[:2], 1), np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.clip(0, 252) + grain)))
        file.mux(stream.encode())


if __name__ == "__main__":
    kind, where, how_many, *folders = sys.argv[1:]
    write: Callable[..., None] = globals()[kind]
    write(pathlib.Path(where), int(how_many), *map(pathlib.Path, folders))
