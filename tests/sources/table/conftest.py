import itertools

import pytest

from shardwright.builders.table import Table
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
