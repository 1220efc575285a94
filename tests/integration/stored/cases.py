"""The builds whose results are recorded for each release.

They read the synthetic files in inputs.tar.xz. A recording depends on those files and on these
commands, so add to both, and change neither. Releases run this module too, so it uses only the
public interface.
"""

import dataclasses
import hashlib
import json
import pathlib
import tarfile

import apache_beam as beam
import numpy as np
import tensorflow_datasets as tfds

import shardwright
from tests.support import commands

HERE = pathlib.Path(__file__).parent
FORMATS = ("tfrecord", "avro", "array_record")
HASHED = "--split-fractions train=0.6,test=0.2,validation=0.2"


@dataclasses.dataclass(frozen=True)
class Command:
    """A command line, in which `{code}` stands for the folder that holds the builders' files."""

    line: str
    # The features that tell one example from another.
    key: tuple[str, ...]
    # A command that runs first when the case is recorded.
    before: str | None = None

    def run(self, inputs, data_dir, flags="", code=None):
        """Returns the JSON report. A process can import a builder from only one `code` folder."""
        return commands.run(f"{self.line.format(code=code or inputs)} {flags}", inputs, data_dir)


def _built_in():
    builders = {
        "image_folder": ("image_folder", ("filename",)),
        "audio_folder": ("audio_folder", ("filename",)),
        "librispeech_flac": ("librispeech_flac", ("id",)),
        "librilight": ("librilight", ("id",)),
        "video_sequences": ("video_sequences", ("sequence_id",)),
        "table": ("table", ("n",)),
        "text": ("stories", ("filename", "text")),
    }
    return {
        f"{name}-{form}": Command(f"build {name} {source} --format {form} --num-shards 2", key)
        for name, (source, key) in builders.items()
        for form in FORMATS
    }


def _images(arguments, key="filename", before=None):
    return Command(f"build image_folder {arguments}", (key,), before)


def _table(arguments, key="id"):
    return Command(f"build table {arguments}", (key,))


def _text(flags):
    return Command(f"build text stories --num-shards 2 {flags}", ("text",))


def _video(arguments, *key):
    return Command(f"build video_sequences {arguments}", ("sequence_id", *key))


_HASHED_IMAGES = f"many_images {HASHED} --num-shards 2"
_GROWN_IMAGES = f"grown_images {HASHED} --num-shards 2"
_ORDERS = "orders --label-column kind --num-shards 3"

COMMANDS = {
    **_built_in(),
    "gzip": _table("table --compression gzip", "n"),
    **{
        codec: _table(f"table --format avro --compression {codec}", "n")
        for codec in ("deflate", "snappy", "zstandard")
    },
    "imagenet-keys": _images("image_folder --keys imagenet --short-side 8", "image/filename"),
    "converted-images": _images("awkward_images"),
    "skipped-images": _images("bad_images --on-error skip"),
    "webdataset": _images("shards"),
    "zip": _images("photos.zip"),
    "speakers": Command("build librispeech_flac speech.tar.gz", ("id",)),
    "skipped-speech": Command("build librispeech_flac bad_speech --on-error skip", ("id",)),
    "clips-of-speech": Command("build librilight librilight --clip-seconds 0.04", ("id",)),
    "video-as-sequence": _video("video_sequences --video-layout sequence"),
    "video-as-frames": _video("video_sequences --video-layout frame", "frame_index"),
    "video-as-clips": _video("sequences.tfrecord --clip-length 2", "clip_start"),
    "json-lines": _table("rows.jsonl --shard-size 4KB"),
    "parquet": _table("rows.parquet --label-column kind --format avro"),
    "avro-table": _table("rows.avro"),
    "media-table": _table("captioned --image-column path --label-column kind", "caption"),
    "skipped-rows": _table("bad_rows.csv --on-error skip", "a"),
    "orders": _table(_ORDERS),
    "shuffled-orders": _table(f"{_ORDERS} --shuffle"),
    "shuffled-text": _text("--unit paragraph --shuffle --seed 3"),
    "hashed-images": _images(_HASHED_IMAGES),
    "hashed-webdataset": _images("shards --split-fractions train=0.5,test=0.5"),
    "hashed-orders": _table(f"{_ORDERS} {HASHED}"),
    "hashed-csv": _table(f"rows.csv {HASHED} --num-shards 2"),
    "hashed-json-lines": _table(f"rows.jsonl {HASHED}"),
    "hashed-parquet": _table(f"rows.parquet {HASHED}"),
    "hashed-avro": _table(f"rows.avro {HASHED}"),
    "hashed-key": _table(f"rows.csv {HASHED} --split-key group"),
    "hashed-text": _text(f"--unit paragraph {HASHED}"),
    "own-builder": Command("build {code}/release_lines.py texts --num-shards 2", ("text", "line")),
    "token-builder": Command("build {code}/token_lines.py poems --num-shards 2", ("text",)),
    **{
        f"stock-{form}": Command(
            f"build {{code}}/stock_poems.py poems --format {form} --num-shards 2", ("text",)
        )
        for form in FORMATS
    },
    "convert-ours": Command(
        "convert stored/image_folder/tfrecord/1.0.0 --format avro", ("filename",)
    ),
    "convert-tfrecord": Command("convert plain.tfrecord --format avro --num-shards 2", ("n",)),
    "convert-avro": Command("convert rows.avro --format tfrecord --num-shards 2", ("id",)),
    # In these, the source has lost a file and gained a class that sorts before the others.
    "updated": _images(_GROWN_IMAGES, before=_images(_HASHED_IMAGES).line),
    "updated-version": _images(
        f"{_GROWN_IMAGES} --version 1.1.0", before=_images(_HASHED_IMAGES).line
    ),
}

# The case of `WriteDataset`, and the examples that are recorded for it.
SINK, SINK_NUMBERS = "write-dataset", range(20)


def sink_example(number):
    return {"id": number, "text": f"Review {number}", "parity": number % 2}


def write_dataset(data_dir, numbers, **options):
    """Runs `WriteDataset` on the examples with these numbers, and returns the dataset's path."""
    parity = tfds.features.ClassLabel(names=["even", "odd"])
    features = {"id": np.int64, "text": tfds.features.Text(), "parity": parity}
    with beam.Pipeline("FnApiRunner") as pipeline:
        keyed = pipeline | beam.Create([(f"key{n}", sink_example(n)) for n in numbers])
        keyed | shardwright.WriteDataset(data_dir, "reviews", features, num_shards=2, **options)
    return f"{data_dir}/reviews/tfrecord/1.0.0"


def unpack(name, folder):
    """Unpacks the inputs, or a release's recording, and returns the folder."""
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def recorded_values(release):
    """Returns what `read` gave in that release for each case, with the dataset's `path`."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        return json.load(archive.extractfile("values.json"))


def read(path):
    """Returns a dataset's class names and each split's examples, as JSON can hold them."""
    splits = {}
    for name in json.loads(pathlib.Path(path, "manifest.json").read_text())["splits"]:
        with shardwright.open(path, name) as dataset:
            splits[name] = [_plain(example) for example in dataset]
            classes = dataset.class_names
    return {"classes": classes, "splits": splits}


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return f"sha256:{hashlib.sha256(value).hexdigest()[:16]}"
    if value is None or isinstance(value, str | int | float):
        return value
    return repr(value)
