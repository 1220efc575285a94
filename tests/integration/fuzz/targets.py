"""Each parser that we wrote, as a function of bytes, with valid inputs to start from.

A target may refuse its input with one of our errors. Any other exception is a defect.
"""

import contextlib
import functools
import gzip
import io
import json
import pathlib
import tempfile

import fastavro
import numpy as np

import shardwright
from shardwright import ShardwrightError, formats
from shardwright.builders.image_folder import ImageFolderSource
from shardwright.builders.librilight import LibriLightOptions, LibriLightSource
from shardwright.builders.librispeech_flac import LibrispeechFlac
from shardwright.formats import Block, DamageError, manifest
from shardwright.formats.serialized import Serialized
from shardwright.formats.tfrecord import framing
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.media import MediaOptions
from shardwright.media.audio import codec
from shardwright.media.image import crops, decode
from shardwright.media.image.prepare import prepare_image
from shardwright.pipelines import statistics
from shardwright.schema import notation
from shardwright.schema.field import Field, StoredExample, list_of
from shardwright.sources.base import input_files, loader_of
from shardwright.sources.table.source import TableSource
from shardwright.sources.video.layouts import VideoOptions
from shardwright.sources.video.source import VideoSource
from tests.support import inputs, samples

_SCRATCH = tempfile.TemporaryDirectory(prefix="shardwright-fuzz-")
HOME = pathlib.Path(_SCRATCH.name)
STORED = pathlib.Path(__file__).parents[1] / "stored/v1"
FIELDS = (
    Field("id", "text"),
    Field("x", "double", nullable=True),
    list_of("frames", "image", packing="steps"),
    list_of("points", list_of("", "float"), packing="steps"),
)
EXAMPLE = {"id": "a", "x": 0.5, "frames": [samples.jpeg(size=(8, 8))], "points": [[0.5, 1.0]]}
TARGETS = {}


def target(*seeds):
    def register(function):
        @functools.wraps(function)
        def run(data):
            with contextlib.suppress(ShardwrightError, DamageError):
                function(data)

        TARGETS[function.__name__] = run, seeds
        return run

    return register


def load_all(source):
    listing = source.list()
    for item in listing.items:
        with contextlib.suppress(shardwright.BadInputError):
            list(loader_of(source, listing).load(item, input_files(source.root, item)))


def placed(folder, files):
    return str(samples.write_files(HOME / folder, files))


def shard(name, compression):
    out = io.BytesIO()
    index = formats.create(name, compression, FIELDS).write([StoredExample(EXAMPLE)] * 2, out.write)
    return out.getvalue(), index


def read_shard(name, compression, data, index):
    path = placed("shard", {"shard": data}) + "/shard"
    shard_format = formats.create(name, compression, FIELDS)
    for row in shard_format.locate(
        shardwright.storage.get_filesystem(path).open(path), index
    ).tolist():
        block = Block(*row)
        shard_format.parse(data[block.offset : block.offset + block.size], block)


@target(shard("tfrecord", "none")[0], shard("tfrecord", "gzip")[0])
def record_framing(data):
    list(shardwright.open(placed("framing", {"a.tfrecord": data})))
    read_shard("tfrecord", "gzip", data, None)


@target(ExampleCodec(FIELDS).encode(EXAMPLE))
def record_payload(data):
    root = placed("payload", {"a.tfrecord": b"".join(framing.frame(data))})
    load_all(VideoSource(root, VideoOptions(clip_length=2), MediaOptions()))
    list(shardwright.open(root))
    ExampleCodec(FIELDS).decode(data)


COLUMNS = (*FIELDS[:2], list_of("points", list_of("", "float")), list_of("tags", "text"))
ROW = {"id": "a", "x": None, "points": [[0.5, 1.0], []], "tags": ["b", "c"]}


@target(ExampleCodec(COLUMNS).encode(ROW), b"\x02a\x00\x02\x02\x00\x00\x00?\x00\x00\x02\x02b\x00")
def columns(data):
    for name in ("tfrecord", "avro"):
        decoder = formats.create(name, "none", COLUMNS).column_decoder()
        for array in decoder.decode(Serialized.joined([data] * 2)) or ():
            array.validate(full=True)


