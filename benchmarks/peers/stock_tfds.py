"""Stock TFDS on Beam, with our builders' features. Usage: stock_tfds.py WORKLOAD SOURCE OUT

One in-memory worker is its fastest setting on two cores; worker processes slow it down.
"""

import csv
import io
import pathlib
import sys
from typing import Any

import apache_beam as beam
import numpy as np
import soundfile
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

WORKLOAD, SOURCE = sys.argv[1], pathlib.Path(sys.argv[2])
Keyed = tuple[Any, dict[str, Any]]


def images() -> tuple[dict[str, Any], Any]:
    def to_example(name: str, source: str) -> Keyed:
        return name, {"image": f"{source}/{name}", "label": name.split("/")[0], "filename": name}

    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=sorted(p.name for p in SOURCE.iterdir())),
        "filename": tfds.features.Text(),
    }
    names = [str(path.relative_to(SOURCE)) for path in SOURCE.glob("*/*")]
    return features, beam.Create(names) | beam.Map(to_example, str(SOURCE))


def speech() -> tuple[dict[str, Any], Any]:
    """Keeps the FLAC as a string and decodes nothing, which is far faster than TFDS's Audio."""

    def to_example(utterance: tuple[str, str]) -> Keyed:
        path = pathlib.Path(utterance[0])
        audio = path.read_bytes()
        info = soundfile.info(io.BytesIO(audio))
        speaker, chapter, _ = map(int, path.stem.split("-"))
        values = (info.samplerate, info.channels, info.frames, speaker, chapter)
        texts = {"id": path.stem, "audio": audio, "text": utterance[1]}
        return path.stem, {**texts, **dict(zip(numbers, values, strict=True))}

    numbers = ("sample_rate", "channels", "num_samples", "speaker_id", "chapter_id")
    features = {
        **dict.fromkeys(("id", "audio", "text"), np.str_),
        **dict.fromkeys(numbers, np.int64),
    }
    utterances = [
        (str(path.with_name(f"{name}.flac")), text)
        for path in SOURCE.rglob("*.trans.txt")
        for name, text in (line.split(" ", 1) for line in path.read_text().splitlines())
    ]
    return features, beam.Create(utterances) | beam.Map(to_example)


def table() -> tuple[dict[str, Any], Any]:
    """TFDS is given the types, rounds to float32 and stores nulls as -1, which saves it work."""

    def to_example(line: str) -> Keyed:
        key, user, price, weight, count, city, is_paid, note = next(csv.reader([line]))
        numbers = {"id": int(key), "user": int(user), "count": int(count or -1)}
        reals = {"price": float(price), "weight": float(weight)}
        return int(key), {**numbers, **reals, "city": city, "note": note, "paid": is_paid == "true"}

    features = {
        **dict.fromkeys(("id", "user", "count"), np.int64),
        **dict.fromkeys(("price", "weight"), np.float32),
        **dict.fromkeys(("city", "note"), np.str_),
        "paid": np.bool_,
    }
    return features, beam.io.ReadFromText(str(SOURCE), skip_header_lines=1) | beam.Map(to_example)


FEATURES, EXAMPLES = {"images": images, "speech": speech, "table": table}[WORKLOAD]()


class Stock(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(FEATURES))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Any:
        return EXAMPLES


config = tfds.download.DownloadConfig(beam_runner=FnApiRunner(), try_download_gcs=False)
Stock(data_dir=sys.argv[3]).download_and_prepare(download_config=config)
