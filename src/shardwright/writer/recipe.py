"""The first steps of a build from a source: list its inputs, and infer their schema."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from shardwright import storage
from shardwright.errors import BadInputError, BuildError, ShardwrightError, UsageError, blame
from shardwright.formats.manifest import Skipped
from shardwright.formats.settings import Settings
from shardwright.schema.classes import class_names
from shardwright.schema.field import Field
from shardwright.sources.base import InferredLoader, Item, Listing, Loader, Processing, Source
from shardwright.storage import checksums
from shardwright.storage.input_file import FileRange, describe, locate
from shardwright.util import concurrency, spilling
from shardwright.util.terminal import one_line
from shardwright.writer.ledger import Origin

SKIP_HINT = "Fix or remove it, or pass --on-error skip to skip and record bad inputs."
_MAX_NAMED = 10

# Returns the TFDS features that a builder declares, by name.
Features = Callable[[Listing], Mapping[str, Any]]


class StateWatch(Protocol):
    """Finds out whether the user's code carries anything from one item to the next."""

    def start(self) -> None:
        """Is called before each task loads an item."""

    def keeps_state(self) -> bool:
        """Is called after each task. It is False only if the code has provably changed nothing."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that turns an item into stored bytes. It is sent to the workers."""

    root: str
    loader: Loader
    processing: Processing
    fields: tuple[Field, ...]
    settings: Settings
    # Those that the source lists, if an update keeps other numbers for their classes.
    listed_fields: tuple[Field, ...] | None = None
    watch: StateWatch | None = None  # Unless the code is ours, or is declared to be stateless.

    @property
    def loaded_fields(self) -> tuple[Field, ...]:
        return self.listed_fields or self.fields

    def origin(self, listing: Listing, code: Sequence[str]) -> Origin:
        """Returns what the ledger keeps of it, since the manifest has only its fingerprint."""
        reading = self.loader.reading() if isinstance(self.loader, InferredLoader) else None
        origin = Origin(
            code=code,
            source=dict(listing.settings),
            classes=class_names(self.fields),
            reading=reading,
            revision=self.processing.revision or None,
        )
        return Origin.from_dict(json.loads(json.dumps(origin.to_dict())))  # As it will be read.

    def input_maker(self) -> Callable[[Item], Item]:
        """Returns what turns an item into the input that the ledger knows it as."""
        loader = self.loader
        return loader.as_input if isinstance(loader, InferredLoader) else lambda item: item

    def digest(self, origin: Origin) -> str:
        # After a failure, a rerun that skips bad inputs can keep the finished shards.
        settings = {**self.settings.recorded(), "on_error": "fail"}
        fields = [field.to_dict() for field in self.fields]
        return checksums.digest([settings, fields, origin.source, origin.code])


def list_inputs(source: Source, features: Features) -> tuple[Listing, dict[str, Any]]:
    """Runs the builder's code that must run on the launcher. Returns the declared features too."""
    try:
        listing = _with_versions(source.root, source.list())
        return listing, dict(features(listing).items())
    except BadInputError as error:
        raise BuildError(f"{source.root}: {error}") from error
    except (ShardwrightError, OSError):
        raise
    except (Exception, SystemExit) as error:
        raise blame(f"Listing {source.root}", error) from error


def _with_versions(root: str, listing: Listing) -> Listing:
    """Ties the byte ranges that a builder made by hand to the present version of their files."""
    ranges = (file for item in listing.items for file in item.files)
    paths = list({file.path for file in ranges if file.version is None and file.offset is not None})
    if not paths:
        return listing

    def look_up(path: str) -> int | None:
        try:
            return storage.get_filesystem(path).version(path)
        except FileNotFoundError:
            return None  # The worker that reads it reports it with the item's name.

    requests = storage.get_filesystem(root).parallel_requests
    found = concurrency.prefetched(look_up, (locate(root, path) for path in paths), requests)
    versions = dict(zip(paths, found, strict=True))

    def tied(file: FileRange) -> FileRange:
        return file._replace(version=file.version or versions.get(file.path))

    items = (item._replace(files=tuple(map(tied, item.files))) for item in listing.items)
    return dataclasses.replace(listing, items=spilling.derive(listing.items, items))


def infer_schema(listing: Listing, declared: Mapping[str, Any]) -> tuple[Field, ...]:
    """Returns the fields of the declared features, followed by those that the source inferred."""
    from shardwright.formats.tfds.features import to_fields  # Late: workers need no TFDS.

    fields = (*to_fields(declared), *listing.fields)
    if listing.items and not fields:
        raise UsageError("The builder has no features; give them as FEATURES")
    return fields


def accept_rejected(root: str, listing: Listing, settings: Settings) -> list[Skipped]:
    """Returns the inputs that the listing rejected, if the build may continue without them."""
    # The sort is by source alone, so that the rows of one file stay in their order.
    rejected = sorted((Skipped(*each) for each in listing.rejected), key=lambda each: each.source)
    if rejected and (settings.on_error != "skip" or not listing.items):
        lines = [one_line(f"{describe(root, path)}: {why}") for path, why in rejected[:_MAX_NAMED]]
        if len(rejected) > _MAX_NAMED:
            lines.append(f"... and {len(rejected) - _MAX_NAMED:,} more")
        lines.append(SKIP_HINT if listing.items else "That leaves nothing to build.")
        raise BuildError("\n".join(lines))
    if not listing.items:
        raise BuildError(f"The builder found no inputs in {root}")
    return rejected
