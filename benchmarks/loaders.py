"""Times the image, audio and video loaders beside their fastest peers, in turns on the same cores.

It uses the harness of `shardwright throughput --loaders`, which checks every epoch's output.
"""

import argparse
import dataclasses
import importlib
import os
import pathlib
import shutil
import statistics
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from PIL import Image

from benchmarks import measure, workloads
from shardwright.util.concurrency import core_count

# These are imported by name, since only an installed Shardwright has these packages under its own.
benchmark, catalog, inputs, results = (
    importlib.import_module(f"shardwright.pipelines.loader_benchmark.{name}")
    for name in ("benchmark", "catalog", "inputs", "results")
)
ImageFolder = importlib.import_module("shardwright.builders.image_folder").ImageFolder
AudioFolder = importlib.import_module("shardwright.builders.audio_folder").AudioFolder
VideoSequences = importlib.import_module("shardwright.builders.video_sequences").VideoSequences

SCRIPT = pathlib.Path(__file__).resolve().parent / "peers/media_loaders.py"
IMAGE_PEERS = ("grain", "spdl", "litdata")
DISTINCT_VIDEOS, VIDEO_FRAMES, VIDEO_SIZE = 8, 300, (340, 256)


def contender(name: str, title: str, library: str = "shardwright") -> Any:
    return catalog.Loader(name, title, SCRIPT, library, "tfrecord")


def built(builder: Any, source: pathlib.Path, work: pathlib.Path, name: str, **options: Any) -> Any:
    made = builder(data_dir=work, name=name, num_shards=8, **options)
    return inputs.Inputs(made.build(source, overwrite=True, progress=False).path, None, work / "in")


def copies(originals: Sequence[pathlib.Path], folder: pathlib.Path, count: int) -> pathlib.Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number in range(count):
        original = originals[number % len(originals)]
        shutil.copyfile(original, folder / f"{number:06}{original.suffix}")
    return folder


def write_pan(photo: pathlib.Path, path: pathlib.Path, keyframes: int) -> pathlib.Path:
    """Writes ten seconds in which the view wanders over a photo and zooms, with a little grain."""
    image, random = Image.open(photo).convert("RGB").resize((680, 512)), np.random.default_rng(0)
    with av.open(str(path), "w") as file:
        stream: Any = file.add_stream("libx264", 30, {"g": str(keyframes)})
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
    return path


def compare(
    pairs: Sequence[tuple[Any, Any]],
    workload: str,
    batch_size: int,
    size: int,
    options: argparse.Namespace,
) -> dict[str, float]:
    """Prints a table of the (loader, inputs) pairs, and returns each one's median rate."""
    epochs = options.runs * options.epochs
    compared = [results.LoaderResult(*pair, workload, "warm", epochs) for pair in pairs]
    config = results.BenchmarkConfig(batch_size, size, core_count(), time_limit=300)
    benchmark.run(compared, config, options.work / "logs")
    if failed := [f"{each.loader.name}: {each.error}" for each in compared if each.error]:
        raise SystemExit("\n".join(failed))
    print("\n| Loader | Examples/s | CPU ms each | Output |\n|---|---|---|---|")
    for each in compared:
        cpu = statistics.median(epoch.cpu_seconds for epoch in each.epochs)
        print(
            f"| {each.loader.title} | {measure.median_and_range(each.rates, digits=0)} "
            f"| {1e3 * cpu / len(each.inputs.dataset):.2f} "
            f"| {each.output['dtype']} {each.output['shape']} |"
        )
    return {each.loader.name: statistics.median(each.rates) for each in compared}


def target(claim: str, ratio: float, goal: float) -> None:
    measure.print_target(f"{claim}, at least {goal}x", ratio, ratio >= goal)


def images(options: argparse.Namespace) -> None:
    source = workloads.image_folder(options.photos, options.work, round(2400 * options.scale))
    data = built(ImageFolder, source, options.work, "images")
    loaders = catalog.choose(",".join(["ours-tfrecord", *IMAGE_PEERS, "tf-tuned", "dali"]), "crop")
    loaders = [
        dataclasses.replace(each, python=options.peer_python) if each.name in IMAGE_PEERS else each
        for each in loaders
    ]
    loaders.insert(1, contender("ours-antialias", "Shardwright, TFRecord, antialias"))
    rates = compare([(each, data) for each in loaders], "crop", 32, 224, options)
    ours, smooth = rates.pop("ours-tfrecord"), rates.pop("ours-antialias")
    best = max(rates, key=rates.__getitem__)
    target("ImageLoader with antialias against without", smooth / ours, 0.8)
    target(f"ImageLoader against the fastest other loader, {best}", ours / rates[best], 2.3)


def audio(options: argparse.Namespace) -> None:
    originals = sorted(options.speech.rglob("*.flac"))
    source = copies(originals, options.work / "audio", round(1920 * options.scale))
    data = built(AudioFolder, source, options.work, "speech")
    loaders = [
        contender("ours-whole", "AudioLoader, whole recordings"),
        contender("soundfile", "soundfile on threads, whole recordings", "soundfile"),
        contender("ours-windows", "AudioLoader, one second"),
        contender("soundfile-windows", "soundfile on threads, seeking one second", "soundfile"),
    ]
    rates = compare([(each, data) for each in loaders], "audio", 32, 1, options)
    whole, windows = rates["ours-whole"], rates["ours-windows"]
    target("Padded batches against soundfile", whole / rates["soundfile"], 1.5)
    target("Windows against soundfile's whole recordings", windows / rates["soundfile"], 4)
    target("Windows against AudioLoader's whole recordings", windows / whole, 4)


def video(options: argparse.Namespace) -> None:
    count = round(96 * options.scale)
    photos = workloads.photos(options.photos)[: min(count, DISTINCT_VIDEOS)]
    originals = [
        write_pan(photo, options.work / f"pan{number}.mp4", options.keyframes)
        for number, photo in enumerate(photos)
    ]
    source = copies(originals, options.work / "video", count)
    frames = built(VideoSequences, source, options.work, "frames")
    files = built(VideoSequences, source, options.work, "files", video_layout="file")
    pairs = [
        (contender("ours-frames", "VideoLoader, stored frames"), frames),
        (contender("ours-files", "VideoLoader, stored files"), files),
        (contender("pyav", "PyAV on threads, seeking", "av"), files),
    ]
    rates = compare(pairs, "video", 8, 112, options)
    target("Clips from stored frames against PyAV", rates["ours-frames"] / rates["pyav"], 3)
    target("Clips from stored files against PyAV", rates["ours-files"] / rates["pyav"], 1)
    sizes = [each.get("tfrecord").stored_bytes for each in (frames, files)]
    print(f"The frames take {sizes[0] / sizes[1]:.1f} times the space of the files.")


def main() -> None:
    parts = {part.__name__: part for part in (images, audio, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=pathlib.Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--speech", type=pathlib.Path, required=True, help="a folder of FLAC files")
    parser.add_argument("--peer-python", required=True, help="it has Grain, SPDL and LitData")
    parser.add_argument("--work", type=pathlib.Path, default=pathlib.Path("benchmarks/work"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3, help="that are timed in each run")
    parser.add_argument("--scale", type=float, default=1, help="of the number of examples")
    parser.add_argument("--keyframes", type=int, default=250, help="the most frames between two")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    options.work = options.work.resolve() / "loaders"
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["SOURCES"] = str(options.work)
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
