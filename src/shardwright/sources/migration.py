"""Reads the settings that a ledger holds of its source, if it has only some of the options."""

from collections.abc import Mapping
from typing import Any

# Such a ledger leaves these out when they have this value.
_DEFAULTS = {"frame_rate": None, "tar_order": False}


def source_settings(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `recorded` in the form of `Listing.settings`. A stated layout may replace "auto".

    Args:
      recorded: the settings of the source in a dataset's ledger.
      current: the settings of the source now, which the caller compares with the result.
    """
    # An option that holds a path was recorded as None.
    settings = {k: v for k, v in recorded.items() if k in current or v is not None}
    if "mask_column" in current:  # It shows in the features, so an update may declare masks.
        settings.setdefault("mask_column", current["mask_column"])
    is_table_or_text = {"encoding", "shuffle", "seed"} <= current.keys()
    if is_table_or_text and "shuffle" not in settings:
        seed = settings.pop("shuffle_seed", None)
        settings |= {"shuffle": seed is not None, "seed": seed}
    if settings.get("header", "") is None and current.get("header") == "yes":
        settings["header"] = "yes"  # Without the option, the first row was the header.
    is_folder = {"layout", "tar_order"} <= current.keys()
    if is_folder:
        # Its other missing options may have had any value. That shows in the items or in the
        # features, which are compared as well.
        assumed = {name: _DEFAULTS.get(name, value) for name, value in current.items()}
        settings = assumed | settings
        # A tree that has two readings needs these options, whose effects show in the items.
        if settings["layout"] == "auto":
            settings["layout"] = current["layout"]
        if settings.get("sidecars") == "auto" and current.get("sidecars") == "yes":
            settings["sidecars"] = "yes"
    return settings
