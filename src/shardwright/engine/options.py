"""What a user can ask of any job that writes. `Settings` has the options that shape the data."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from shardwright.errors import UsageError
from shardwright.util.options import check_choice
from shardwright.writer.updating.versions import Missing

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners import PipelineRunner

    from shardwright.runners.runner import Runner


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """How to run a build. `shardwright.build` documents each option."""

    overwrite: bool = False
    update: bool = False
    repair: bool = False
    version: str | None = None
    missing: Missing | None = None
    processes: bool = False
    stage: Sequence[str | os.PathLike[str]] = ()
    workers: int | None = None
    beam_options: Sequence[str] | PipelineOptions | None = None
    beam_runner: str | PipelineRunner | None = None
    no_flush: bool = False
    dry_run: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        if sum(map(bool, (self.update, self.overwrite, self.repair))) > 1:
            raise UsageError("Choose only one of update, overwrite and repair")
        if self.missing is not None:
            check_choice("missing", self.missing, get_args(Missing))
            if not self.update:
                raise UsageError("missing says what an update does, so it needs update")
        if isinstance(self.stage, str | os.PathLike):
            object.__setattr__(self, "stage", [self.stage])

    @classmethod
    def names(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}

    @functools.cached_property
    def runner(self) -> Runner:
        from shardwright.runners.runner import Runner  # Late: reading a dataset needs no Beam.

        runner = Runner(self.beam_options, self.beam_runner, self.workers, self.dry_run)
        if runner.makes_template and (self.update or self.repair):
            raise UsageError("Neither an update nor a repair can be a template")
        if runner.dry_run and self.repair:
            raise UsageError("A repair has no dry run. `shardwright verify` lists the damage")
        return runner
