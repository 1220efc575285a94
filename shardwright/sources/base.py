"""The protocol of a source: it lists small items on the launcher, and loads them on workers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from shardwright.errors import BadInputError
from shardwright.schema.field import Field
from shardwright.storage.input_file import FileRange, InputFile


class Item(NamedTuple):
    """A reference to one example, or to a block of input that holds many."""

    split: str
    key: str  # Orders the item, and names it in errors. Unique in its split, if that is shuffled.
    files: Sequence[FileRange] = ()
    meta: Any = None  # Whatever else `load` needs. It travels as JSON.
    group: str = ""  # Such as the class: each group is spread evenly over the shards.
    # For a block that can be loaded in part: which of its examples, as (start, stop). The source
    # gives them all, the plan may narrow that, and `load` must yield just those.
    span: tuple[int, int] | None = None
    size: int | None = None  # About how many bytes it will store, if not as many as its files have.

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many examples it is known to hold, or else 1."""
        return self.span[1] - self.span[0] if self.span else 1


@dataclasses.dataclass(frozen=True)
class Listing:
    """All that a source found.

    Attributes:
      items: in any order, unless `ordered`.
      class_names: for a builder whose classes come from its input.
      rejected: (source, reason) for each input known to be bad without loading it.
      notes: what the user should know, such as files that were passed over.
      settings: options that change what `load` yields, so that changing one forces a rebuild.
      fields: features that the source inferred. They join the builder's own.
      ordered: store the items in the order given, and do not shuffle them.
      dealt: the source has applied `split_fractions` itself, to the examples within its items.
    """

    items: Sequence[Item]
    class_names: Sequence[str] = ()
    rejected: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    fields: Sequence[Field] = ()
    ordered: bool = False
    dealt: bool = False


class Source(Protocol):
    """Is pickled and sent to the workers, so it should hold little but its root and options.

    It is pickled after `list` has run.
    """

    @property
    def root(self) -> str:
        """The folder or file that the paths of its items start from."""

    def list(self) -> Listing:
        """Runs once, on the launcher."""

    def load(
        self, item: Item, files: Sequence[InputFile]
    ) -> Iterable[Mapping[str, Any] | BadInputError]:
        """Yields the item's examples. Runs on workers, on several threads at once.

        `files` matches `item.files`. Raise BadInputError to give up on the item; yield one to give
        up on a single example of a block.
        """


def input_files(root: str, item: Item) -> list[InputFile]:
    return [InputFile(root, where) for where in item.files]
