"""What a builder that parses by path declares.

It has `_split_paths()`, which gives the paths of each split, and `PARSE_FCN(paths)`, which yields
their keys and examples, or None for an example to drop. Robotics builders get these two names from
a base class that they copy, and whose own way to write crashes on current TFDS.
"""

import dataclasses
import datetime
import enum
import inspect
import numbers
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tensorflow_datasets.core import dataset_builder, download

from shardwright.errors import BuildError, blaming

# A path is whatever `PARSE_FCN` takes. Most name a file.
Path = Any
Parse = Callable[[list[Path]], Iterable[Any]]
SplitPaths = Mapping[str, list[Path]]

# The `repr` of these shows all of their value.
_VALUES = (type(None), numbers.Number, bytes, range, slice, enum.Enum, datetime.date)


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
            if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
                raise BuildError(f"_split_paths must give {split} a list of paths, not {paths!r}")
        listed = {str(split): list(paths) for split, paths in found.items()}
    try:
        pickle.dumps(listed)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BuildError(
            f"The paths of {builder.name} go to other processes, so they must be picklable: {error}"
        ) from error
    return listed


def name_of(path: Path) -> str:
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else repr(path)


def file_names_in(path: Path) -> Iterator[str]:
    """Yields what may name a file or a folder. A path can be a pair of a file and a part of it."""
    if isinstance(path, str | os.PathLike):
        yield os.fsdecode(path)
    else:
        for each in _parts_of(path) or ():
            yield from file_names_in(each)


def is_comparable(path: Path) -> bool:
    """Whether `identity_of` and `file_names_in` show all of it. An array's `repr` omits values."""
    parts = _parts_of(path)
    if parts is None:
        return isinstance(path, (str, os.PathLike, *_VALUES))
    return all(map(is_comparable, parts))


def identity_of(path: Path) -> str:
    """Is like `name_of`, but does not rely on a `repr` that the user's class defines."""
    parts = _parts_of(path)
    if parts is None:
        return name_of(path)
    keys = list(path) if isinstance(path, dict) else []
    return repr((type(path).__name__, keys, list(map(identity_of, parts))))


def _parts_of(path: Path) -> Iterable[Path] | None:
    if dataclasses.is_dataclass(path) and not isinstance(path, os.PathLike):
        return [getattr(path, each.name) for each in dataclasses.fields(path)]
    if isinstance(path, dict):
        return path.values()
    return path if isinstance(path, tuple | list) else None
