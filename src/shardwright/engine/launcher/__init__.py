"""The launcher: the process that plans a job, holds its lock, starts it on Beam and waits."""

from shardwright.engine.launcher.building import DRY_RUN_NOTE, build, reuse, run
from shardwright.engine.launcher.jobs import (
    Launch,
    check_side_job,
    collect,
    finish_interrupted_commit,
    locked,
    require_committed,
    results_of,
    run_pipeline,
    watched,
    write_and_commit,
)
from shardwright.engine.launcher.planning import BuildRequest, Prepared, check_target, prepared
from shardwright.engine.launcher.writing import source_job, write_shuffled

__all__ = [
    "DRY_RUN_NOTE",
    "BuildRequest",
    "Launch",
    "Prepared",
    "build",
    "check_side_job",
    "check_target",
    "collect",
    "finish_interrupted_commit",
    "locked",
    "prepared",
    "require_committed",
    "results_of",
    "reuse",
    "run",
    "run_pipeline",
    "source_job",
    "watched",
    "write_and_commit",
    "write_shuffled",
]
