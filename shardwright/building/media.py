"""Checks the images and audio of an example, and converts what readers would get wrong."""

import functools
from collections.abc import Callable, Sequence

from shardwright.images.prepare import prepare_image
from shardwright.images.shaped import prepare_shaped
from shardwright.schema import Example, Field
from shardwright.settings import Settings
from shardwright.walking import Change, changing


def media_preparer(
    fields: Sequence[Field], settings: Settings, on_change: Callable[[str], None]
) -> Callable[[Example], Example] | None:
    """Works in place, and tells `on_change` of each conversion. None if there is no media."""

    def image(field: Field, data: bytes) -> bytes:
        if field.shape:
            stored, change = prepare_shaped(data, field, settings)
        else:
            stored, change = prepare_image(data, settings)
        if change:
            on_change(change)
        return stored

    def audio(field: Field, data: bytes) -> bytes:
        from shardwright.audio import codec  # Late: it loads libsndfile.

        codec.check(data, settings.check == "full", field.sample_rate)
        return data

    def change_for(field: Field) -> Change | None:
        prepare = {"image": image, "audio": audio}.get(field.kind)
        return functools.partial(prepare, field) if prepare else None

    return changing(fields, change_for)
