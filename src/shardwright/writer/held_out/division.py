"""Applies a dataset's pins to its plan, and checks its splits before the commit."""

import collections
import dataclasses
import json
import posixpath
from collections.abc import Mapping, Sequence

import numpy as np

from shardwright import storage
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.formats.settings import Settings
from shardwright.media import MediaOptions
from shardwright.schema.field import MEDIA, Field, walk
from shardwright.schema.splits import DEFAULT_SPLIT, Fractions
from shardwright.sources.base import InferredLoader, Item, Listing, Loader
from shardwright.util import spilling
from shardwright.util.terminal import sample_names
from shardwright.writer.held_out import rows
from shardwright.writer.held_out.written import NOTHING, Member, Placed, Written
from shardwright.writer.ledger import Ledger
from shardwright.writer.workspace import Workspace

# The split of each input that is not where its hash would put it, by its key in the ledger.
Pins = Mapping[str, str]

_PINS = "pins", "pins.json"
_MAX_NAMED = 5
_ANEW = (
    "To divide the examples anew, delete the dataset or choose another --name, and do not test an "
    "earlier model on the result."
)
_WAY_ON_FOR_TABLES = (
    "By default the whole row is hashed. Pass --overwrite, without --update, and --split-key with "
    "a column that identifies a row, such as its id. That divides the rows anew, once, so do not "
    "test an earlier model on the result. Corrections then move no row."
)
_WAY_ON_FOR_TARS = (
    "Tar files that are read in order are divided by whole blocks, and --split-key cannot apply to "
    "those. Build without --tar-order, and with --overwrite in place of --update: each stored "
    "example then keeps its split, and equal files share one. Or put new examples in new tar "
    "files, and leave the others as they were."
)


