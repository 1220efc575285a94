"""Declares, parses and validates the options that users give, in Python or as flags."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from shardwright.errors import UsageError
from shardwright.util import concurrency

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
# TFDS converts a name to lower case before it looks for the folder.
_DATASET_NAME = re.compile(r"[a-z][a-z0-9_]*")
_METADATA_KEY = "shardwright.flag"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flag:
    """How a field of an options dataclass appears on the command line.

    The field's name gives the flag's name, and its annotation gives the flag's type.

    Attributes:
      help: what the flag does, with its default.
      metavar: the placeholder for the value in the help.
      choices: the only values that the parser accepts.
      parse: converts the text, in place of the annotation. `str` leaves that to the dataclass.
      group: the heading under which the help lists the flag.
      exclusive: flags that have the same key here cannot be given together.
    """

    help: str | None = None
    metavar: str | None = None
    choices: Collection[str] | None = None
    parse: Callable[[str], Any] | None = None
    group: str | None = None
    exclusive: str | None = None


def option(default: Any, help: str, **flag: Any) -> Any:
    """Declares a dataclass field that has a default and a `Flag`."""
    return dataclasses.field(default=default, metadata={_METADATA_KEY: Flag(help=help, **flag)})


def flag_of(field: dataclasses.Field[Any]) -> Flag:
    """Returns what `option` declared, or an empty `Flag` for a plain field."""
    return field.metadata.get(_METADATA_KEY, Flag())


def parse_size(text: str) -> int:
    """Parses a size such as `128MB`. Units are binary, as in TFDS: 1 MB is 2**20 bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it like 128MB, 1GB or 500KB")
    number, unit = match.groups()
    return int(float(number) * 1024 ** ("kmgt".index(unit.lower()) + 1 if unit else 0))


def worker_count(workers: int | None) -> int:
    """Validates a number of workers. The default is one for each core."""
    workers = concurrency.core_count() if workers is None else workers
    check_int("workers", workers)
    return workers


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_int(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    is_int = isinstance(value, int) and not isinstance(value, bool)
    if not (isinstance(value, int) and is_int and least <= value <= (most or value)):
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        kind = "" if is_int else ", which is not a Python int"
        raise UsageError(f"{name} must be a whole number {limits}; got {value!r}{kind}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise UsageError(f"{name} must be more than 0; got {value}")


def check_dataset_name(name: str) -> None:
    if not _DATASET_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a dataset: use a-z, 0-9 and _, starting with a letter"
        )
