"""A small dataset of each kind that the page must show."""

import json

import numpy as np
import tensorflow_datasets as tfds

from shardwright.builders.audio_folder import AudioFolder
from shardwright.builders.librilight import Librilight
from shardwright.builders.table import Table
from shardwright.builders.video_sequences import VideoSequences
from tests.support import movies, records, samples
from tests.support.inputs import sidecar
from tests.support.records import example, video
from tests.support.samples import jpeg, sound
from tests.support.table_files import NESTED, avro, lines

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;{{7}}"
AWKWARD = f"</code></script>{MARKUP}\\"


def make_all(root):
    """Returns the path of each dataset, by name."""

    def build(name, source, *builder, **options):
        source = samples.write_files(root / name, source) if isinstance(source, dict) else source
        return samples.build(source, root / f"{name}.out", *builder, workers=1, **options).path

    photos = {f"train/{c}/{n}.jpg": jpeg(n + len(c)) for c in ("cat", MARKUP) for n in range(3)}
    photos |= {"train/cat/twin.jpg": jpeg(3), f"train/cat/{MARKUP}.jpg": b""}
    photos |= {"test/cat/leak.jpg": jpeg(4), "test/cat/own.png": samples.encoded(_picture(), "PNG")}
    sounds = {"a/long.flac": sound(1, seconds=20), "b/odd.wav": sound(2, 1, 9000, 2, "WAV")}
    speech = {"small/7/tale/a.flac": sound(), "small/7/tale/a.json": sidecar()}
    videos = records.write(root / "videos", [example(*video(n, 2 + 7 * n)) for n in range(2)])
    files = {"a/1.mp4": movies.movie(9), "b/2.webm": movies.movie(3, "webm")}
    media = {"0.jpg": jpeg(), "bad.jpg": jpeg()[:300], "0.flac": sound()}
    media["t.csv"] = b"photo,voice,n\n0.jpg,,1\n,0.flac,\nbad.jpg,,3\ngone.jpg,,4\n"
    samples.write_files(root / "media", media)
    marks = {"image_column": "photo", "audio_column": ["voice"], "on_error": "skip"}
    awkward = lines([{AWKWARD: n, "text": AWKWARD + "\n\x1b"} for n in (1, 1, 2)]).encode()
    plain = [example({"image": jpeg(n), "label": n}) for n in range(3)]
    (root / "plain.avro").write_bytes(avro({"s": ["null", "string"]}, [{"s": "x"}, {"s": None}]))
    return {
        "images": build("images", photos, on_error="skip", num_shards=2),
        "imagenet": build("imagenet", photos, on_error="skip", keys="imagenet", config="avro"),
        "audio": build("audio", sounds, AudioFolder),
        "mp3": build("mp3", {"a/x.mp3": sound(1, 1, 16000, 1, "MP3")}, AudioFolder),
        "librilight": build("librilight", speech, Librilight, config="avro"),
        "video": build("video", videos, VideoSequences, config="avro"),
        "sequence": build("sequence", videos, VideoSequences, video_layout="sequence"),
        "frame": build("frame", videos, VideoSequences, video_layout="frame", compression="gzip"),
        "clip": build("clip", videos, VideoSequences, clip_length=3),
        "files": build("files", files, VideoSequences, video_layout="file"),
        "nested": build("nested", {"t.jsonl": lines(NESTED).encode()}, Table, config="avro"),
        "media": build("media", root / "media/t.csv", Table, **marks),
        "awkward": build(f"{MARKUP}\n", {"t.jsonl": awkward}, Table),
        "plain": str(records.write(root / "plain.tfrecord", plain)),
        "plain_avro": str(root / "plain.avro"),
        "stock": _stock(root / "stock/1.0.0"),
    }


def _picture():
    return samples.picture(9, (300, 200))


def _stock(folder):
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=["a", "b"]),
            "box": {"corners": tfds.features.Tensor(shape=(4,), dtype=np.float32)},
        }
    )
    rows = [
        {"image": np.asarray(samples.picture(n)), "label": n, "box": {"corners": [0.5] * 4}}
        for n in range(2)
    ]
    path = folder / "stock-train.tfrecord-00000-of-00001"
    records.write(path, map(features.serialize_example, rows))
    features.save_config(str(folder))
    split = {"name": "train", "shardLengths": ["2"], "numBytes": str(path.stat().st_size)}
    info = {"name": "stock", "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return str(folder)
