"""`shardwright convert`: stores the same examples in another format."""

import argparse
import time

from shardwright import formats
from shardwright.engine.options import BuildOptions

from .. import convert
from . import flags
from .report import Report, print_notes
from .summaries import build_report, splits_table


def run(options: argparse.Namespace) -> Report:
    started = time.perf_counter()
    result = convert.run(
        options.dataset,
        options.format,
        options.data_dir,
        decoded=options.decoded,
        options=BuildOptions(
            overwrite=options.overwrite, workers=options.workers, beam_options=options.beam_flags
        ),
        **flags.given(options),
    )
    print_notes(result.notes)
    if options.format not in formats.NAMES:
        counts = f"Files written: {result.shards_written}; reused: {result.shards_reused}."
        report = Report(f"{counts}\n{splits_table(result.splits, 'files')}", result.to_dict())
    else:
        report = build_report(result, time.perf_counter() - started)
    return Report(f"{report.text}\n\n{result.path}", report.data)
