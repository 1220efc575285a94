"""Finds a row of a table that was corrected, and so was hashed to another split.

A row has no name, so a stored row that is gone is taken for a new one if the two agree in all
columns but one, or in a column that tells the rows apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.formats.statistics.fingerprints import Fingerprinter
from shardwright.writer.held_out.written import Placed, Written


class Move(NamedTuple):
    """Says where an example was and would be. The positions count through all splits."""

    stored: int
    staged: int


class _Rows(NamedTuple):
    placed: Placed
    cells: np.ndarray  # The hash of each value, with a row for each row.

    def where(self, chosen: np.ndarray) -> "_Rows":
        return _Rows(self.placed.where(chosen), self.cells[chosen])

    def distinct(self) -> "_Rows":
        return self.where(np.unique(self.placed.fingerprints, return_index=True)[1])


def find_move(stored: Written, staged: Written) -> Move | None:
    """It reads only the rows that differ, if the ledgers can say which those are."""
    old_positions = np.flatnonzero(stored.splits >= 0)
    new_positions = np.flatnonzero(staged.splits >= 0)
    if stored.has_fingerprints and staged.has_fingerprints:
        before, after = stored.examples(), staged.examples()
        is_kept = before.has_equal_in_same_split(after)
        is_known = after.has_equal_in_same_split(before)
        if is_kept.all() or is_known.all():
            return None
        if not (stored.is_shuffled or staged.is_shuffled):
            old_positions, new_positions = before.positions[~is_kept], after.positions[~is_known]
    names = {field.name for field in stored.dataset.fields}
    columns = [field.name for field in staged.dataset.fields if field.name in names]
    if not columns:
        return None
    old, new = _read(stored, old_positions, columns), _read(staged, new_positions, columns)
    gone = old.where(~old.placed.has_equal_in_same_split(new.placed)).distinct()
    come = new.where(~new.placed.has_equal_in_same_split(old.placed)).distinct()
    for old_keys, new_keys in _identities(gone, come):
        olds, news = _unique(old_keys), _unique(new_keys)
        _, in_olds, in_news = np.intersect1d(old_keys[olds], new_keys[news], return_indices=True)
        was, would_be = gone.placed.where(olds[in_olds]), come.placed.where(news[in_news])
        for pair in np.flatnonzero(was.splits != would_be.splits)[:1]:
            return Move(int(was.positions[pair]), int(would_be.positions[pair]))
    return None


def _identities(gone: _Rows, come: _Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each way to recognise a row, as a key for each row of both."""
    old_rows, new_rows = gone.placed.fingerprints, come.placed.fingerprints
    yield old_rows, new_rows
    if gone.cells.shape[1] == 1:
        return
    for old, new in zip(gone.cells.T, come.cells.T, strict=True):
        yield old_rows - old, new_rows - new
        if len(np.unique(old)) == len(old) and len(np.unique(new)) == len(new):
            yield old, new


def _unique(keys: np.ndarray) -> np.ndarray:
    """Returns the places of the keys that occur once."""
    _, places, counts = np.unique(keys, return_index=True, return_counts=True)
    return places[counts == 1]


def _read(written: Written, positions: np.ndarray, columns: Sequence[str]) -> _Rows:
    """A row's fingerprint is here the sum of its cells', so that one can be taken out."""
    fields = {field.name: field for field in written.dataset.fields}
    hashers = [Fingerprinter([fields[name]]).of_example for name in columns]
    hashes = bytearray()
    for row in written.read(positions):
        hashes += b"".join([hash_of(row) for hash_of in hashers])
    # Each column has its own odd factor, so that values that swap columns give another sum.
    factors = np.arange(1, 2 * len(columns), 2, dtype=np.uint64)
    cells = np.frombuffer(hashes, np.uint64).reshape(-1, len(columns)) * factors
    return _Rows(Placed(positions, cells.sum(axis=1), written.splits[positions]), cells)
