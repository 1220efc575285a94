"""Writes a program that reads the dataset, for each framework."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from shardwright import storage
from shardwright.loaders.video import is_video
from shardwright.schema.field import Field

from ..datasets import Media, ResolvedDataset
from ..statistics import is_label

_TEMPLATES = {"tf.data": "tf_data", "PyTorch": "pytorch", "Grain": "grain", "DALI": "dali"}
_NUMBERS = {"label": "int64", "int": "int64", "float": "float32", "double": "float64"}
_NUMBERS |= {"bool": "bool"}
_DALI_DECODES = ("FLAC", "WAV")  # It decodes no MP3, and Ogg only if that holds Vorbis.
_CLIP_FRAMES = 8
_MAX_DALI_COLUMNS = 16


def programs(
    dataset: ResolvedDataset, media: Media, path: str, sounds: Mapping[str, Mapping[str, int]]
) -> dict[str, str]:
    """Returns each framework's program. The programs open the dataset by `path`."""
    # Every value is written as a Python literal, so no name can become code.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        finalize=repr,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    context = _template_context(dataset, media, path)
    encodings = [text.split(", ") for text in sounds.get(media.feature, ())]
    context["has_mixed_rates"] = len({rate for _, rate, _ in encodings}) > 1
    context["dali_reads_shards"] &= all(kind in _DALI_DECODES for kind, _, _ in encodings)
    return {
        title: environment.get_template(f"{name}.py.jinja").render(context).strip() + "\n"
        for title, name in _TEMPLATES.items()
    }


def _template_context(dataset: ResolvedDataset, media: Media, path: str) -> dict[str, Any]:
    manifest = dataset.manifest
    fields = manifest.fields
    main = next((field for field in fields if field.name == media.feature), None)
    frames = main if main and main.kind == "list" else None
    kind = "table" if frames and frames.element.nullable else media.kind
    label = _label(fields)
    clip_length = frames.shape[0] if frames and frames.packing == "keyed" and frames.shape else None
    stored = manifest.settings["format"], manifest.settings["compression"]
    is_direct = stored == ("tfrecord", "none") and not storage.get_filesystem(dataset.path).remote
    sizes = {name: sum(s.examples for s in shards) for name, shards in manifest.splits.items()}
    return {
        "path": path,
        "split": "train" if "train" in sizes else max(sizes, key=sizes.__getitem__),
        "kind": kind,
        "media": media.feature,
        "label": label,
        "features": [media.feature] if label is None else [media.feature, label],
        "frames": clip_length or _CLIP_FRAMES,
        "is_file": bool(main and main.kind == "video"),
        "has_loader": bool(main and (kind != "video" or is_video(main))) and kind != "table",
        "is_clip": bool(clip_length),
        "is_flat": all(f.kind in (*_NUMBERS, "text") and not f.nullable for f in fields),
        "dali_reads_shards": is_direct and (kind in ("image", "audio") or bool(clip_length)),
        "has_index": not dataset.is_external,
        "numbers": {
            field.name: "float64" if field.nullable else field.dtype or _NUMBERS[field.kind]
            for field in [f for f in fields if f.kind in _NUMBERS][:_MAX_DALI_COLUMNS]
        },
        "texts": [field.name for field in fields if field.kind == "text"][:_MAX_DALI_COLUMNS],
    }


def _label(fields: Sequence[Field]) -> str | None:
    labels = [field for field in fields if is_label(field) and not field.nullable]
    return min(labels, key=lambda field: field.kind != "label").name if labels else None
