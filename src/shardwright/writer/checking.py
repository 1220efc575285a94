"""Checks the examples that a source gave, and records what came of each input.

It takes a *part* at a time: what consecutive items gave, up to a bounded size.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from shardwright.errors import (
    AmbiguousInputError,
    BadInputError,
    BuildError,
    ShardwrightError,
    UsageError,
    blame,
    blaming,
)
from shardwright.formats.base import Record
from shardwright.formats.manifest import Skipped
from shardwright.schema.field import MEDIA, Example, walk
from shardwright.schema.traversal import BadElementError, check_size, make_sizer
from shardwright.sources.base import Item
from shardwright.storage.input_file import InputFile
from shardwright.util.terminal import one_line
from shardwright.writer import ledger
from shardwright.writer.monitor import Activity, one_of
from shardwright.writer.recipe import SKIP_HINT, Recipe

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.schema.preparation import MediaPreparer

# Fewer or larger examples than these are written faster as they are than as a stored batch.
_MIN_BATCH_ROWS, _MAX_ROW_BYTES = 32, 16 << 10
_MIN_JOINED_BATCHES = 4


@dataclasses.dataclass(slots=True)
class Input:
    """An item, and what has come of it so far."""

    item: Item
    files: list[InputFile]
    position: int  # In the shard.
    name: str  # For messages.
    size: int
    examples: int = 0
    reasons: list[str] = dataclasses.field(default_factory=list)  # Why examples were skipped.
    causes: list[str] = dataclasses.field(default_factory=list)  # Why media was converted.
    file_checksums: Sequence[int] = ()


class Given(NamedTuple):
    """An example whose media is not checked yet, a stored batch, or the reason for a gap."""

    value: "Example | pa.RecordBatch | BadInputError"
    source: Input
    number: int  # It counts the item's examples from 1.
    size: int = 0  # The least that an example takes in a shard.


@dataclasses.dataclass
class Part:
    """What a source gave for consecutive items, and those of the items that ended meanwhile."""

    given: list[Given] = dataclasses.field(default_factory=list)
    ended: list[Input] = dataclasses.field(default_factory=list)
    memory: int = 0


@dataclasses.dataclass
class Outcome:
    """What happened to the inputs of some consecutive items."""

    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    converted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    file_checksums: list[int] = dataclasses.field(default_factory=list)
    entries: ledger.Entries = dataclasses.field(default_factory=ledger.Entries)

    def extend(self, later: "Outcome") -> None:
        self.skipped += later.skipped
        self.converted.update(later.converted)
        self.file_checksums += later.file_checksums
        self.entries.extend(later.entries)


class Checked(NamedTuple):
    """A part that is ready to be written."""

    records: collections.deque[Record]
    outcome: Outcome
    done: int  # In the units of `Task.size`.
    memory: int


class PartChecker:
    """Checks one part after another. `has_batches` says that the source gives stored batches."""

    def __init__(self, recipe: Recipe, activity: Activity, has_batches: bool) -> None:
        self._recipe, self._activity, self._has_batches = recipe, activity, has_batches
        self._changes: list[str] = []  # Why the media of the current example was converted.
        self._preparer = _media_preparer(recipe, self._changes.append)
        self._size_of = make_sizer(recipe.loaded_fields)
        self._as_input = recipe.input_maker()

    def check(self, part: Part) -> Checked:
        """Checks and converts the media of a part, and records what came of its inputs."""
        preparer, changes = self._preparer, self._changes
        records: list[Record] = []
        outcome, size = Outcome(), 0
        vouched = self._vouch(part, preparer)
        for given in part.given:
            value, source = given.value, given.source
            if isinstance(value, dict):
                changes.clear()
                value = self._complete(given, None if next(vouched) else preparer)
            if isinstance(value, BadInputError):
                outcome.skipped.append(self._skip(source, str(value)))
                continue
            records.append(value)
            size += given.size
            source.examples += 1 if isinstance(value, dict) else len(value)
            if changes and isinstance(value, dict):
                outcome.converted.update(changes)
                source.causes += changes
        part.given.clear()
        outcome.entries.extend(map(self._entry, part.ended))
        outcome.file_checksums = [crc for source in part.ended for crc in source.file_checksums]
        done = sum(source.item.count for source in part.ended)
        return Checked(collections.deque(self._batched(records, size)), outcome, done, part.memory)

    def _vouch(self, part: Part, preparer: "MediaPreparer | None") -> Iterator[bool]:
        """Says of each example whether one check of all has found its media fit to store."""
        if not preparer:
            return itertools.repeat(True)
        examples = [given.value for given in part.given if isinstance(given.value, dict)]
        if not examples:
            return iter(())
        sources = {given.source.position: given.source.name for given in part.given}
        names = list(sources.values())
        with self._activity.in_batch(min(sources), names), blaming(one_line(one_of(names))):
            return iter(preparer.vouch(examples))

    def _complete(self, given: Given, preparer: "MediaPreparer | None") -> Example | BadInputError:
        """Returns an example in its stored form, or why it has none."""
        example: Any = given.value
        source, size, finalize = given.source, given.size, self._recipe.processing.finalize
        try:
            if preparer:
                self._activity.start(source.position, source.name)
                self._prepare(example, preparer)
                self._activity.finish(source.position)
                size = self._size_of(example)
            check_size(size)
            if finalize:
                finalize(example)
        except BadInputError as error:
            self._activity.finish(source.position)
            return numbered(error, source, given.number)
        except (BuildError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise failure(source, error) from error
        return example

    def _prepare(self, example: Example, preparer: "MediaPreparer") -> None:
        try:
            preparer(example)
        except AmbiguousInputError as error:
            name = example.get(self._recipe.processing.filename_feature or "")
            if not isinstance(name, str):
                raise
            raise AmbiguousInputError(f"{name}: {error}") from error
        except BadInputError as error:
            name = example.get(self._recipe.processing.filename_feature or "")
            name = name[error.index] if name and isinstance(error, BadElementError) else name
            raise BadInputError(f"{name}: {error}" if name else str(error)) from error

    def _batched(self, records: list[Record], size: int) -> list[Record]:
        """Joins many small examples in a batch. A source of batches has a reason for its rows."""
        if self._has_batches:
            return _joined_batches(records)
        is_worthwhile = len(records) >= _MIN_BATCH_ROWS and size < len(records) * _MAX_ROW_BYTES
        if not is_worthwhile:
            return records
        # Late: only a batch needs pyarrow.
        from shardwright.formats import row_writers
        from shardwright.schema import batch_rows

        fields = self._recipe.loaded_fields
        if not row_writers.can_write(fields):
            return records
        return [batch_rows.from_examples(cast(list[Example], records), fields)]

    def _entry(self, source: Input) -> ledger.Entry:
        item, known = source.item, self._as_input(source.item)
        return ledger.Entry(
            *ledger.name_of(known),
            ledger.digest_of(known, source.file_checksums),
            item.count,
            source.examples,
            source.reasons,
            source.causes,
            item.key if source.reasons else "",
        )

    def _skip(self, source: Input, reason: str) -> Skipped:
        if self._recipe.settings.on_error != "skip":
            check_unchanged(source.files)
            raise BuildError(f"{one_line(source.name)}: {reason}\n{SKIP_HINT}")
        source.reasons.append(reason)
        return Skipped(source.item.key, reason)


def _joined_batches(records: list[Any]) -> list[Record]:
    """Joins the batches of tiny files, since each costs a step of Python for each column."""
    if len(records) < _MIN_JOINED_BATCHES or any(isinstance(each, dict) for each in records):
        return records
    import pyarrow as pa  # Late: only a batch needs it.

    runs = itertools.groupby(records, lambda batch: batch.schema)
    return [pa.concat_batches(list(run)) for _, run in runs]


def check_unchanged(files: Iterable[InputFile]) -> None:
    """A file that changes while it is open can cause any error, and is then the real cause."""
    for file in {file.path: file for file in files}.values():
        file.check_unchanged()


def numbered(error: BadInputError, source: Input, number: int) -> BadInputError:
    """Says which of an item's examples is bad. Unlike `error`, the result holds on to none."""
    first = source.item.span[0] if source.item.span else 0
    return BadInputError(str(error) if number == 1 else f"example {first + number}: {error}")


def failure(source: Input, error: BaseException) -> Exception:
    if isinstance(error, ShardwrightError):
        kind = UsageError if isinstance(error, UsageError) else BuildError
        name = one_line(source.name)
        return kind(str(error) if str(error).startswith(f"{name}, ") else f"{name}: {error}")
    check_unchanged(source.files)
    return blame(one_line(source.name), error)


def prepares_media(recipe: Recipe) -> bool:
    has_media = any(field.kind in MEDIA for field in walk(recipe.loaded_fields))
    return has_media and recipe.processing.media != "copy"


def _media_preparer(recipe: Recipe, on_change: Callable[[str], None]) -> "MediaPreparer | None":
    """Works in place, and tells `on_change` of each conversion. None if there is nothing to do."""
    fields, processing = recipe.loaded_fields, recipe.processing
    if not prepares_media(recipe):
        return None
    from shardwright.schema.preparation import MediaPreparer  # Late: only media needs it.

    options = recipe.settings.media_options()
    if processing.media == "keep_orientation":
        options = dataclasses.replace(options, keep_orientation=True)
    return MediaPreparer(fields, options, on_change, processing.not_coordinates)
