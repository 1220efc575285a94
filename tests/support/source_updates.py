"""Builds and updates a dataset from a source, and holds it against a fresh build."""

import shardwright
from shardwright.engine.options import BuildOptions
from shardwright.formats import manifest
from shardwright.pipelines import statistics, verify
from shardwright.pipelines.find_builder import find_builder
from tests.support import samples


def build(builder, source, data_dir, **options):
    how = {name: options.pop(name) for name in BuildOptions.names() & options.keys()}
    kind = find_builder(builder) if isinstance(builder, str) else builder
    how["workers"] = None if how.get("beam_options") else 2
    return kind(data_dir=data_dir, **options).build(source, progress=False, **how)


def counts(added=0, removed=0, changed=0):
    return {"added": added, "removed": removed, "changed": changed}


def described(path):
    """What must equal a fresh build's: everything but order and the numbers of classes."""
    dataset, found = manifest.load(path), statistics.run(path)
    names = {field.name: field.class_names for field in dataset.fields if field.class_names}

    def named(example):
        labels = {k: v[example[k]] for k, v in names.items() if example[k] not in (None, -1)}
        return repr(sorted((example | labels).items()))

    return {
        "examples": {s: sorted(map(named, shardwright.open(path, s))) for s in dataset.splits},
        "duplicates": {key: found.duplicates[key] for key in ("within", "across", "leaked")},
        **{key: getattr(found, key) for key in ("spreads", "sounds", "converted", "skipped")},
    }


def assert_like_fresh(result, builder, source, tmp_path, **options):
    fresh = build(builder, source, tmp_path / "fresh", overwrite=True, **options)
    assert described(result.path) == described(fresh.path)
    assert verify.run(result.path).ok


def photo(seed):
    return samples.jpeg(seed, (16, 16))
