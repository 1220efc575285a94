import itertools

import pytest

from shardwright.builders.table import Table
from shardwright.sources.base import input_files
from shardwright.sources.table import TableOptions, TableSource
from tests.support import samples


@pytest.fixture
def build(tmp_path):
    """Builds a path, or the content of a file with the given name."""
    numbers = itertools.count()

    def build(source, name="table.csv", **options):
        home = tmp_path / str(next(numbers))
        if isinstance(source, str | bytes):
            data = source.encode() if isinstance(source, str) else source
            source = samples.write_files(home, {name: data}) / name
        return samples.build(source, home / "out", Table, **options)

    return build


@pytest.fixture
def rows(build):
    return lambda *arguments, **options: samples.examples(build(*arguments, **options))


@pytest.fixture
def listing(tmp_path):
    """Scans what `build` takes, without building it. `listing.root` is the last source's root."""
    numbers = itertools.count()

    def listing(source, name="table.csv", split_fractions=None, **options):
        if isinstance(source, str | bytes):
            data = source.encode() if isinstance(source, str) else source
            source = samples.write_files(tmp_path / f"list{next(numbers)}", {name: data}) / name
        listing.root = str(source)
        return TableSource(listing.root, TableOptions(**options), split_fractions).list()

    return listing


@pytest.fixture
def listed_rows(listing):
    """Returns the stored values of the rows."""

    def listed_rows(*arguments, **options):
        found = listing(*arguments, **options)
        loaded = (found.loader.load(item, input_files(listing.root, item)) for item in found.items)
        return list(itertools.chain.from_iterable(loaded))

    return listed_rows
