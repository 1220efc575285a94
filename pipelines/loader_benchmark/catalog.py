"""The loaders that can be compared. `--help` lists them, so this imports nothing slow."""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from shardwright.errors import UsageError

SCRIPTS = pathlib.Path(__file__).parent / "loaders"
IMAGE_WORKLOADS = ("crop", "resize")
OTHER_WORKLOADS = ("audio", "video", "table")

# These variables keep every library off the network.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it means loopback on Linux too.
    "CUDA_VISIBLE_DEVICES": "",
}


@dataclasses.dataclass(frozen=True)
class Loader:
    name: str
    title: str
    script: pathlib.Path
    library: str  # The module whose version is reported.
    input: str  # One of the kinds that inputs.py makes.
    workloads: tuple[str, ...] = IMAGE_WORKLOADS
    python: str = sys.executable
    # Whether the resize averages over the source pixels. None of the built-in loaders' does.
    antialias: bool = False

    @property
    def is_ours(self) -> bool:
        return self.library == "shardwright"

    @property
    def is_extra(self) -> bool:
        """Whether its library is not among Shardwright's own dependencies."""
        return not self.library.startswith(("shardwright", "tensorflow"))


def _loader(name: str, title: str, script: str, *rest: Any) -> Loader:
    return Loader(name, title, SCRIPTS / script, *rest)


_ANY = IMAGE_WORKLOADS + OTHER_WORKLOADS
LOADERS = (
    _loader("ours-tfrecord", "Shardwright, TFRecord", "ours.py", "shardwright", "tfrecord", _ANY),
    _loader("ours-avro", "Shardwright, Avro", "ours.py", "shardwright", "avro", _ANY),
    _loader("tf-folder", "tf.data, image folder", "tf_data.py", "tensorflow", "folder"),
    _loader("tf-reference", "tf.data, reference", "tf_data.py", "tensorflow", "plain"),
    _loader("tf-tuned", "tf.data, tuned", "tf_data.py", "tensorflow", "plain"),
    _loader("tfds", "tfds.load", "tf_data.py", "tensorflow_datasets", "plain"),
    _loader("torch-folder", "PyTorch ImageFolder", "torch_folder.py", "torchvision", "folder"),
    _loader("hf-folder", "Hugging Face, image folder", "hugging_face.py", "datasets", "folder"),
    _loader("hf-parquet", "Hugging Face, Parquet", "hugging_face.py", "datasets", "parquet"),
    _loader("ray-images", "Ray Data, images", "ray_data.py", "ray", "folder"),
    _loader("ray-tfrecord", "Ray Data, TFRecord", "ray_data.py", "ray", "plain"),
    _loader("ray-parquet", "Ray Data, Parquet", "ray_data.py", "ray", "parquet"),
    _loader("mosaic", "MosaicML Streaming", "mosaic.py", "streaming", "mds"),
    _loader("grain", "Grain, ArrayRecord", "grain_records.py", "grain", "folder"),
    _loader("spdl", "SPDL, image folder", "spdl_folder.py", "spdl", "folder"),
    _loader("litdata", "LitData", "litdata_chunks.py", "litdata", "folder"),
    _loader("dali", "DALI on the CPU", "dali.py", "nvidia.dali", "plain"),
    _loader(
        "tf-data",
        "tf.data, from to_tf()",
        "ours_to_tf.py",
        "tensorflow",
        "tfrecord",
        OTHER_WORKLOADS,
    ),
)
NAMES = tuple(loader.name for loader in LOADERS)


def choose(
    names: str, workload: str, pythons: Sequence[str] = (), bucket: str | None = None
) -> list[Loader]:
    """Returns the loaders that `--loaders` names, with the interpreters of `--peer-python`.

    With `bucket`, they must be able to stream from there.
    """

    def is_suitable(loader: Loader) -> bool:
        if bucket and loader.name == "tf-data":  # It stands in where TensorFlow cannot stream.
            return True
        return workload in loader.workloads and (not bucket or _can_stream(loader, bucket))

    chosen: dict[str, Loader] = {}
    for word in names.split(","):
        suitable = list(filter(is_suitable, _named(word.strip())))
        if not suitable:
            capable = ", ".join(each.name for each in filter(is_suitable, LOADERS))
            kind = "image" if workload in IMAGE_WORKLOADS else workload
            where = f" from {bucket}" if bucket else ""
            raise UsageError(f"{word} cannot read this {kind} dataset{where}. These can: {capable}")
        chosen.update((each.name, each) for each in suitable)
    # An interpreter for named loaders goes last, so that it wins over one for all the extras.
    for given in sorted(pythons, key=lambda given: bool(_split_python(given)[0])):
        word, path = _split_python(given)
        for each in _named(word) if word else (each for each in LOADERS if each.is_extra):
            if each.name in chosen:
                chosen[each.name] = dataclasses.replace(each, python=path)
    return list(chosen.values())


def _can_stream(loader: Loader, bucket: str) -> bool:
    if loader.name in ("tf-reference", "tf-tuned"):
        # TensorFlow has no client for S3, and its client for GCS would ignore an emulator.
        return bucket.startswith("gs://") and not os.environ.get("STORAGE_EMULATOR_HOST")
    return loader.is_ours or loader.name == "mosaic"


def _split_python(given: str) -> tuple[str, str]:
    word, equals, path = given.partition("=")
    return (word, path) if equals and "/" not in word else ("", given)


def _named(word: str) -> list[Loader]:
    """A word is "all", a loader's name, or the part of several names before the hyphen."""
    found = [each for each in LOADERS if word in ("all", each.name, each.name.split("-")[0])]
    if not found:
        raise UsageError(f"There is no loader {word!r}. Choose from: all, {', '.join(NAMES)}")
    return found