@target(shard("tfrecord", "none")[1], shard("avro", "none")[1], b"0 0 1 0\n")
def index(data):
    for name in formats.NAMES:
        with contextlib.suppress(DamageError):
            read_shard(name, "none", shard(name, "none")[0], data)


@target(*(path.read_bytes() for path in sorted(STORED.glob("*/manifest.json"))))
def manifest_file(data):
    stored = {}
    for folder in STORED.iterdir():
        stored |= samples.contents(folder) if not (HOME / "manifest").exists() else {}
    root = placed("manifest", {**stored, manifest.FILE_NAME: data})
    list(shardwright.open(root, "all", decode=True))
    statistics.run(root).to_dict()


LIGHT, SPEECH = inputs.FILES["librilight"](), inputs.FILES["librispeech_flac"]()


@target(LIGHT["a/1/b/0.json"])
def librilight_sidecar(data):
    root = placed("light", {"a/1/b/0.flac": LIGHT["a/1/b/0.flac"], "a/1/b/0.json": data})
    load_all(LibriLightSource(root, LibriLightOptions(clip_seconds=0.05)))


@target(b"1-2-0 WORD\r\n", b";ID\n1 | F | a | 1.0 | A|B\n")
def librispeech_texts(data):
    for name in ("a/1/2/1-2.trans.txt", "SPEAKERS.TXT"):
        files = {"a/1/2/1-2-0.flac": SPEECH["a/1/2/1-2-0.flac"], name: data}
        with contextlib.suppress(ShardwrightError):
            load_all(LibrispeechFlac().source(placed(name[-3:], files)))


def exif(orientation):
    tags = samples.Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


@target(
    *(samples.jpeg(size=(40, 24), **more) for more in ({}, {"subsampling": 0}, {"exif": exif(6)})),
    samples.jpeg(size=(40, 24), restart_marker_blocks=1, optimize=True),
    samples.encoded(samples.picture(size=(9, 9)), "PNG"),
)
def image(data):
    if np.prod(decode.stored_size(data), dtype=float) < 1e6:
        stored, _ = prepare_image(data, MediaOptions(restart_markers=True))
        try:
            decode.decode_image(stored)
        except ShardwrightError as error:
            raise AssertionError("an image that was kept does not decode") from error
        box = functools.partial(crops.random_box, [0.3] * crops.DRAWS)
        crops.decode_into(np.empty((8, 8, 3), np.uint8), stored, box, False)


@target(*(samples.sound(seconds=0.05, kind=kind) for kind in ("FLAC", "WAV", "OGG", "MP3")))
def audio(data):
    codec.check(data, full=True)
    assert len(codec.decode(data)) == codec.describe_audio(data).num_samples


MEMBERS = {"a/0.jpg": b"\xff\xd8\xff", "a/0.cls": b"1", "a/0.json": b"{}", "a/1.jpg": b"\xff" * 99}


@target(
    *(samples.archive(HOME / f"x.{e}", MEMBERS).read_bytes()[:5120] for e in ("zip", "tar", "tgz"))
)
def archive(data):
    load_all(ImageFolderSource(placed("archive", {"x.tar": data})))


def avro_seed():
    fields = [{"name": "a", "type": ["null", {"type": "array", "items": "string"}]}]
    out = io.BytesIO()
    fastavro.writer(
        out,
        {"type": "record", "name": "R", "fields": fields},
        [{"a": ["x"]}],
        sync_marker=bytes(16),
    )
    return out.getvalue()


CSV = b'a;b;c\n1,5;"x\n";2024-01-01T00:00:00.5Z\n-2;NA;\n'


@target(CSV, gzip.compress(CSV, mtime=0), b'{"a": [1, {"b": null}], "c": 0.5}\n', avro_seed())
def table(data):
    load_all(TableSource(placed("table", {"t": data}) + "/t"))


@target(
    json.dumps(
        {"a": {"list?": {"record": {"b": "timestamp[ms, UTC]"}}}, "c": {"label": ["x"]}}
    ).encode()
)
def schema(data):
    notation.to_text(notation.read(placed("schema", {"s": data}) + "/s"))
