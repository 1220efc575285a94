"""Turns a source's options into its `Listing.settings`, which a rerun or an update must match."""

import dataclasses
from typing import Any

from shardwright.util.options import flag_of

# An option whose value is a path has one of these at the end of its placeholder.
_PATH_METAVARS = ("FILE", "DIR")


def settings_of(options: Any) -> dict[str, Any]:
    """Returns every field of a dataclass of options, except those that hold a path.

    A file that has moved is the same input. What it holds shows in the items or in the features.
    """
    return {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if not (flag_of(field).metavar or "").endswith(_PATH_METAVARS)
    }
