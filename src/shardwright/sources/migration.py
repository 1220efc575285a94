"""Reads the settings that a stored ledger recorded of its source."""

from collections.abc import Mapping
from typing import Any


def source_settings(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `recorded` in the form of `current`, today's `Listing.settings`, to compare them."""
    return dict(recorded)
