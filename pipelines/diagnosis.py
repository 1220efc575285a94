"""Says which step limits a dataset's read rate, and which build option would raise it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwright import formats
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.readers.view import DatasetView
from shardwright.schema.field import walk

from .datasets import is_remote, main_media
from .rates import Rate

# A download goes on while earlier bytes are parsed and decoded. So the network holds the last
# stage back only if that is nearly as slow as the download alone.
_LIMITING_SHARE_OF_NETWORK = 2 / 3
_SHRINK = "--short-side 256 --quality 90"


class Diagnosis(NamedTuple):
    limit: str  # "storage", or for a bucket "network"; "parsing" or "decoding".
    shares: dict[str, float]  # Each step's fraction of the time that an example takes.
    advice: str

    def __str__(self) -> str:
        share = f"{self.shares[self.limit]:.0%} of the time"
        step = "the network" if self.limit == "network" else self.limit
        return f"The limit is {step}, with {share}. {self.advice}"


def diagnose(
    stages: Mapping[str, Rate], media: str, settings: Mapping[str, Any], in_bucket: bool = False
) -> Diagnosis:
    """Each stage repeats the work of the one before, so a step costs the difference."""
    reading = "network" if in_bucket else "storage"
    costs, so_far = {}, 0.0
    for stage, step in {"raw": reading, "parse": "parsing", "decode": "decoding"}.items():
        if stage in stages:
            total = max(so_far, 1 / stages[stage].examples_per_second)
            costs[step], so_far = total - so_far, total
    candidates = list(costs)
    if in_bucket and costs[reading] < _LIMITING_SHARE_OF_NETWORK * so_far:
        candidates.remove(reading)
    limit = max(candidates, key=costs.__getitem__)
    advise = {
        "storage": _for_storage,
        "network": _for_network,
        "parsing": _for_parsing,
        "decoding": _for_decoding,
    }[limit]
    shares = {step: round(cost / so_far, 3) for step, cost in costs.items()}
    return Diagnosis(limit, shares, advise(media, settings))


def diagnose_dataset(stages: Mapping[str, Rate], view: DatasetView) -> Diagnosis:
    media = main_media(view).kind
    if media == "table":  # Any media in its columns dominates its size and its read time.
        kinds = {field.kind for field in walk(view.fields)}
        # As with a video's frames, ImageLoader does not read these images.
        media = "video" if "image" in kinds else "audio" if "audio" in kinds else media
    elif any(field.kind == "video" for field in view.fields) and media == "video":
        media = "video file"
    found = diagnose(stages, media, _effective_settings(view.manifest), is_remote(view))
    if _SHRINK in found.advice and manifest.is_encoded_by_tfds(view.path):
        advice = "TFDS's features store each image as it is given, so give them smaller ones."
        return found._replace(advice=advice)
    return found


def _effective_settings(dataset: Manifest) -> dict[str, Any]:
    """Returns the build's settings, with a `short_side` if the images were small to begin with."""
    histograms = [
        (name, histogram)
        for split in dataset.statistics.get("splits", {}).values()
        for name, histogram in split["spreads"].items()
    ]
    short_side = min(
        max((histogram["most"] for name, histogram in histograms if name.endswith(side)), default=0)
        for side in (": width", ": height")
    )
    if 0 < short_side <= 256:
        return {**dataset.settings, "short_side": short_side}
    return dataset.settings


def _is_shrunk(settings: Mapping[str, Any]) -> bool:
    return 0 < (settings.get("short_side") or 0) <= 256


def _for_storage(media: str, settings: Mapping[str, Any]) -> str:
    if media in ("image", "video") and not _is_shrunk(settings):
        return f"Build with {_SHRINK} to store fewer bytes."
    if media == "table" and settings["compression"] == "none":
        return "Build with --format avro --compression zstandard to store fewer bytes."
    return "No build option would help much: read from faster or nearer storage."


def _for_network(media: str, settings: Mapping[str, Any]) -> str:
    caching = "Open it with cache_dir, so that only the first epoch downloads."
    return f"{caching} {_for_storage(media, settings)}"


def _for_parsing(media: str, settings: Mapping[str, Any]) -> str:
    # An external Avro file has no codec in its settings.
    if settings["compression"] in set(formats.codecs(settings["format"])) - {"none"}:
        return "Build with --compression none, so that nothing has to be decompressed."
    if media in ("image", "video") and not _is_shrunk(settings):
        return f"Build with {_SHRINK} for fewer bytes to check and copy."
    if media == "table" and settings["format"] != "avro":
        return "Build with --format avro, which is parsed a block of rows at a time."
    return "No build option would help much: open only the features that you need."


def _for_decoding(media: str, settings: Mapping[str, Any]) -> str:
    if media == "audio":
        return "No build option re-encodes audio: store shorter clips, or add cores."
    if media == "video file":
        return "Build without --video-layout file: stored frames are larger, but decode faster."
    if _is_shrunk(settings):
        return "The images are small already: add cores."
    if media == "image" and not settings.get("restart_markers"):
        return f"Build with {_SHRINK} for smaller images, or --restart-markers to keep each pixel."
    return f"Build with {_SHRINK} for smaller images."
