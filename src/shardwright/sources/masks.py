"""Chooses the type of the masks that a table names, since a column does not say it."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterator

from shardwright.errors import BadInputError
from shardwright.schema.field import Example, Field, walk
from shardwright.schema.traversal import Converter, map_leaves
from shardwright.sources.base import Listing, Source, input_files, loader_of

_SAMPLE_SIZE = 32


def with_mask_types(source: Source, listing: Listing) -> Listing:
    """Widens each mask feature to the bits and the colors that its first masks have.

    A later mask that needs more is never narrowed: the worker that reads it reports it.
    """
    if not any(field.is_mask for field in walk(listing.fields)):
        return listing
    from shardwright.media.image import masks  # Late: it loads OpenCV.

    found: dict[Field, list[masks.MaskType]] = {}

    def observe(field: Field, data: bytes) -> bytes:
        with contextlib.suppress(BadInputError):  # The worker will report it.
            found.setdefault(field, []).append(masks.mask_type(data))
        return data

    def observer(field: Field) -> Converter | None:
        return functools.partial(observe, field) if field.is_mask else None

    def widened(field: Field) -> Field:
        types = found.get(field)
        if not types:
            return field.replace(children=tuple(map(widened, field.children)))
        if field.dtype or any(each.is_16_bit for each in types):
            return field.replace(dtype="uint16")
        return field.replace(shape=(None, None, max(each.channels for each in types)))

    observe_example = map_leaves(listing.fields, observer)
    assert observe_example, "there is a mask"
    absent = dict.fromkeys(field.name for field in listing.fields)
    for example in itertools.islice(_first_examples(source, listing), _SAMPLE_SIZE):
        observe_example({**absent, **example})
    return dataclasses.replace(listing, fields=[widened(field) for field in listing.fields])


def _first_examples(source: Source, listing: Listing) -> Iterator[Example]:
    loader = loader_of(source, listing)
    # The order in which a folder was listed must not decide the type.
    for item in heapq.nsmallest(_SAMPLE_SIZE, listing.items, key=lambda item: item.key):
        with contextlib.suppress(BadInputError):  # The worker will report it.
            loaded = loader.load(item, input_files(source.root, item))
            yield from (example for example in loaded if isinstance(example, dict))
