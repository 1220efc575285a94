"""Decides which flags a builder's `OPTIONS` get. Importing this module imports TFDS."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardwright.builder import Builder
from shardwright.engine.from_tfds.request import StockOptions
from shardwright.errors import UsageError
from shardwright.formats.settings import Settings

from .. import find_builder
from . import flags
from .flags import FieldFlag
from .report import print_notes

_STOCK_HEADING = "options of a stock TFDS builder"
# `Builder` takes each of these itself, or passes it to the settings, whose flag then sets both.
_RESERVED = {
    *inspect.signature(Builder.__init__).parameters,
    *(field.name for field in dataclasses.fields(Settings) if field.name != "format"),
} - {"options"}


def load(name: str) -> type[Any]:
    with contextlib.redirect_stdout(sys.stderr):  # A user's module may print as it is imported.
        return find_builder.find_builder(name)


def of_built_ins() -> list[FieldFlag]:
    """Returns the flags of all built-in builders, grouped by the builders that take them."""
    found: dict[str, FieldFlag] = {}
    builders: dict[str, list[str]] = {}
    for name in find_builder.built_in_names():
        for each in flags.from_dataclass(load(name).OPTIONS, name):
            found.setdefault(each.field, each)
            builders.setdefault(each.field, []).append(name)
    grouped = [
        dataclasses.replace(each, group=f"options of {', '.join(builders[field])}")
        for field, each in found.items()
    ]
    return [*grouped, *flags.from_dataclass(StockOptions, _STOCK_HEADING)]


def of_builder(
    builder: type[Any],
    make_parser: Callable[[Sequence[FieldFlag]], argparse.ArgumentParser],
    argv: Sequence[str],
) -> list[FieldFlag]:
    """Returns the flags of one builder.

    A flag that the command or Beam already has keeps its meaning, and the builder's option becomes
    `--builder-NAME`. `make_parser` returns the command's parser with the given flags added.
    """
    if not issubclass(builder, Builder):
        return list(flags.from_dataclass(StockOptions, _STOCK_HEADING))
    is_built_in = builder.__module__.startswith("shardwright.")
    words = {word.partition("=")[0] for word in argv}
    result: list[FieldFlag] = []
    for each in flags.from_dataclass(builder.OPTIONS, "options of the builder"):
        if each.field in _RESERVED:
            continue
        if builder.__init__ is not Builder.__init__:  # Its constructor may supply the value.
            each = dataclasses.replace(each, arguments={**each.arguments, "required": False})
        if not is_built_in and (_conflicts(make_parser, [*result, each]) or _is_beams(each.flag)):
            renamed = f"--builder-{each.flag.removeprefix('--')}"
            if each.flag in words and renamed not in words:
                print_notes(
                    [f"{each.flag} does not set the builder's {each.field}; {renamed} does."]
                )
            each = dataclasses.replace(each, flag=renamed)
        result.append(each)
    return result


def _conflicts(
    make_parser: Callable[[Sequence[FieldFlag]], argparse.ArgumentParser], added: list[FieldFlag]
) -> bool:
    try:
        make_parser(added)
    except argparse.ArgumentError:
        return True
    return False


def join_beam_values(argv: Sequence[str], unknown: Collection[str]) -> list[str]:
    """Spells each of Beam's `unknown` flags that is followed by its value as `--flag=value`."""
    joined: list[str] = []
    for word in argv:
        flag = joined[-1] if joined else ""
        if flag in unknown and flag[:2] == "--" and word[:1] != "-" and _needs_value(flag):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _is_beams(flag: str) -> bool:
    return _needs_value(flag) or not _beam_parser().parse_known_args([flag])[1]


def _needs_value(flag: str) -> bool:
    try:
        _beam_parser().parse_known_args([flag])
    except UsageError:
        return "=" not in flag
    return False


@functools.cache
def _beam_parser() -> argparse.ArgumentParser:
    from shardwright.runners.options import beam_parser  # This imports Beam.

    return beam_parser()
