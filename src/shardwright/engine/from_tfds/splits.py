"""Gets the splits of a TFDS builder, in each of the forms that TFDS accepts."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from tensorflow_datasets.core import dataset_builder, utils

from shardwright.engine.from_tfds.path_contract import is_copied_base, parses_by_path
from shardwright.errors import BuildError, UsageError

_STOCK_BASES = (dataset_builder.GeneratorBasedBuilder, dataset_builder.ShardBasedBuilder)
_WRITE_METHODS = ("_download_and_prepare", "_generate_splits", "_example_writer")


def check_buildable(builder: Any, also_bypassed: Sequence[str] = ()) -> None:
    """Raises if TFDS would not build this version, or if a build would skip the builder's code."""
    kind = type(builder)
    base = next((each for each in _STOCK_BASES if isinstance(builder, each)), None)
    inherited = [name for name in (*_WRITE_METHODS, *also_bypassed) if hasattr(base or kind, name)]
    for name in inherited:
        owner = next(each for each in kind.__mro__ if name in vars(each))
        if name == "_download_and_prepare" and parses_by_path(kind) and is_copied_base(owner):
            continue
        module = owner.__module__
        if module != dataset_builder.__name__ and not module.startswith("shardwright."):
            raise UsageError(
                f"{kind.__name__} overrides {name}, so it changes how TFDS writes a dataset, and "
                "Shardwright replaces that write. Move the code to _split_generators or "
                "_generate_examples, or build this dataset with stock TFDS."
            )
    if not base:
        raise UsageError(f"{kind.__name__} has no _split_generators, so there is nothing to build")
    try:
        builder.assert_is_not_blocked()
    except utils.DatasetVariantBlockedError as error:
        raise UsageError(str(error)) from error
    current = {str(builder.canonical_version), str(max(builder.versions))}
    if builder.version.tfds_version_to_prepare or str(builder.version) not in current:
        raise UsageError(
            f"{builder.info.full_name} can be read, but the builder's present code cannot build "
            f"it. That code builds {' and '.join(sorted(current))}."
        )
    if not builder.info.features:
        raise UsageError(f"The _info of {kind.__name__} declares no features")


def get_splits(builder: Any, dl_manager: Any, pipeline: Callable[[], Any]) -> dict[str, Any]:
    """Returns an iterable, a PTransform or a PCollection for each split.

    `pipeline` is called only if the builder takes one.
    """
    if is_sharded(builder):
        shards = builder._shard_iterators_per_split(dl_manager)
        return {str(name): _in_order(its) for name, its in shards.items()}
    make_splits, generate = builder._split_generators, builder._generate_examples
    takes_pipeline = "pipeline" in inspect.signature(make_splits).parameters
    splits = make_splits(dl_manager, **({"pipeline": pipeline()} if takes_pipeline else {}))
    if isinstance(splits, list):  # These are the legacy SplitGenerators.
        if isinstance(builder, dataset_builder.BeamBasedBuilder):
            generate = beam.ptransform_fn(generate)
        splits = {split.name: generate(**split.gen_kwargs) for split in splits}
    if not isinstance(splits, dict) or not splits:
        raise BuildError(f"_split_generators must return a dict of splits, not {splits!r}")
    for name, examples in splits.items():
        if not (is_on_beam(examples) or hasattr(examples, "__iter__")):
            raise BuildError(
                f"The split {name} must be a generator, a PTransform or a PCollection, not "
                f"{type(examples).__name__}"
            )
    return {str(name): examples for name, examples in splits.items()}


def is_sharded(builder: Any) -> bool:
    """Whether the builder generates each shard itself, so that TFDS does not shuffle it."""
    return isinstance(builder, dataset_builder.ShardBasedBuilder)


def is_on_beam(examples: Any) -> bool:
    return isinstance(examples, beam.PTransform | beam.PCollection)


def needs_pipeline_result(builder: Any) -> bool:
    """Whether the builder's description is complete only after its pipeline has run."""
    stock = dataset_builder.GeneratorBasedBuilder._process_pipeline_result
    metadata = builder.info.metadata
    values = metadata.values() if isinstance(metadata, dict) else ()
    is_overridden = getattr(type(builder), "_process_pipeline_result", stock) is not stock
    return is_overridden or any(isinstance(value, beam.pvalue.PValue) for value in values)


def _in_order(shards: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
    pairs = itertools.chain.from_iterable(generate() for generate in shards)
    return enumerate(example for _, example in pairs)
