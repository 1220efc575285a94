"""The adopt job: checks a dataset that stock TFDS built, and adds a manifest and indexes to it.

It runs the graph `ReadPlan | WriteShards | CommitDataset`, whose tasks write only the indexes.
"""

import os

from shardwright.engine import adopt
from shardwright.engine.options import BuildOptions
from shardwright.storage.cache import open_cache
from shardwright.writer.result import BuildResult

_QUIET = BuildOptions(progress=False)


def run(
    path: str, *, options: BuildOptions = _QUIET, cache_dir: str | os.PathLike[str] | None = None
) -> BuildResult:
    """Adopts the dataset in the version folder `path`.

    Args:
      options: whether to adopt it again, and where the job runs; by default on this machine.
      cache_dir: where the indexes go if the dataset cannot be written to, as in `shardwright.open`.
    """
    return adopt.run(path, options, open_cache(cache_dir, None))
