"""What a builder that parses by path declares.

It has `_split_paths()`, which gives the paths of each split, and `PARSE_FCN(paths)`, which yields
their keys and examples, or None for an example to drop. Robotics builders get these two names from
a base class that they copy, and whose own way to write crashes on current TFDS.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorflow_datasets.core import dataset_builder, download

from shardwright.errors import BuildError, blaming

# A path is whatever `PARSE_FCN` takes. Most name a file.
Path = Any
Parse = Callable[[list[Path]], Iterable[Any]]
SplitPaths = Mapping[str, list[Path]]


def parses_by_path(kind: type) -> bool:
    return hasattr(kind, "_split_paths") and callable(getattr(kind, "PARSE_FCN", None))


def is_copied_base(kind: type) -> bool:
    """Whether the class leaves the parsing to its subclasses."""
    return not callable(getattr(kind, "PARSE_FCN", None))


def list_paths(
    builder: dataset_builder.DatasetBuilder, dl_manager: download.DownloadManager
) -> SplitPaths:
    """`_split_paths` gets the download manager if it has a parameter for it."""
    with blaming(f"The paths of {builder.name}"):
        takes_manager = "dl_manager" in inspect.signature(builder._split_paths).parameters
        found = builder._split_paths(**({"dl_manager": dl_manager} if takes_manager else {}))
        if not isinstance(found, Mapping) or not found:
            raise BuildError(f"_split_paths must return a dict of lists of paths, not {found!r}")
        for split, paths in found.items():
            if isinstance(paths, str | os.PathLike):
                raise BuildError(f"_split_paths must give {split} a list of paths, not {paths!r}")
        return {str(split): list(paths) for split, paths in found.items()}


def name_of(path: Path) -> str:
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else repr(path)


def file_names_in(path: Path) -> Iterator[str]:
    """Yields what may name a file or a folder. A path can be a pair of a file and a part of it."""
    if isinstance(path, str | os.PathLike):
        yield os.fsdecode(path)
    elif isinstance(path, tuple | list | dict):
        for each in path.values() if isinstance(path, dict) else path:
            yield from file_names_in(each)
