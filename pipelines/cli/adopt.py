"""`shardwright adopt`: adds a manifest, indexes and statistics to a dataset of stock TFDS."""

import argparse
import time

from shardwright.engine.options import BuildOptions

from .. import adopt
from .report import Report, print_notes
from .summaries import splits_table


def run(options: argparse.Namespace) -> Report:
    started = time.perf_counter()
    how = BuildOptions(
        overwrite=options.overwrite, workers=options.workers, beam_options=options.beam_flags
    )
    result = adopt.run(options.dataset, options=how, cache_dir=options.cache_dir)
    print_notes(result.notes)
    seconds = time.perf_counter() - started
    done = f"{'Adopted' if result.committed else 'Indexed'} in {seconds:.1f} s."
    text = f"{done}\n{splits_table(result.splits, 'shards')}\n\n{result.path}"
    return Report(text, {**result.to_dict(), "seconds": round(seconds, 3)})
