"""The protocol of a source, which lists small items on the launcher and loads them on workers."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from shardwright.errors import BadInputError, UsageError
from shardwright.schema.field import Example, Field
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.util import spilling

IN_ORDER_NOTE = (
    "The gzipped archives are too large for random access, so the examples keep their order. For a "
    "shuffled dataset, gunzip them."
)

Loaded = Iterable[Mapping[str, Any] | BadInputError]


class StillWorking(Example):
    """A loader yields this in place of an example, to show that a long item is not stuck."""


class Item(NamedTuple):
    """A reference to the input of one example, or to a block of input that holds many.

    Attributes:
      split: the name of the split that its examples go in.
      key: orders the item, and names it in errors. It is unique in a shuffled split.
      files: the files, or byte ranges of files, that it is loaded from.
      meta: whatever else `load` needs. It travels as JSON.
      group: a name such as the class. Each group is spread evenly over the shards.
      span: for a block that can be loaded in part, the (start, stop) of its examples. The plan may
        narrow the span, and `load` must then yield only those examples.
      size: an estimate of its stored bytes, if that differs from the size of its files.
      hint: what follows from the other fields, and saves `load` some work. It travels as JSON.
    """

    split: str
    key: str
    files: Sequence[FileRange] = ()
    meta: Any = None
    group: str = ""
    span: tuple[int, int] | None = None
    size: int | None = None
    hint: Any = None

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of examples that it is known to hold, or else 1."""
        return self.span[1] - self.span[0] if self.span else 1


Expand = Callable[[Item, Sequence[InputFile]], Iterable[tuple[Item, Sequence[InputFile]]]]


