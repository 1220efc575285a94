"""`shardwright index`: writes indexes for external TFRecord and Avro files."""

import argparse

from .. import index
from ..formatting import format_table
from .report import Report, print_notes


def run(options: argparse.Namespace) -> Report:
    result = index.run(options.files, options.out)
    indexed = [each for each in result.files if isinstance(each, index.IndexedFile)]
    failed = [each for each in result.files if isinstance(each, index.FailedFile)]
    print_notes(
        f"{each.file} holds {each.holds}. An index has a line for each record, not for each frame, "
        "and DALI's reader cannot see the frames: see docs/dali.md."
        for each in indexed
        if "SequenceExample" in each.holds
    )
    rows = [("index", "holds"), *((each.index_path, each.holds) for each in indexed)]
    failure = "\n".join(f"{each.file}: {each.error}" for each in failed)
    return Report(format_table(rows) if indexed else "", result.to_dict(), failure or None)