class MisplacedError(BuildError):
    """A commit has stopped, and has left the pins with which the next plan will pass."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Division:
    """How a build divides its source by fractions. It travels to the commit.

    Attributes:
      fractions: the setting `split_fractions`.
      earlier: the folder of the dataset that the build replaces or updates, if there is one.
      pins: those that the plan follows.
      has_media: whether a fingerprint covers only media, and so survives a correction.
      has_files: whether the items are loaded from files.
      has_blocks: whether any item is a block.
      is_table: whether the source has the option `split_key`.
      is_tar: whether the blocks are those of tar files.
    """

    fractions: str
    earlier: str
    pins: Pins = dataclasses.field(default_factory=dict)
    has_media: bool
    has_files: bool
    has_blocks: bool
    is_table: bool
    is_tar: bool

    @classmethod
    def of(
        cls,
        listing: Listing,
        fields: Sequence[Field],
        settings: Settings,
        target: str,
        earlier: str,
    ) -> "Division | None":
        """Returns None if there are no fractions, or if they hash a key that was declared."""
        is_table = "split_key" in listing.settings
        is_keyed = listing.dealt and (not is_table or listing.settings["split_key"])
        if not settings.split_fractions or is_keyed:
            return None
        division = cls(
            fractions=settings.split_fractions,
            earlier=earlier,
            has_media=any(field.kind in MEDIA for field in walk(fields)),
            has_files=any(item.files for item in listing.items),
            has_blocks=any(item.span for item in listing.items),
            is_table=is_table,
            is_tar=listing.expand is not None,
        )
        # A pin still holds under other fractions, since the hash of the file's present name differs
        # from the one that first placed it.
        stored = division._stored(has_any_fractions=True)
        found = (stored and stored.origin.pins) or {}
        pins = {key: split for key, split in found.items() if split in division.names}
        return dataclasses.replace(division, pins=pins | division.requested(target).pins)

    @property
    def names(self) -> tuple[str, ...]:
        return Fractions.parse(self.fractions).names

    def apply(self, items: Sequence[Item], loader: Loader) -> Sequence[Item]:
        """Moves each pinned item to its split."""
        if not self.pins:
            return items
        names = self.names
        as_input = loader.as_input if isinstance(loader, InferredLoader) else lambda item: item

        def pinned(item: Item) -> Item:
            if item.span or item.split not in names:
                return item
            return item._replace(split=self.pins.get(as_input(item).key, item.split))

        moved = spilling.derive(items, map(pinned, items))
        empty = set(names) - {item.split for item in moved}
        if empty:
            raise BuildError(
                f"Split {min(empty)} is empty: there are too few different inputs for its "
                f"fraction, since equal ones share a split, as {sample_names(self.pins)} now do"
            )
        return moved

    def requested(self, target: str) -> "Request":
        """Returns what a commit that stopped has left in the workspace for the next plan."""
        try:
            request = Request(**json.loads(storage.read(Workspace(target).path(*_PINS))))
        except (FileNotFoundError, NotADirectoryError):
            return Request(self.fractions)
        return request if request.fractions == self.fractions else Request(self.fractions)

    def can_plan_again(self, target: str) -> bool:
        """Whether the commit has asked for other pins, which this process can build with."""
        request = self.requested(target)
        return not request.keeps_state and not request.pins.items() <= self.pins.items()

    def check(self, dataset: Manifest, workspace: Workspace) -> None:
        """Raises if the staged dataset moves a stored example, or parts equal inputs."""
        stored = self._stored()
        found = dataset.statistics["duplicates"]
        if not stored and not (found and found["across"]):
            return
        ledger = Ledger.find(workspace.output, dataset)
        if not ledger:
            raise BuildError(f"The ledger in {workspace.output} is damaged; run the build again")
        staged = Written(workspace.output, dataset, ledger, self.names)
        if self.has_blocks:
            self._check_blocks(stored, staged)
            return
        wanted = self._pins_by_content(stored, staged) if self.has_media or self.has_files else {}
        if stored:
            wanted = self._pins_by_name(stored, staged) | wanted
        if not wanted:
            return
        keeps_state = bool(ledger.origin.keeps_state)
        request = Request(self.fractions, {**self.pins, **wanted}, keeps_state)
        if request.pins == self.pins:
            raise self._refusal(f"{sample_names(wanted)} would change split")
        storage.write(workspace.path(*_PINS), json.dumps(vars(request)).encode())
        raise MisplacedError(
            f"The hash gives these inputs another split than the stored or equal ones have: "
            f"{sample_names(wanted)}. Run the same command again, which puts them in that split."
        )

    def _stored(self, has_any_fractions: bool = False) -> Written | None:
        """Returns the earlier dataset, unless the user has asked for another division."""
        try:
            dataset = manifest.find(self.earlier)
        except DatasetError:  # Only an overwrite goes on, and it replaces the damage.
            return None
        fractions = dataset and dataset.settings.get("split_fractions")
        if not dataset or not fractions or not (has_any_fractions or fractions == self.fractions):
            return None
        stored = Written(self.earlier, dataset, Ledger.find(self.earlier, dataset), self.names)
        return None if (stored.origin.source or {}).get("split_key") else stored

    def _pins_by_content(self, stored: Written | None, staged: Written) -> dict[str, str]:
        """An input goes where its content is stored, or else with the first of its equals."""
        names, inputs = self.names, staged.inputs()
        held = stored.inputs() if stored else NOTHING
        is_stored = np.isin(inputs.fingerprints, held.fingerprints)
        is_astray = is_stored & ~inputs.has_equal_in_same_split(held)
        is_parted = ~is_stored & inputs.has_equal_in_other_split(inputs)
        doubtful = inputs.where(is_astray | is_parted)
        groups = staged.groups(doubtful)
        pins = _pins_within_leaks(stored, held, staged, inputs) if stored else {}
        held = held.where(np.isin(held.fingerprints, doubtful.fingerprints))
        homes: dict[int, str] = {}
        for fingerprint, split in zip(held.fingerprints.tolist(), held.splits, strict=True):
            if homes.get(fingerprint, DEFAULT_SPLIT) == DEFAULT_SPLIT:
                homes[fingerprint] = names[split]

        def precedence(member: Member) -> tuple[bool, int, str]:
            """A copy has the longer name."""
            return member.key not in self.pins, len(member.key), member.key

        for fingerprint, members in groups.items():
            home = homes.get(fingerprint, min(members, key=precedence).split)
            pins.update({key: home for key, split in members if split != home})
        return pins

    def _pins_by_name(self, stored: Written, staged: Written) -> dict[str, str]:
        """Follows a file to another folder by its name, where its fingerprint cannot."""
        before, after = _splits_by_key(stored), _splits_by_key(staged)
        lost, new = before.keys() - after.keys(), after.keys() - before.keys()
        knows_content = self.has_media and _are_comparable(stored, staged)
        if knows_content and lost and new:
            lost &= _keys_of_other_content(stored, staged)
            new &= _keys_of_other_content(staged, stored)
        gone = collections.defaultdict(set)
        for key in lost:
            gone[posixpath.basename(key)].add(before[key])
        names = set(map(posixpath.basename, new))
        are_renamed = names - gone.keys() and gone.keys() - names
        if are_renamed and self.has_media and not _is_converted_alike(stored, staged):
            raise self._refusal(
                "files have come and gone, and with other media options a renamed one cannot be "
                "recognised",
                "Run --update with the stored options first. ",
            )
        pins = {}
        for key in sorted(new):
            homes = gone.get(posixpath.basename(key), {after[key]})
            if len(homes) > 1 and knows_content:
                continue  # A name that many folders use says nothing of a file with new content.
            if len(homes) > 1:
                raise self._refusal(
                    f"{key} may be any of several stored inputs of that name, which are in "
                    f"{' and '.join(sorted(homes))}",
                    "Rename one folder at a time, with an update after each. ",
                )
            if after[key] not in homes:
                [pins[key]] = homes
        return pins

    def _check_blocks(self, stored: Written | None, staged: Written) -> None:
        if stored:
            before, after = _digests(stored), _digests(staged)
            if (before - after or not stored.ledger) and after - before:
                self._require_no_move(stored, staged)
        if self.is_tar or self.has_media:
            self._require_no_new_leak(stored, staged)

    def _require_no_move(self, stored: Written, staged: Written) -> None:
        if self.has_media and not _are_comparable(stored, staged):
            raise self._refusal("its inputs have changed, so stored examples could change split")
        if self.is_table and not self.has_media:
            try:
                move = rows.find_move(stored, staged)
            except DatasetError as error:
                raise self._refusal(f"its rows cannot be compared ({error})") from error
        else:
            move = rows.first_move(stored.examples(), staged.examples())
        if move:
            key = stored.keys_at([move.stored]).get(move.stored)
            origin = f", from {key}," if key and not stored.is_shuffled else ""
            raise self._refusal(
                f"the example {_place(stored, move.stored)}{origin} would move to "
                f"{self.names[staged.splits[move.staged]]}"
            )

    def _require_no_new_leak(self, stored: Written | None, staged: Written) -> None:
        examples = staged.examples()
        parted = examples.where(examples.has_equal_in_other_split(examples))
        new = parted.where(
            ~parted.has_equal_in_same_split(stored.examples() if stored else NOTHING)
        )
        if not len(new.positions):
            return
        lines = ["Equal files would be in different splits:"]
        for fingerprint in np.unique(new.fingerprints)[:_MAX_NAMED]:
            equal = parted.where(parted.fingerprints == fingerprint)
            _, firsts = np.unique(equal.splits, return_index=True)
            positions = equal.positions[firsts].tolist()
            lines.append("  " + " = ".join(_file_at(staged, each) for each in positions))
        lines.append("Remove the copies.")
        if self.is_table:
            lines.append("Or pass --split-key with a column in which they agree.")
        elif self.is_tar:
            lines.append(_WAY_ON_FOR_TARS)
        raise BuildError("\n".join(lines))

    def _refusal(self, why: str, way_on: str = "") -> BuildError:
        if self.is_table:
            way_on = _WAY_ON_FOR_TABLES
        elif self.is_tar:
            way_on = f"{_WAY_ON_FOR_TARS} {_ANEW}"
        else:
            way_on += f"This builder has no --split-key, and hashes the keys of its items. {_ANEW}"
        return BuildError(f"{self.earlier} is left as it is, since {why}. {way_on}")


@dataclasses.dataclass(frozen=True)
class Request:
    """The pins that a commit wants.

    Attributes:
      keeps_state: whether the builder's code has changed its state, so that it needs a new process.
    """

    fractions: str
    pins: dict[str, str] = dataclasses.field(default_factory=dict)
    keeps_state: bool = False


def _pins_within_leaks(
    stored: Written, held: Placed, staged: Written, inputs: Placed
) -> dict[str, str]:
    """Where equal files are already stored in two splits, a renamed one takes its old place."""
    leaked = held.where(held.has_equal_in_other_split(held))
    before = stored.groups(leaked)
    after = staged.groups(inputs.where(np.isin(inputs.fingerprints, leaked.fingerprints)))

    def only_in(members: Sequence[Member], others: Sequence[Member]) -> list[Member]:
        keys = {member.key for member in others}
        lone = (member for member in members if member.key not in keys)
        return sorted(lone, key=lambda member: (posixpath.basename(member.key), member.key))

    pins = {}
    for fingerprint, old in before.items():
        new = after.get(fingerprint, [])
        for gone, come in zip(only_in(old, new), only_in(new, old), strict=False):
            if come.split != gone.split:
                pins[come.key] = gone.split
    return pins


def _are_comparable(stored: Written, staged: Written) -> bool:
    """Whether an unchanged media file has the same fingerprint in both."""
    has_fingerprints = stored.has_fingerprints and staged.has_fingerprints
    return has_fingerprints and _is_converted_alike(stored, staged)


def _is_converted_alike(stored: Written, staged: Written) -> bool:
    defaults = Settings().recorded()
    before, after = defaults | stored.dataset.settings, defaults | staged.dataset.settings
    names = {field.name for field in dataclasses.fields(MediaOptions)} - {"check"}
    return all(before.get(name) == after.get(name) for name in names)


def _keys_of_other_content(written: Written, other: Written) -> set[str]:
    """Returns the keys of the inputs that have no equal in the other dataset."""
    inputs = written.inputs()
    alone = inputs.where(~np.isin(inputs.fingerprints, other.inputs().fingerprints))
    return set(written.keys_at(alone.positions.tolist()).values())


def _splits_by_key(written: Written) -> dict[str, str]:
    return {e.key: e.scope for _, e in written.entries() if e.scope in written.names}


def _digests(written: Written) -> set[tuple[str, str]]:
    return {(entry.key, entry.digest) for _, entry in written.entries()}


def _place(written: Written, position: int) -> str:
    """Names an example by its split and its index there."""
    split = written.splits[position]
    return f"{written.names[split]}[{position - np.argmax(written.splits == split)}]"


def _file_at(written: Written, position: int) -> str:
    [example] = written.read(np.array([position]))
    [key] = written.keys_at([position]).values()
    return f"{example.get('filename', key)} ({written.names[written.splits[position]]})"
