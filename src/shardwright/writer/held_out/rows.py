"""Finds a row of a table that was corrected, and so was hashed to another split.

A row has no name, so the rows that are gone are compared with the new ones in several sets of
columns. Unrelated rows agree too, as in an age or a label. The rows that stay show how often, and
only agreement beyond that counts as a correction.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.formats.statistics.fingerprints import Fingerprinter
from shardwright.writer.held_out.written import Placed, Written

_MIN_CONTROL_ROWS, _CONTROL_ROWS_PER_CHANGE = 10_000, 4
_DEVIATIONS = 4  # How many standard deviations above chance the agreement must be.


class Move(NamedTuple):
    """Says where an example was and would be. The positions count through all splits."""

    stored: int
    staged: int


class _Rows(NamedTuple):
    placed: Placed
    cells: np.ndarray  # The hash of each value, with a row for each row.

    def where(self, chosen: np.ndarray) -> "_Rows":
        return _Rows(self.placed.where(chosen), self.cells[chosen])

    def known_by(self, columns: np.ndarray) -> Placed:
        return self.placed._replace(fingerprints=self.cells[:, columns].sum(axis=1))

    def distinct(self) -> "_Rows":
        return self.where(np.unique(self.placed.fingerprints, return_index=True)[1])


def find_move(stored: Written, staged: Written) -> Move | None:
    """If the ledgers can say which rows differ, it reads only those and a sample of the others."""
    old_positions = np.flatnonzero(stored.splits >= 0)
    new_positions = np.flatnonzero(staged.splits >= 0)
    control_positions = old_positions[:0]
    if stored.has_fingerprints and staged.has_fingerprints:
        before, after = stored.examples(), staged.examples()
        is_kept = before.has_equal_in_same_split(after)
        is_known = after.has_equal_in_same_split(before)
        if is_kept.all() or is_known.all():
            return None
        if not (stored.is_shuffled or staged.is_shuffled):
            old_positions, new_positions = before.positions[~is_kept], after.positions[~is_known]
            wanted = max(_MIN_CONTROL_ROWS, _CONTROL_ROWS_PER_CHANGE * len(old_positions))
            kept = before.positions[is_kept]
            control_positions = kept[:: max(1, len(kept) // wanted)]
    names = {field.name for field in stored.dataset.fields}
    columns = [field.name for field in staged.dataset.fields if field.name in names]
    if not columns:
        return None
    old, new = _read(stored, old_positions, columns), _read(staged, new_positions, columns)
    stays = old.placed.has_equal_in_same_split(new.placed)
    control = (
        _read(stored, control_positions, columns) if len(control_positions) else old.where(stays)
    ).distinct()
    gone = old.where(~stays).distinct()
    come = new.where(~new.placed.has_equal_in_same_split(old.placed)).distinct()
    for identity in _identities(gone, come):
        was, would_be = gone.known_by(identity), come.known_by(identity)
        if _agree_beyond_chance(was, would_be, control.known_by(identity)):
            move = first_move(was, would_be)
            if move:
                return move
    return None


def first_move(before: Placed, after: Placed) -> Move | None:
    """Finds a fingerprint that has left one split and entered another."""
    gone = before.where(~before.has_equal_in_same_split(after))
    come = after.where(~after.has_equal_in_same_split(before))
    _, old, new = np.intersect1d(gone.fingerprints, come.fingerprints, return_indices=True)
    return Move(int(gone.positions[old[0]]), int(come.positions[new[0]])) if len(old) else None


def _identities(gone: _Rows, come: _Rows) -> Iterator[np.ndarray]:
    """Yields each set of columns that a correction may have left alone, as a mask."""
    count = gone.cells.shape[1]
    singles = np.eye(count, dtype=bool)
    pairs = zip(gone.cells.T, come.cells.T, strict=True)
    with_no_lost_value = np.array([np.isin(old, new).all() for old, new in pairs])
    candidates = [np.ones(count, bool), with_no_lost_value, *singles, *~singles]
    yield from (columns for columns in candidates if columns.any())


def _agree_beyond_chance(gone: Placed, come: Placed, control: Placed) -> bool:
    """Whether more new rows equal one that is gone than would equal as many rows that stay."""
    known = np.sort(control.fingerprints)
    equals = known.searchsorted(come.fingerprints, "right") - known.searchsorted(come.fingerprints)
    chances = 1 - (1 - equals / max(1, len(known))) ** len(gone.fingerprints)
    by_chance = chances.sum() + _DEVIATIONS * np.sqrt((chances * (1 - chances)).sum())
    return bool(np.isin(come.fingerprints, gone.fingerprints).sum() > by_chance)


def _read(written: Written, positions: np.ndarray, columns: Sequence[str]) -> _Rows:
    """A row's fingerprint is here the sum of its cells', so that any can be left out."""
    fields = {field.name: field for field in written.dataset.fields}
    hashers = [Fingerprinter([fields[name]]) for name in columns]
    hashes = bytearray()
    for stored in written.read(positions, in_batches=True):
        if isinstance(stored, dict):
            hashes += b"".join([hasher.of_example(stored) for hasher in hashers])
        else:
            by_column = [np.frombuffer(hasher.of_batch(stored), np.uint64) for hasher in hashers]
            hashes += np.column_stack(by_column).tobytes()
    # Each column has its own odd factor, so that values that swap columns give another sum.
    factors = np.arange(1, 2 * len(columns), 2, dtype=np.uint64)
    cells = np.frombuffer(hashes, np.uint64).reshape(-1, len(columns)) * factors
    return _Rows(Placed(positions, cells.sum(axis=1), written.splits[positions]), cells)
