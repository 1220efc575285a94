"""Checks and converts the media of an example for a build."""

import functools
from collections.abc import Callable, Collection, Sequence

from shardwright.errors import AmbiguousInputError, BadInputError
from shardwright.media import Codec, MediaOptions
from shardwright.media.base import Prepared
from shardwright.media.image import losses
from shardwright.schema import alignment
from shardwright.schema.alignment import GivenImage
from shardwright.schema.field import MEDIA, Example, Field, walk
from shardwright.schema.traversal import Converter, map_leaves


class MediaPreparer:
    """Prepares examples in place. Each thread needs its own.

    Args:
      fields: the features of the examples.
      options: those of the build.
      on_change: is told of each conversion.
      not_coordinates: the features that are known not to refer to places in an image.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        options: MediaOptions,
        on_change: Callable[[str], None],
        not_coordinates: Collection[str] = (),
    ) -> None:
        self._options, self._on_change = options, on_change
        self._others = [
            field
            for field in fields
            if field.kind not in (*MEDIA, "label", "bool") and field.name not in not_coordinates
        ]
        self._prepare_media = map_leaves(fields, self._media_converter)
        self._prepare_masks = map_leaves(fields, self._mask_converter)
        # The images of an example must be compared with each other, so only a single one will do.
        media = [part for part in walk(fields) if part.kind in MEDIA]
        images = [field for field in media if field.kind == "image"]
        is_nested = len(media) > sum(field.kind in MEDIA for field in fields)
        are_apart = len(images) < 2 and not is_nested and not any(f.is_mask for f in images)
        self._codecs = {field.name: field.codec() for field in media} if are_apart else None
        # These describe the current example.
        self._images: list[GivenImage] = []
        self._has_changed = False
        self._mask_count = 0

    def vouch(self, examples: Sequence[Example]) -> list[bool]:
        """Checks many examples at once. Each for which it is False must be prepared by itself."""
        if self._codecs is None:
            return [False] * len(examples)
        vouched = [True] * len(examples)
        for name, codec in self._codecs.items():
            places = [n for n, example in enumerate(examples) if example[name] is not None]
            answers = codec.vouch([examples[n][name] for n in places], self._options)
            for place, answer in zip(places, answers, strict=True):
                vouched[place] &= answer
        return vouched

    def __call__(self, example: Example) -> None:
        self._images, self._has_changed, self._mask_count = [], False, 0
        if self._prepare_media:
            self._prepare_media(example)
        if len(self._images) > 1 and not self._options.allow_loss:
            alignment.check_palettes(self._images)
        if self._has_changed:
            alignment.check_changes(example, self._others, self._images, self._options)
        if self._prepare_masks:
            self._prepare_masks(example)
        self._images = []

    def _media_converter(self, field: Field) -> Converter | None:
        if field.kind not in MEDIA or field.is_mask:
            return None
        return functools.partial(self._prepare, field, field.codec())

    def _mask_converter(self, field: Field) -> Converter | None:
        return functools.partial(self._prepare_mask, field) if field.is_mask else None

    def _prepare(self, field: Field, codec: Codec, data: bytes) -> bytes:
        stored, change = codec.prepare(data, self._options)
        if field.kind == "image":
            self._images.append(GivenImage(field, data))
            self._has_changed |= change is not None
        return self._accept(field, (stored, change))

    def _prepare_mask(self, field: Field, data: bytes) -> bytes:
        """The masks of an example belong to its images in turn, and to RGB ones if it has any."""
        images = [image for image in self._images if image.can_shrink] or self._images
        image = images[self._mask_count % len(images)] if images else None
        self._mask_count += 1
        try:
            prepared = alignment.prepare_mask(field, data, image, self._options)
        except BadInputError as error:
            raise type(error)(f"its {field.name}: {error}") from error
        return self._accept(field, prepared)

    def _accept(self, field: Field, prepared: Prepared) -> bytes:
        stored, change = prepared
        if change:
            refusal = None if self._options.allow_loss else losses.refusal(change)
            if refusal:
                raise AmbiguousInputError(f"its {field.name} {refusal}")
            self._on_change(change)
        return stored
