"""`--shuffle`, for tables and for text."""

import pathlib

import numpy as np
import pytest

from shardwright import BuildError, UsageError
from shardwright.builders.table import Table
from shardwright.builders.text import Text
from shardwright.engine import transforms
from shardwright.formats import manifest
from shardwright.pipelines import verify
from shardwright.writer.keyed import runs
from tests.support import samples

CONTENT = "n,kind\n" + "".join(f"{n},k{n % 3}\n" for n in range(3000))


def numbers(result, split=None):
    return [row["n"] for row in samples.examples(result, split)]


def test_the_order_depends_only_on_the_seed(build, monkeypatch):
    order = numbers(build(CONTENT, shuffle=True))
    assert sorted(order) == list(range(3000))
    assert abs(np.corrcoef(order, range(3000))[0, 1]) < 0.06
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.06
    assert numbers(build(CONTENT, shuffle=True, seed=1)) != order
    monkeypatch.setattr(runs, "BLOCK_SIZE", 50_000)
    monkeypatch.setattr("shardwright.writer.loading._CHUNK_BYTES", 1500)
    for options in ({"config": "avro", "compression": "snappy"}, {"config": "array_record"}):
        result = build(CONTENT, shuffle=True, num_shards=3, **options)
        assert (numbers(result), result.splits["train"]["shards"]) == (order, 3)
    with pytest.raises(UsageError, match="seed"):
        build(CONTENT, seed=1)


def test_a_clusters_graph_gives_the_same_order(build, monkeypatch):
    order, sorting = numbers(build(CONTENT, shuffle=True)), transforms.Sorting
    monkeypatch.setattr(
        transforms, "Sorting", lambda **given: sorting(**given | {"in_bundles": False})
    )
    assert numbers(build(CONTENT, shuffle=True, num_shards=2)) == order


def test_all_but_the_order_is_as_without_it(build, tmp_path):
    (schema := tmp_path / "schema").write_text('{"n": "int16", "kind": "text"}')
    content = CONTENT + "5,k2\n99999,k0\nshort\n"
    options = {"split_fractions": "a=0.7,b=0.3", "label_column": "kind", "schema": str(schema)}
    with pytest.raises(BuildError, match=r"table\.csv: line 3003: its n, 99999, does not fit"):
        build(content.removesuffix("short\n"), shuffle=True, **options)
    plain, shuffled = (build(content, shuffle=s, on_error="skip", **options) for s in (False, True))
    assert (shuffled.skipped, len(plain.skipped)) == (plain.skipped, 2)
    for split in "ab":
        assert sorted(numbers(shuffled, split)) == sorted(numbers(plain, split))
    first, second = (manifest.load(each.path).statistics for each in (plain, shuffled))
    assert first["splits"] == second["splits"]
    [[(split, one), (_, other)]] = second["duplicates"]["groups"]
    assert [numbers(shuffled, split)[position] for position in (one, other)] == [5, 5]


def test_a_rerun_reuses_repairs_or_notices_a_change(tmp_path):
    source = samples.write_files(tmp_path, {"t.csv": CONTENT.encode()}) / "t.csv"

    def build(seed=None, **how):
        builder = Table(data_dir=tmp_path / "out", shuffle=True, seed=seed, num_shards=2)
        return builder.build(source, progress=False, **how)

    folder = pathlib.Path(build().path)
    stored = samples.contents(tmp_path / "out")
    assert build().shards_written == 0
    with pytest.raises(BuildError, match="--overwrite"):
        build(seed=1)
    samples.shard_paths(folder)[0].unlink()
    build(repair=True)
    assert samples.contents(tmp_path / "out") == stored
    assert not verify.run(str(folder)).problems
    source.write_text(CONTENT.replace("7,k", "8,k"))
    for how in ({}, {"repair": True}):
        with pytest.raises(BuildError, match="content has since changed"):
            build(**how)


def test_text_and_media_are_shuffled_too(build, tmp_path):
    files = {"t.txt": "".join(f"{n}\n" for n in range(9)).encode()}
    files |= {f"{n}.jpg": samples.jpeg(n) for n in range(9)}
    source = samples.write_files(tmp_path / "in", files) / "t.txt"
    result = samples.build(source, tmp_path / "out", Text, shuffle=True)
    order = [int(row["text"]) for row in samples.examples(result)]
    assert sorted(order) == list(range(9)) != order
    result = build(source, header="no", image_column="column_1", shuffle=True)
    assert [row["column_1"] for row in samples.examples(result)] == list(map(samples.jpeg, order))
