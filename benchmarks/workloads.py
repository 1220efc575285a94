"""Makes the benchmarks' input folders from copies of a few hundred real photos."""

import argparse
import pathlib
import shutil

CLASSES = 50


def add_arguments(parser: argparse.ArgumentParser, rounds: int) -> None:
    parser.add_argument("--photos", type=pathlib.Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--work", type=pathlib.Path, default=pathlib.Path("benchmarks/work"))
    parser.add_argument("--rounds", type=int, default=rounds)


def photos(folder: pathlib.Path) -> list[pathlib.Path]:
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise SystemExit(f"{folder} holds no JPEGs")
    return found


def image_folder(photo_folder: pathlib.Path, work: pathlib.Path, count: int) -> pathlib.Path:
    """Writes `<class>/<number>.jpg`. The files are copies, since links would share cached pages."""
    folder = work.resolve() / f"images-{count}"
    if folder.exists():
        return folder
    originals = photos(photo_folder)
    unfinished = folder.with_suffix(".unfinished")
    for number in range(count):
        copy = unfinished / f"class{number * CLASSES // count:02}" / f"{number:07}.jpg"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(originals[number % len(originals)], copy)
    return unfinished.rename(folder)


def warm(folder: pathlib.Path) -> None:
    """Brings the files into the page cache, from which an earlier run may have evicted them."""
    for path in (folder, *folder.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:  # Small reads keep down the peak that children inherit.
                while file.read(1 << 20):
                    pass