@runtime_checkable
class Loader(Protocol):
    """The part of a source that is pickled and sent to the workers."""

    def load(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        """Yields the examples of an item. It runs on workers, on several threads at once.

        `files` matches `item.files`. Raise BadInputError to reject the item, or yield one to
        reject a single example of a block.
        """


@runtime_checkable
class BatchLoader(Loader, Protocol):
    """A loader of tables, whose items are blocks of rows."""

    @property
    def has_batches(self) -> bool:
        """Whether its fields allow `load_batches`, which a build then calls instead of `load`."""

    def load_batches(self, item: Item, files: Sequence[InputFile]) -> Iterable[Any]:
        """Yields what `load` does, or the same rows as the stored batches of `schema.batches`."""

    def prefetch(self, item: Item, files: Sequence[InputFile]) -> None:
        """Prefetches the files that it will read. Items may share one, such as a footer."""


@runtime_checkable
class InferredLoader(Loader, Protocol):
    """A loader that was inferred from all inputs. It tells an update how one affects another."""

    def reading(self) -> Any:
        """Returns what was inferred, besides the fields, that decides the values. It is JSON."""

    def named_labels(self) -> Sequence[str]:
        """Returns the label features whose classes the inputs hold by name, and not by number."""

    def as_input(self, item: Item) -> Item:
        """Returns the item with a `key` and a `meta` that no other input can change."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Processing:
    """What a build does with the examples of a source after they are loaded.

    Attributes:
      media: "convert" checks media and converts it as the settings say. "keep_orientation" does
        the same but never rotates an image. "copy" stores every byte unchecked.
      finalize: completes an example in place, once its media has its stored form.
      filename_feature: the feature that names the file of the example's media, for errors.
      incidental: the features that the search for duplicates ignores.
      not_coordinates: the features that are known not to refer to places in an image.
      revision: a source raises this when a release changes what it stores for an unchanged input.
        An update then writes every shard, so that it mixes no two kinds of example.
      earlier_fault: what an earlier revision stored wrongly, which makes its datasets outdated.
    """

    media: Literal["convert", "keep_orientation", "copy"] = "convert"
    finalize: Callable[[Example], None] | None = None
    filename_feature: str | None = None
    incidental: Sequence[str] = ()
    not_coordinates: Sequence[str] = ()
    revision: int = 0
    earlier_fault: str | None = None


@dataclasses.dataclass(frozen=True)
class Listing:
    """Everything that a source found.

    Attributes:
      items: the items, in any order unless `ordered` is set.
      class_names: the classes, for a builder that takes them from its input.
      rejected: the (source, reason) of each input that is known to be bad without loading it.
      notes: what the user should know, such as which files were skipped.
      settings: the options that change what `load` yields. Changing one forces a rebuild.
      fields: the features that the source inferred. They are added to the builder's own.
      ordered: whether to store the items in the given order, without a shuffle.
      shuffle_seed: if set, the examples within the items are shuffled, by an external sort.
      dealt: whether the source has applied `split_fractions` to the examples within its items.
      loader: what loads the items, if the source has no `load` of its own.
      expand: if each item is a block, this gives the items and the files within one, to load.
      processing: what happens to the loaded examples.
      summary: lines that say what the source inferred. A build prints them before it writes.
    """

    items: Sequence[Item]
    class_names: Sequence[str] = ()
    rejected: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    fields: Sequence[Field] = ()
    ordered: bool = False
    shuffle_seed: int | None = None
    dealt: bool = False
    loader: Loader | None = None
    expand: Expand | None = None
    processing: Processing = dataclasses.field(default_factory=Processing)
    summary: Sequence[str] = ()

    @classmethod
    def of_files(
        cls,
        tree: FileTree,
        items: Iterable[Item],
        rejected: Sequence[tuple[str, str]] = (),
        notes: Sequence[str] = (),
    ) -> "Listing":
        """Makes a listing of items whose files are in `tree`, with the tree's notes.

        If the tree's archives are too large for random access, the items keep their stored order.
        """
        notes = [*tree.notes, *notes]
        items = items if isinstance(items, spilling.SpilledList) else list(items)
        if tree.must_be_read_in_order:
            notes.append(IN_ORDER_NOTE)
            items = sorted(items, key=lambda item: (item.files[0].path, item.files[0].offset or 0))
        return cls(items, (), rejected, notes, ordered=tree.must_be_read_in_order)


class Source(Protocol):
    """Finds the items of a dataset.

    A source that has a `load` is its own `Loader`, and is pickled after `list` has run. If loading
    depends on what `list` infers, such as a schema, the source returns a `Listing.loader` instead.
    """

    @property
    def root(self) -> str:
        """The folder or file that the paths of its items start from."""

    def list(self) -> Listing:
        """Finds the items. It runs once, on the launcher."""


def loader_of(source: Source, listing: Listing) -> Loader:
    """Returns what the workers call."""
    loader = source if isinstance(source, Loader) else listing.loader
    if loader is None:
        raise UsageError(f"The source {type(source).__name__} must define `load(item, files)`")
    return _BlockLoader(loader, listing.expand) if listing.expand else loader


def without_blocks(loader: Loader) -> Loader:
    """Returns the source's own loader, given the result of `loader_of`."""
    return loader.loader if isinstance(loader, _BlockLoader) else loader


@dataclasses.dataclass(frozen=True)
class _BlockLoader:
    """Loads each item within a block as the one example that the plan counted for it."""

    loader: Loader
    expand: Expand

    def load(self, item: Item, files: Sequence[InputFile]) -> Loaded:
        for member, its_files in self.expand(item, files):
            try:
                found = list(self.loader.load(member, its_files))
            except BadInputError as error:
                found = [error]
            for each in found:
                is_bad = isinstance(each, BadInputError)
                yield BadInputError(f"{member.key}: {each}") if is_bad else each


def input_files(root: str, item: Item) -> list[InputFile]:
    return [InputFile(root, where) for where in item.files]


def load_all(source: Source, listing: Listing) -> Iterator[Mapping[str, Any] | BadInputError]:
    """Loads every item on this thread, as a build would load it."""
    loader = loader_of(source, listing)
    for item in listing.items:
        loaded = loader.load(item, input_files(source.root, item))
        yield from (each for each in loaded if not isinstance(each, StillWorking))
