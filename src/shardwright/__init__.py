"""Sharded TFRecord and Avro datasets, built on Apache Beam.

The names in `__all__` are the public API. They load on first use, so that `import shardwright`
imports neither Beam nor TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardwright import errors
from shardwright.errors import (
    BadInputError,
    BuildError,
    DatasetError,
    ResourceError,
    ShardwrightError,
    UnsupportedInputError,
    UsageError,
)
from shardwright.version import __version__ as __version__

if TYPE_CHECKING:
    from shardwright.builder import Builder, GeneratorBasedBuilder, build
    from shardwright.dataset import Dataset, mix, open
    from shardwright.engine.transforms import ReadDataset, WriteDataset
    from shardwright.formats.file_sets import list_files
    from shardwright.formats.tfds.features import Audio
    from shardwright.loaders.audio import AudioLoader
    from shardwright.loaders.image import ImageLoader
    from shardwright.loaders.steps import StepLoader
    from shardwright.loaders.torch_loader import TorchLoader
    from shardwright.loaders.video import VideoLoader
    from shardwright.media.audio.codec import describe_audio
    from shardwright.readers.tfio_avro.dataset import make_avro_record_dataset
    from shardwright.readers.tfio_avro.features import VarLenFeatureWithRank
    from shardwright.schema.field import Field
    from shardwright.sources.base import Item, Listing, Source
    from shardwright.sources.functions import find_files
    from shardwright.storage.input_file import FileRange, InputFile
    from shardwright.storage.lines import split_at_lines
    from shardwright.storage.listing import FileTree
    from shardwright.writer.result import BuildResult


__all__ = [
    "Audio",
    "AudioLoader",
    "BadInputError",
    "BuildError",
    "BuildResult",
    "Builder",
    "Dataset",
    "DatasetError",
    "Field",
    "FileRange",
    "FileTree",
    "GeneratorBasedBuilder",
    "ImageLoader",
    "InputFile",
    "Item",
    "Listing",
    "ReadDataset",
    "ResourceError",
    "ShardwrightError",
    "Source",
    "StepLoader",
    "TorchLoader",
    "UnsupportedInputError",
    "UsageError",
    "VarLenFeatureWithRank",
    "VideoLoader",
    "WriteDataset",
    "build",
    "describe_audio",
    "find_files",
    "list_files",
    "make_avro_record_dataset",
    "mix",
    "open",
    "split_at_lines",
]

_MODULES = {
    "GeneratorBasedBuilder": "builder",
    "ReadDataset": "engine.transforms",
    "WriteDataset": "engine.transforms",
    "build": "builder",
    "Audio": "formats.tfds.features",
    "AudioLoader": "loaders.audio",
    "BuildResult": "writer.result",
    "Builder": "builder",
    "Dataset": "dataset",
    "Field": "schema.field",
    "FileRange": "storage.input_file",
    "ImageLoader": "loaders.image",
    "InputFile": "storage.input_file",
    "Item": "sources.base",
    "Listing": "sources.base",
    "Source": "sources.base",
    "TorchLoader": "loaders.torch_loader",
    "VarLenFeatureWithRank": "readers.tfio_avro.features",
    "StepLoader": "loaders.steps",
    "VideoLoader": "loaders.video",
    "FileTree": "storage.listing",
    "describe_audio": "media.audio.codec",
    "list_files": "formats.file_sets",
    "find_files": "sources.functions",
    "make_avro_record_dataset": "readers.tfio_avro.dataset",
    "mix": "dataset",
    "open": "dataset",
    "split_at_lines": "storage.lines",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
    with errors.naming_missing_packages(f"shardwright.{name}"):
        return getattr(importlib.import_module(f"shardwright.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
