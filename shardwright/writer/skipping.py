"""What a build may leave out."""

import json
from collections.abc import Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats.manifest import Manifest, Skipped
from shardwright.settings import Settings
from shardwright.sources.base import Listing
from shardwright.storage.input_file import describe
from shardwright.writer import failures
from shardwright.writer.workspace import Workspace

_MAX_NAMED = 10


def accept_rejected(root: str, listing: Listing, settings: Settings) -> list[Skipped]:
    """The inputs that the listing found bad, if the build may go on without them."""
    # By source alone, so that the rows of one file stay in their order.
    rejected = sorted((Skipped(*each) for each in listing.rejected), key=lambda each: each.source)
    if rejected and (settings.on_error != "skip" or not listing.items):
        hint = failures.SKIP_HINT if listing.items else "That leaves nothing to build."
        raise BuildError("\n".join([*_some(root, rejected), hint]))
    if not listing.items:
        raise BuildError(f"The builder found no inputs in {root}")
    return rejected


def require_few(dataset: Manifest, settings: Settings, workspace: Workspace | None) -> None:
    """A skipped input counts as one example. The list goes in `workspace`, if one is given."""
    count = len(dataset.skipped)
    share = count / (count + sum(shard.examples for shard in dataset.shards))
    if settings.max_skipped is None or share <= settings.max_skipped:
        return
    path = "manifest.json"
    if workspace:
        path = workspace.path("run", "skipped.json")
        storage.write(
            path, json.dumps([each._asdict() for each in dataset.skipped], indent=1).encode()
        )
    first = dataset.skipped[0]
    raise BuildError(
        f"{count:,} inputs are bad, which is {share:.1%}, and --max-skipped allows "
        f"{settings.max_skipped:.1%}. {path} lists them; the first is {': '.join(first)}"
    )


def _some(root: str, rejected: Sequence[Skipped]) -> list[str]:
    lines = [f"{describe(root, path)}: {why}" for path, why in rejected[:_MAX_NAMED]]
    more = len(rejected) - len(lines)
    return [*lines, f"... and {more:,} more"] if more else lines
