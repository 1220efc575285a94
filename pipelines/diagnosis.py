"""Says which step limits a dataset's read rate, and which build option would lift it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright import formats
from shardwright.formats.manifest import Manifest
from shardwright.readers.dataset import Dataset, view_of
from shardwright.readers.rates import Rate, media_of
from shardwright.schema.field import walk

_STEPS = {"raw": "storage", "parse": "parsing", "decode": "decoding"}
_SHRINK = "--short-side 256 --quality 90"


class Diagnosis(NamedTuple):
    limit: str  # "storage", "parsing" or "decoding".
    shares: dict[str, float]  # Of the time that an example takes.
    advice: str

    def __str__(self) -> str:
        share = f"{self.shares[self.limit]:.0%} of the time"
        return f"The limit is {self.limit}, with {share}. {self.advice}"


def diagnose(stages: Mapping[str, Rate], media: str, settings: Mapping[str, Any]) -> Diagnosis:
    """Each stage repeats the work of the one before, so a step costs the difference."""
    costs, so_far = {}, 0.0
    for stage, step in _STEPS.items():
        if stage in stages:
            total = max(so_far, 1 / stages[stage].examples_per_second)
            costs[step], so_far = total - so_far, total
    limit = max(costs, key=costs.__getitem__)
    advise = {"storage": _for_storage, "parsing": _for_parsing, "decoding": _for_decoding}[limit]
    shares = {step: round(cost / so_far, 3) for step, cost in costs.items()}
    return Diagnosis(limit, shares, advise(media, settings))


def diagnose_dataset(stages: Mapping[str, Rate], dataset: Dataset) -> Diagnosis:
    media = media_of(dataset).kind
    if media == "table":  # Its bytes and its time go to any media in its columns.
        kinds = {field.kind for field in walk(view_of(dataset).fields)}
        # As with a video's frames, ImageLoader does not read these images.
        media = "video" if "image" in kinds else "audio" if "audio" in kinds else media
    return diagnose(stages, media, _settings_of(view_of(dataset).manifest))


def _settings_of(dataset: Manifest) -> dict[str, Any]:
    """Images that are small by nature count as shrunk."""
    spreads = [each["spreads"] for each in dataset.statistics.get("splits", {}).values()]
    largest = [
        max(
            (s["most"] for each in spreads for name, s in each.items() if name.endswith(side)),
            default=0,
        )
        for side in (": width", ": height")
    ]
    return (
        {**dataset.settings, "short_side": min(largest)}
        if 0 < min(largest) <= 256
        else dataset.settings
    )


def _is_shrunk(settings: Mapping[str, Any]) -> bool:
    return 0 < (settings.get("short_side") or 0) <= 256


def _for_storage(media: str, settings: Mapping[str, Any]) -> str:
    if media in ("image", "video") and not _is_shrunk(settings):
        return f"Build with {_SHRINK} to store fewer bytes."
    if media == "table" and settings["compression"] == "none":
        return "Build with --format avro --compression zstandard to store fewer bytes."
    return "No build option would help much: read from faster or nearer storage."


def _for_parsing(media: str, settings: Mapping[str, Any]) -> str:
    # An Avro file that was made elsewhere has no codec in its settings.
    if settings["compression"] in set(formats.codecs(settings["format"])) - {"none"}:
        return "Build with --compression none, so that nothing has to be unpacked."
    if media in ("image", "video") and not _is_shrunk(settings):
        return f"Build with {_SHRINK} for fewer bytes to check and copy."
    if media == "table" and settings["format"] != "avro":
        return "Build with --format avro, which is parsed a block of rows at a time."
    return "No build option would help much: open only the features that you need."


def _for_decoding(media: str, settings: Mapping[str, Any]) -> str:
    if media == "audio":
        return "No build option re-encodes audio: store shorter clips, or add cores."
    if _is_shrunk(settings):
        return "The images are small already: add cores."
    if media == "image" and not settings.get("restart_markers"):
        return f"Build with {_SHRINK} for smaller images, or --restart-markers to keep each pixel."
    return f"Build with {_SHRINK} for smaller images."
