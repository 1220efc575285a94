"""Moves an example's boxes and masks along with the crop and the flip of its image."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import BadInputError, UsageError
from shardwright.media.image.jpeg import Box
from shardwright.schema.field import Example, Field
from shardwright.schema.geometry import innermost, leaves, rank
from shardwright.util.options import check_choice

# These are the values of TFDS's `BBoxFormat`. Those with REL are fractions, and the others pixels.
BOX_FORMATS = ("REL_YXYX", "REL_XYXY", "YXYX", "XYXY", "XYWH")


class Placement(NamedTuple):
    """Says which part of a stored image an output image shows."""

    box: Box
    stored_size: tuple[int, int]  # The width and the height, as is `new_size`.
    new_size: tuple[int, int]
    flip: bool

    def box_in(self, width: int, height: int) -> Box:
        """Returns the same part of an image that may have another size."""
        across, down = width / self.stored_size[0], height / self.stored_size[1]
        left = min(round(self.box.left * across), width - 1)
        top = min(round(self.box.top * down), height - 1)
        right, bottom = round(self.box.right * across), round(self.box.bottom * down)
        return Box(left, top, max(right, left + 1), max(bottom, top + 1))

    def move_boxes(self, boxes: np.ndarray, box_format: str) -> np.ndarray:
        """Takes and returns rows of 4. A box is clipped to the crop, or is zeros if it left it."""
        is_relative = box_format.startswith("REL_")
        order = [1, 0, 3, 2] if box_format.endswith("YXYX") else [0, 1, 2, 3]
        corners = boxes[:, order].reshape(-1, 2, 2) * (self.stored_size if is_relative else 1)
        if box_format == "XYWH":
            corners[:, 1] += corners[:, 0]
        low, high = np.reshape(self.box, (2, 2))
        corners = (corners - low) / (high - low)
        # A box that has no area, such as a point, stays if it lies in the crop.
        had_area = corners[:, 1] > corners[:, 0]
        is_outside = ((corners[:, 1] < 0) | (corners[:, 0] > 1)).any(axis=1)
        corners = corners.clip(0, 1)
        is_outside |= (had_area & (corners[:, 1] - corners[:, 0] < 1e-6)).any(axis=1)
        if self.flip:
            corners[:, :, 0] = 1 - corners[:, ::-1, 0]
        if box_format == "XYWH":
            corners[:, 1] -= corners[:, 0]
        corners[is_outside] = 0
        return (corners * (1 if is_relative else self.new_size)).reshape(-1, 4)[:, order]

    def move_mask(self, mask: np.ndarray) -> np.ndarray:
        """Takes the value under the middle of each new pixel, so no class is invented."""
        rows = self._nearest(1, mask.shape[0])
        columns = self._nearest(0, mask.shape[1])
        return mask.take(rows, axis=0).take(columns[::-1] if self.flip else columns, axis=1)

    def _nearest(self, axis: int, length: int) -> np.ndarray:
        low, high, count = self.box[axis], self.box[axis + 2], self.new_size[axis]
        middles = low + (np.arange(count) + 0.5) * (high - low) / count
        return (middles * (length / self.stored_size[axis])).astype(np.intp)


class Annotations:
    """The features that move. Each is named by a path, such as "objects/bbox".

    Args:
      fields: the features of an example, without the images that are cropped.
      boxes: the format of each feature of boxes.
      masks: the images that are resized by nearest neighbor.
    """

    def __init__(
        self, fields: Sequence[Field], boxes: Mapping[str, str], masks: Collection[str]
    ) -> None:
        parts = dict(leaves(fields))
        for path, box_format in boxes.items():
            check_choice(f"The format of the boxes {path!r}", box_format, BOX_FORMATS)
            if path not in parts or not _can_hold_boxes(parts[path]):
                suitable = [name for name, part in parts.items() if _can_hold_boxes(part)]
                raise UsageError(f"boxes must name some of {suitable}; got {path!r}")
        for path in masks:
            if path not in parts or innermost(parts[path]).kind != "image":
                suitable = [name for name, part in parts.items() if innermost(part).kind == "image"]
                raise UsageError(f"masks must name some of {suitable}; got {path!r}")
        self._boxes = boxes
        self.paths = (*boxes, *masks)
        self.fields = [field for field in fields if self._moves(field, field.name)]
        # A plain list of boxes may run parallel to another list, and must then keep its length.
        self._has_parallel_lists = sum(self._is_series(*part) for part in parts.items()) > 1

    def move(self, example: Example, place: Placement) -> Example:
        """Returns the moved values of `fields`, given an example as users get it."""
        return self._moved_parts(self.fields, example, place, "")

    def _moved_parts(
        self, fields: Sequence[Field], record: Example, place: Placement, prefix: str
    ) -> Example:
        return {
            field.name: self._moved(field, record[field.name], place, prefix + field.name)
            for field in fields
            if self._moves(field, prefix + field.name)
        }

    def _moved(self, field: Field, value: Any, place: Placement, path: str) -> Any:
        if value is None:
            return None
        if field.kind == "record":
            return {**value, **self._moved_parts(field.children, value, place, f"{path}/")}
        if field.kind == "image":
            pixels = value if isinstance(value, np.ndarray) else field.codec().decode(bytes(value))
            return place.move_mask(pixels)
        if field.kind == "list" and (path not in self._boxes or rank(field) > 1):
            moved = [self._moved(field.element, each, place, path) for each in value]
            if field.element.kind != "record" and self._has_parallel_lists:
                return moved
            return [each for each in moved if not self._has_left(field.element, each, path)]
        return self._moved_boxes(value, place, path)

    def _moved_boxes(self, value: Any, place: Placement, path: str) -> Any:
        boxes = np.array(value, np.float64)
        if boxes.size and boxes.shape[-1] != 4:
            raise BadInputError(f"its {path} has {boxes.shape[-1]} numbers, and a box has 4")
        moved = place.move_boxes(boxes.reshape(-1, 4), self._boxes[path]).reshape(boxes.shape)
        if moved.ndim == 2 and not self._has_parallel_lists:
            moved = moved[moved.any(axis=1)]
        return moved.astype(np.float32) if isinstance(value, np.ndarray) else moved.tolist()

    def _has_left(self, field: Field, value: Any, path: str) -> bool:
        """Whether a moved object had boxes, and all of them are outside the crop."""
        are_inside = [any(box) for box in self._own_boxes(field, value, path)]
        return bool(are_inside) and not any(are_inside)

    def _own_boxes(self, field: Field, value: Any, path: str) -> Iterator[Any]:
        """Yields the boxes of one object, without those in its lists of parts."""
        if value is None:
            return
        if field.kind == "record":
            for child in field.children:
                yield from self._own_boxes(child, value[child.name], f"{path}/{child.name}")
        elif path in self._boxes and rank(field) == 1 and len(value):
            yield value

    def _moves(self, field: Field, path: str) -> bool:
        if innermost(field).kind == "record":
            return any(each.startswith(f"{path}/") for each in self.paths)
        return path in self.paths

    def _is_series(self, path: str, field: Field) -> bool:
        return rank(field) > (1 if path in self._boxes else 0)


def _can_hold_boxes(field: Field) -> bool:
    return rank(field) > 0 and innermost(field).kind in ("int", "float", "double", "tensor")
