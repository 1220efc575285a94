"""The commands whose results are pinned, and how to describe the public interface."""

import contextlib
import importlib
import inspect
import io
import pathlib

import shardwright
from shardwright.pipelines import cli
from tests.support.commands import run  # noqa: F401

COMMIT = "c384840"
ARCHIVE = pathlib.Path(__file__).with_name(f"{COMMIT}.zip")
INTERFACE = pathlib.Path(__file__).with_name(f"{COMMIT}.json")

BUILDERS = {
    "image_folder": "ImageFolder",
    "audio_folder": "AudioFolder",
    "librispeech_flac": "LibrispeechFlac",
    "librilight": "Librilight",
    "video_sequences": "VideoSequences",
    "table": "Table",
}
COMMANDS = [
    "demo",
    "build",
    "preflight",
    "schema",
    "new",
    "throughput",
    "convert",
    "index",
    "inspect",
    "verify",
]
FRACTIONS = "--split-fractions train=0.6,test=0.2,validation=0.2"

# Each command runs in the folder of the inputs, and gets a --data-dir of its own.
CASES = {
    **{
        f"{name}-{form}": f"build {name} {name} --format {form} --num-shards 2"
        for name in BUILDERS
        for form in ("tfrecord", "avro")
    },
    "gzip": "build table table --compression gzip",
    **{
        codec: f"build table table --format avro --compression {codec}"
        for codec in ("deflate", "snappy", "zstandard")
    },
    "imagenet-keys": "build image_folder image_folder --keys imagenet --short-side 8",
    "converted-images": "build image_folder awkward_images",
    "skipped-images": "build image_folder bad_images --on-error skip",
    "webdataset": "build image_folder shards",
    "zip": "build image_folder photos.zip",
    "speakers": "build librispeech_flac speech.tar.gz",
    "skipped-speech": "build librispeech_flac bad_speech --on-error skip",
    "clips-of-speech": "build librilight librilight --clip-seconds 0.04",
    "video-as-sequence": "build video_sequences video_sequences --video-layout sequence",
    "video-as-frames": "build video_sequences video_sequences --video-layout frame",
    "video-as-clips": "build video_sequences sequences.tfrecord --clip-length 2",
    "json-lines": "build table rows.jsonl --shard-size 4KB",
    "parquet": "build table rows.parquet --label-column kind --format avro",
    "avro-table": "build table rows.avro",
    "media-table": "build table captioned --image-column path --label-column kind",
    "skipped-rows": "build table bad_rows.csv --on-error skip",
    "hashed-files": f"build image_folder many_images {FRACTIONS}",
    "hashed-csv": f"build table rows.csv {FRACTIONS} --num-shards 2",
    "hashed-json-lines": f"build table rows.jsonl {FRACTIONS}",
    "hashed-parquet": f"build table rows.parquet {FRACTIONS}",
    "hashed-avro": f"build table rows.avro {FRACTIONS}",
    "hashed-key": f"build table rows.csv {FRACTIONS} --split-key group",
    "own-builder": "build release_lines.py texts --num-shards 2",
    "convert-ours": "convert stored/image_folder/tfrecord/1.0.0 --format avro",
    "convert-tfrecord": "convert plain.tfrecord --format avro --num-shards 2",
    "convert-avro": "convert rows.avro --format tfrecord --num-shards 2",
    "export-parquet": "convert stored/image_folder/tfrecord/1.0.0 --format parquet",
    "export-mds": "convert stored/image_folder/tfrecord/1.0.0 --format mds --shard-size 2KB",
    "export-external": "convert rows.avro --format parquet",
}


def public_objects():
    """Each public function, class and class member, by its dotted name."""
    found = {name: getattr(shardwright, name) for name in shardwright.__all__}
    for name in ("dali", "testing"):
        module = importlib.import_module(f"shardwright.{name}")
        found |= {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    for name, class_name in BUILDERS.items():
        module = importlib.import_module(f"shardwright.builders.{name}")
        found[f"builders.{name}.{class_name}"] = getattr(module, class_name)
    for name, owner in list(found.items()):
        ours = [each for each in getattr(owner, "__mro__", ()) if "shardwright" in each.__module__]
        members = {member for each in ours for member in vars(each) if member[0] != "_"}
        found |= {f"{name}.{member}": getattr(owner, member) for member in sorted(members)}
    return found


def parameters(value):
    """The name, kind and default of each parameter; None for what cannot be called."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    if inspect.isclass(value) and issubclass(value, Exception):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def help_text(command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return out.getvalue()
