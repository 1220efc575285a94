"""Makes inputs, and builds them."""

import io
import pathlib
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import soundfile
from PIL import Image

import shardwright
from shardwright import formats
from shardwright.builders.image_folder import ImageFolder
from shardwright.engine.options import BuildOptions

CLASSES = ["bird", "cat", "dog"]
LAYOUTS = [(name, codec) for name in formats.NAMES for codec in formats.codecs(name)]
BIN = pathlib.Path(sys.executable).parent


def picture(seed=0, size=(96, 64), noise=6):
    """Smooth colour with a little grain, different for each seed."""
    random = np.random.default_rng(seed)
    corners = Image.fromarray(random.integers(0, 250 - noise, (3, 4, 3), dtype=np.uint8))
    smooth = np.asarray(corners.resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, noise + 1, smooth.shape, dtype=np.uint8))


def encoded(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def jpeg(seed=0, size=(96, 64), **options):
    return encoded(picture(seed, size), **{"quality": 90, **options})


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def distance(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


def write_files(root, files):
    """`files` maps paths to bytes, or lists paths that each get a JPEG."""
    if not isinstance(files, dict):
        files = {name: jpeg(seed) for seed, name in enumerate(files)}
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def image_folder(root, **per_class):
    names = [
        f"{split}/{name}/{number}.jpg"
        for split, count in per_class.items()
        for name in CLASSES
        for number in range(count)
    ]
    return write_files(root, {n: jpeg(i, (80 + i % 40, 64 + i % 23)) for i, n in enumerate(names)})


def build(source, data_dir, builder=ImageFolder, **options):
    how = {name: options.pop(name) for name in BuildOptions.names() & options.keys()}
    return builder(data_dir=data_dir, **options).build(source, progress=False, **how)


def examples(result, split=None, **options):
    with shardwright.open(result.path, split, **options) as dataset:
        return list(dataset)


def through_tfds(result, split="train"):
    """The examples as stock TFDS reads them, in their stored order."""
    import tensorflow_datasets as tfds

    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    dataset = tfds.builder_from_directory(result.path).as_dataset(split, read_config=in_order)
    return list(map(as_python, dataset))


def as_python(value):
    if isinstance(value, dict):
        return {name: as_python(each) for name, each in value.items()}
    if hasattr(value, "element_spec"):  # It is a nested dataset.
        return list(map(as_python, value))
    return value.to_list() if hasattr(value, "to_list") else plain(value.numpy())


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def archive(path, files):
    """A zip or tar file, compressed or not, by the ending of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as made:
            for number, (name, data) in enumerate(files.items()):
                made.writestr(
                    name, data, zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED
                )
        return path
    with tarfile.open(path, f"w:{path.suffix[1:].replace('tgz', 'gz')}") as made:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            made.addfile(member, io.BytesIO(data))
    return path


def sound(seed=0, seconds=0.5, rate=16000, channels=1, kind="FLAC", **options):
    """A tone with a little noise, different for each seed."""
    times = np.arange(int(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(seed).normal(0, 0.02, (len(times), channels))
    out = io.BytesIO()
    wave = 0.4 * np.sin(times * (1500 + 90 * seed)) + noise
    soundfile.write(out, wave, rate, format=kind, **options)
    return out.getvalue()


def contents(folder):
    folder = pathlib.Path(folder)
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def shard_paths(dataset, split="train"):
    return sorted(pathlib.Path(dataset).glob(f"*-{split}.*-of-*"))


def run(program, *arguments, status=0, **options):
    """Runs a program of this environment, or one given by its path."""
    command = [str(BIN / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **{"timeout": 300, **options})
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done
