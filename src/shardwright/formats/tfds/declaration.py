"""`Declaration`: what a TFDS feature says of its values, as plain data that needs no TFDS.

`features_json` reads it from a stored dataset, and `serialized` from TFDS's objects.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

# The names that lead from the top of the features to one of them.
FeaturePath = tuple[str, ...]

STRING = "string"


@dataclasses.dataclass(frozen=True)
class Declaration:
    """One feature, or a part of one.

    Attributes:
      kind: how it is stored. It is "unknown" if only the code of a user's class could say.
      class_name: the last part of the name of its class, such as "BBoxFeature".
      members: the features of a dict.
      element: the feature of a sequence's elements.
      length: that of a sequence, if it is fixed.
      dtype: the name of a NumPy type, or `STRING`.
      encoding: "bytes" or "zlib" if a tensor is stored as its raw bytes.
      class_names: those of a label, if it has any.
      box_format: the order and the unit of a box's coordinates, such as "REL_YXYX".
      holds_files: whether audio is stored as its files, and not as samples.
    """

    kind: Literal["dict", "sequence", "tensor", "text", "label", "image", "audio", "unknown"]
    _: dataclasses.KW_ONLY
    class_name: str = ""
    members: Mapping[str, "Declaration"] = dataclasses.field(default_factory=dict)
    element: "Declaration | None" = None
    length: int | None = None
    shape: tuple[int | None, ...] = ()
    dtype: str = STRING
    encoding: str | None = None
    is_optional: bool = False
    num_classes: int = 0
    class_names: tuple[str, ...] = ()
    is_mask: bool = False
    sample_rate: int | None = None
    box_format: str | None = None
    holds_files: bool = False

    def walk(self, path: FeaturePath = ()) -> Iterator[tuple[FeaturePath, "Declaration"]]:
        """Yields it and then its parts. An element has the path of its sequence."""
        yield path, self
        for name, member in self.members.items():
            yield from member.walk((*path, name))
        if self.element:
            yield from self.element.walk(path)


def sequence_of(element: Declaration, length: int | None = None) -> Declaration:
    return Declaration("sequence", element=element, length=length)
