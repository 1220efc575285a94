"""`shardwright convert --format parquet|mds`: a dataset in another library's format, on Beam."""

import json
import re
from collections.abc import Mapping
from typing import Any

import shardwright
from shardwright import launcher, settings, storage
from shardwright.errors import UsageError
from shardwright.formats import export as exports
from shardwright.formats.export import Layout
from shardwright.options import check_choice, check_int, parse_size
from shardwright.readers import rates
from shardwright.readers.dataset import view_of
from shardwright.runners.runner import Runner
from shardwright.schema.field import walk
from shardwright.storage import checksums
from shardwright.terminal import tell
from shardwright.writer.export import ExportJob, Part, find_up_to_date_export
from shardwright.writer.workspace import Workspace

from .report import Report, table
from .survey import Survey

_FOLDER_NAME = re.compile(r"\w[\w.-]*")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def export(
    dataset_path: str,
    format: str,
    data_dir: str,
    runner: Runner,
    *,
    decoded: bool = False,
    file_size: int | str | None = None,
    name: str | None = None,
    overwrite: bool = False,
    splits: Mapping[str, str | None] | None = None,
) -> Report:
    """Writes `data_dir/NAME/FORMAT/VERSION/SPLIT/`.

    Args:
      decoded: store images as pixels.
      file_size: no file is larger; by default 128MB.
      splits: the name of each split to write, with its expression; by default the dataset's own.
    """
    check_choice("format", format, exports.NAMES)
    survey = Survey(dataset_path)
    whole, manifest = survey.open("all"), survey.manifest
    for note in survey.notes:
        tell(f"Note: {note}")
    layout = _layout(whole, decoded, file_size)
    name = manifest.name if name is None else name
    splits = splits or {split: split for split in manifest.splits}
    for each in (name, *splits):
        if not _FOLDER_NAME.fullmatch(each):
            raise UsageError(f"{each!r} cannot name a folder: use letters, digits, _, - and .")
    version = last if _VERSION.fullmatch(last := whole.path.rpartition("/")[2]) else "1.0.0"
    workspace = Workspace(storage.join(storage.absolute(data_dir), name, format, version))
    parts = [part for each in splits.items() for part in _parts(survey, *each)]
    if not parts:
        raise UsageError(f"{whole.path} has no examples")
    wanted = {
        "format": format,
        "decoded": decoded,
        "file_size": layout.file_size,
        "source": _digest(whole, parts),
        "fields": json.loads(json.dumps([field.to_dict() for field in layout.fields])),
    }
    launch = launcher.Launch(name="export", runner=runner)
    launcher.check_side_job(launch, whole.path, workspace.folder)
    job = ExportJob(format, layout, parts, wanted)
    with launcher.locked(workspace, runner):
        record = find_up_to_date_export(workspace, wanted, overwrite)
        if record:
            workspace.clear()
        else:
            try:
                _remove_drafts(workspace)
                launcher.write_and_commit(job, job.tasks, job, workspace.for_a_new_run(), launch)
            finally:
                _remove_drafts(workspace)
    stored = json.loads(storage.read(storage.join(workspace.target, exports.FILE_NAME)))
    return _report(workspace.target, stored, reused=bool(record))


def _layout(dataset: shardwright.Dataset, decoded: bool, file_size: int | str | None) -> Layout:
    if decoded and not any(field.kind == "image" for field in walk(view_of(dataset).fields)):
        raise UsageError(f"{dataset.path} has no images to decode")
    size = parse_size(file_size) if isinstance(file_size, str) else file_size
    size = settings.DEFAULT_SHARD_SIZE if size is None else size
    check_int("file_size", size)
    return Layout(view_of(dataset).fields, decoded, size)


def _parts(survey: Survey, split: str, expression: str | None) -> list[Part]:
    dataset = survey.open(expression)
    return [
        Part(split, number, view_of(dataset)[start:stop])
        for number, (_, start, stop) in enumerate(rates.shard_parts(dataset))
    ]


def _digest(whole: shardwright.Dataset, parts: list[Part]) -> str:
    facts = [(part.split, part.examples.fingerprint()) for part in parts]
    return checksums.digest([facts, view_of(whole).selection.content_digest()])


def _remove_drafts(workspace: Workspace) -> None:
    """An export does not resume. Only the mark of an interrupted copy is kept for a rerun."""
    for name in ("dataset", "plans", "receipts", "run"):
        workspace.files.remove_tree(workspace.path(name))


def _report(path: str, record: Mapping[str, Any], reused: bool) -> Report:
    splits = {
        name: {
            "examples": sum(examples for _, examples, _ in files),
            "shards": len(files),
            "bytes": sum(size for _, _, size in files),
        }
        for name, files in record["splits"].items()
    }
    count = sum(split["shards"] for split in splits.values())
    written, kept = (0, count) if reused else (count, 0)
    rows = [
        (name, f"{split['examples']:,}", f"{split['shards']:,}", f"{split['bytes'] / 1e6:,.1f}")
        for name, split in splits.items()
    ]
    summary = table([("split", "examples", "files", "MB"), *rows])
    data = {"path": path, "splits": splits, "skipped": []}
    return Report(
        f"Files written: {written}; reused: {kept}.\n{summary}\n\n{path}",
        {**data, "shards_written": written, "shards_reused": kept},
    )
