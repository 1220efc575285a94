"""Keeps the images of an example aligned with its masks and coordinates, or stops the build."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.errors import AmbiguousInputError
from shardwright.media import MediaOptions
from shardwright.media.base import Prepared
from shardwright.media.image import kinds, masks, pillow
from shardwright.media.image.prepare import Header, read_header, target_size
from shardwright.schema import geometry
from shardwright.schema.field import Example, Field
from shardwright.util.terminal import sample_names

_MAX_MASK_COLORS = 256
_DECLARE_MASK = (
    "Declare it with --mask-column or as a LabeledImage, or pass --allow-loss if it is a picture"
)


class GivenImage(NamedTuple):
    """An image that is no mask, as its source gave it."""

    field: Field
    data: bytes

    @property
    def can_turn(self) -> bool:
        return not self.field.shape or self.field.shape[-1] == 3

    @property
    def can_shrink(self) -> bool:
        return self.can_turn and not self.field.dtype


def check_palettes(images: Sequence[GivenImage]) -> None:
    """Raises if one of an example's images may be a mask, whose indexes would become colors."""
    if len({image.field.name for image in images}) < 2:
        return
    for image in images:
        if image.can_turn and _has_palette(image.data) and _covers_another(image, images):
            raise AmbiguousInputError(
                f"its {image.field.name} has a palette and may be a mask, whose classes would be "
                f"read as colors. {_DECLARE_MASK}"
            )


def check_changes(
    example: Example, others: Sequence[Field], images: Sequence[GivenImage], options: MediaOptions
) -> None:
    """Raises if turning or shrinking an image could part it from the rest of its example.

    Args:
      example: an example in its stored form.
      others: its features that may hold coordinates.
      images: all of its images.
      options: those of the build.
    """
    has_several = len({image.field.name for image in images}) > 1
    if not (others or has_several):
        return
    asks_to_turn = not (options.keep_orientation or options.turn_upright)
    asks_to_shrink = bool(options.short_side or options.quality) and not options.allow_loss
    checked: set[tuple[Field, Header]] = set()  # The frames of a video need only one check.
    for image in images:
        header = read_header(image.data)
        if (image.field, header) in checked:
            continue
        checked.add((image.field, header))
        peers = [each for each in images if each.field.name != image.field.name]
        if asks_to_turn and image.can_turn and header.orientation in pillow.UPRIGHT:
            names = geometry.possible_coordinates(example, others)
            names += [peer.field.name for peer in peers if _is_left_behind(peer, header)]
            if names:
                raise _unknown_orientation(image, header, names)
        if not (asks_to_shrink and image.can_shrink):
            continue
        is_shrunk = target_size(header.size, options) != header.size
        if has_several and (is_shrunk or options.quality) and _could_be_mask(image, peers):
            raise AmbiguousInputError(
                f"its {image.field.name} has one channel or few colors and may be a mask, whose "
                f"classes a JPEG would change. {_DECLARE_MASK}"
            )
        if is_shrunk:
            names = geometry.possible_pixels(example, others, header.size)
            names += [peer.field.name for peer in peers if not peer.can_shrink]
            if names:
                raise AmbiguousInputError(
                    f"--short-side would shrink its {image.field.name} but not its "
                    f"{sample_names(set(names))}, which may refer to its pixels. Omit "
                    "--short-side, or pass --allow-loss to shrink it all the same"
                )


def prepare_mask(
    mask: Field, data: bytes, image: GivenImage | None, options: MediaOptions
) -> Prepared:
    """Prepares a mask, so that it is turned and shrunk as its image is."""
    if image and not image.can_shrink:
        options = dataclasses.replace(options, short_side=None)
    orientation = 1
    if not options.keep_orientation and (not image or image.can_turn):
        orientation = _orientation_of_mask(mask, read_header(data), image, options)
    return masks.prepare_mask(data, mask.codec(), options, orientation)


def _orientation_of_mask(
    mask: Field, own: Header, image: GivenImage | None, options: MediaOptions
) -> int:
    if own.orientation in pillow.UPRIGHT or not image:
        return own.orientation
    header = read_header(image.data)
    if header.orientation not in pillow.UPRIGHT:
        return 1
    # After a quarter turn, its proportions show on which picture the mask was drawn.
    fits_stored = _have_same_proportions(own.size, header.size)
    fits_upright = _have_same_proportions(own.size, header.upright_size)
    if fits_upright and not fits_stored:
        return 1
    if options.turn_upright or (fits_stored and not fits_upright):
        return header.orientation
    raise _unknown_orientation(image, header, [mask.name])


def _have_same_proportions(size: tuple[int, int], other: tuple[int, int]) -> bool:
    return math.isclose(size[0] * other[1], size[1] * other[0], rel_tol=0.02)


def _is_left_behind(peer: GivenImage, turned: Header) -> bool:
    """Whether it could lie on top of an image that is turned, and is not turned alike."""
    if not peer.can_turn:
        return True
    header = read_header(peer.data)
    is_alike = header.orientation == turned.orientation
    return not is_alike and _have_same_proportions(header.size, turned.size)


def _covers_another(image: GivenImage, images: Sequence[GivenImage]) -> bool:
    """Whether it has the proportions of another feature's image, as stored or upright."""
    size = read_header(image.data).size
    headers = (read_header(each.data) for each in images if each.field.name != image.field.name)
    return any(
        _have_same_proportions(size, other)
        for header in headers
        for other in (header.size, header.upright_size)
    )


def _has_palette(data: bytes) -> bool:
    kind = kinds.identify(data)
    return kind != "JPEG" and pillow.open_image(data, kind).mode in ("P", "PA")


def _could_be_mask(image: GivenImage, peers: Sequence[GivenImage]) -> bool:
    kind = kinds.identify(image.data)
    if kind == "JPEG":
        return False
    opened = pillow.open_image(image.data, kind)
    if len(opened.getbands()) == 1:
        return True
    if not _covers_another(image, peers):
        return False
    pillow.load(opened)
    return opened.getcolors(_MAX_MASK_COLORS) is not None


def _unknown_orientation(
    image: GivenImage, header: Header, names: Sequence[str]
) -> AmbiguousInputError:
    return AmbiguousInputError(
        f"its {image.field.name} has the EXIF orientation {header.orientation}, and its "
        f"{sample_names(set(names))} may refer to places in it. Pass --keep-orientation if those "
        "refer to the pixels as the file stores them. Pass --turn-upright if they refer to the "
        "upright picture, or to no place; a declared mask is then turned with its image"
    )
