"""`shardwright verify`: checks every shard and index against the manifest."""

import argparse

from .. import verify
from .arguments import requested_runner
from .report import Report
from .summaries import verify_report


def run(options: argparse.Namespace) -> Report:
    runner = requested_runner(options)
    return verify_report(verify.run(options.dataset, workers=options.workers, runner=runner))
