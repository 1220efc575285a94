"""Runs an export, which stores a dataset in another library's format."""

from shardwright.engine import jobs, lifecycle
from shardwright.engine.lifecycle import Decision, Stored, Written
from shardwright.engine.options import BuildOptions
from shardwright.formats import export
from shardwright.writer.export import ExportJob, is_complete, read_record
from shardwright.writer.result import BuildResult, sizes_of
from shardwright.writer.workspace import REPLACING, Workspace


def run(job: ExportJob, source: str, target: str, options: BuildOptions) -> BuildResult:
    """Exports the dataset in the folder `source` to the folder `target`, unless it is there."""
    launch = jobs.Launch(name="export", runner=options.runner)
    jobs.check_side_job(launch, source, Workspace(target).folder)

    def write(workspace: Workspace) -> Written:
        # An export does not resume. Only the mark of an interrupted commit is kept for a rerun.
        workspace.remove("dataset", "receipts")
        try:
            jobs.write_and_commit(job, job.tasks, job, workspace, launch)
        finally:
            workspace.discard("dataset", "receipts", "plans", "run")
        return Written()

    def compare(stored: Stored) -> Decision:
        workspace = Workspace(target)
        # A bucket may keep the mark of a commit that has ended.
        is_interrupted = stored.content is None and REPLACING in workspace.names("state")
        if workspace.files.has_files(target) and not is_interrupted:
            difference = _difference(job, target)
            if not difference:
                return Decision(write=None, describe=_describe)
            if not options.overwrite:
                raise stored.refusal(difference)
        return Decision(write=write, describe=_describe)

    stored = lifecycle.find(target, source, dry_run=False, marker=export.FILE_NAME)
    return lifecycle.run(stored, compare, options, launch.name)


def _difference(job: ExportJob, target: str) -> str | None:
    record = read_record(target)
    differing = [key for key, value in job.identity.items() if record.get(key) != value]
    if differing:
        return f"holds an export that differs in: {', '.join(differing)}"
    return None if is_complete(target, record) else "holds an export that is damaged"


def _describe(target: str) -> BuildResult:
    splits = read_record(target)["splits"]
    return BuildResult(target, {name: sizes_of(files) for name, files in splits.items()})
