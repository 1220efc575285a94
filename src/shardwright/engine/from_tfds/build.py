"""Decides whether the dataset of a TFDS builder is kept, built or updated.

A generator's examples have no address, so an interrupted build starts again. Only a builder that
parses by path resumes.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from tensorflow_datasets.core import dataset_builder

from shardwright import storage
from shardwright.engine import lifecycle
from shardwright.engine.from_tfds.origin import SourceFiles
from shardwright.engine.from_tfds.path_contract import SplitPaths, list_paths, parses_by_path
from shardwright.engine.from_tfds.request import TfdsRequest, read_info
from shardwright.engine.from_tfds.run import ByPath, Generation, described_files, problems
from shardwright.engine.from_tfds.splits import is_sharded
from shardwright.engine.jobs import Launch
from shardwright.engine.lifecycle import Decision, Stored, Written
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.runners import fingerprint, preflight, user_code
from shardwright.runners.fingerprint import Fingerprint
from shardwright.schema.classes import class_names
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util.terminal import sample_names
from shardwright.writer import differences, ledger
from shardwright.writer.keyed.updating import NEEDS_KEYS, open_ledger
from shardwright.writer.result import BuildResult
from shardwright.writer.updating import schema, versions
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace

_ADVICE = "--update applies the changes, and keeps what it can."


def build(request: TfdsRequest, options: BuildOptions) -> BuildResult:
    """Builds, reuses or updates the dataset."""
    builder, runner = request.builder, options.runner
    if options.repair:
        raise UsageError("A TFDS builder cannot generate single shards again. Pass --overwrite")
    if options.update and (builder.info.disable_shuffling or is_sharded(builder)):
        raise UsageError(f"{NEEDS_KEYS}, as {builder.name} does. Pass --overwrite")
    if request.download_config.max_examples_per_split == 0:
        if not runner.dry_run:
            _write_description_only(request)
        note = "As in TFDS, a limit of 0 generates nothing."
        return BuildResult(request.folder, {}, notes=(note,), committed=False)
    if runner.dry_run:
        preflight.require_none(problems(runner, request.source, request.folder))
    code = user_code.with_staged(user_code.find_builder_code(builder), builder, options.stage)
    launch = Launch(
        name=builder.name,
        runner=runner,
        code=code,
        timeout=request.settings.item_timeout,
        show_progress=options.progress,
    )
    stored = lifecycle.find(request.folder, request.source, runner.dry_run)
    declared = functools.partial(_declared_digest, builder)
    is_by_path = parses_by_path(type(builder))
    if is_by_path:  # Its contract says that other processes run its code.
        options = dataclasses.replace(options, processes=True)
    with contextlib.ExitStack() as stack:
        hashes = stack.enter_context(
            fingerprint.of_builder(builder, code, declared, options.processes)
        )
        generated = stack.enter_context(_with_declared_info(builder))
        paths = list_paths(builder, request.download_manager()) if is_by_path else None
        source_files = stack.enter_context(contextlib.closing(SourceFiles(request, paths)))
        job = _Job(request, options, launch, hashes, source_files, paths)
        result = lifecycle.run(stored, job.compare, options, launch.name)
    if result.committed and request.folder == storage.absolute(builder.data_dir):
        vars(builder.info).update(generated)
        read_info(builder)
        builder._post_download_and_prepare_hook()
    return result


@dataclasses.dataclass(frozen=True)
class _Job:
    request: TfdsRequest
    options: BuildOptions
    launch: Launch
    code: Fingerprint
    source_files: SourceFiles
    paths: SplitPaths | None

    def compare(self, stored: Stored) -> Decision:
        is_named = self.options.version is not None
        parent = versions.find_parent(stored.folder, is_named) if self.options.update else None
        if parent:
            return self._update(parent)
        if self.options.overwrite and stored.dataset:
            return self._generate(self.request, check=self._numbering_check(stored.dataset))
        if self.options.overwrite or not (stored.dataset or stored.obstacle):
            return self._generate(self.request)
        if stored.dataset and not stored.dataset.is_adopted:
            return self._rerun(stored, stored.dataset)
        is_stock = stored.content is None and manifest.tfds_info(stored.folder).get("splits")
        if stored.dataset or is_stock:
            raise stored.refusal("was built by stock TFDS, which does not record from what")
        raise stored.refusal(stored.obstacle or "")

    def _rerun(self, stored: Stored, dataset: Manifest) -> Decision:
        difference = self._in_settings(dataset) or differences.damage(stored.folder, dataset)
        if difference:
            raise stored.refusal(difference)
        origin, source = ledger.read_origin(stored.folder, dataset), self.request.manual_dir
        if origin.code is not None and origin.code != self.code.hashes:
            difference = "was built by other builder code, or other values that it uses"
            raise stored.refusal(difference, _ADVICE)
        now = self.source_files.digest()
        if origin.source_files and now and origin.source_files != now:
            present = "its paths name" if self.paths else f"{source} holds"
            raise stored.refusal(f"was built from other files than {present} now", _ADVICE)
        has_same_files = not (source or self.paths) or (now and origin.source_files)
        if origin.code is not None and self.code.is_complete and has_same_files:
            note = f"Reused the finished version in {stored.folder}."
            return Decision(write=None, notes=[note])
        if dataset.history:  # Its examples do not have the order of a fresh build.
            raise stored.refusal("may be outdated, since it does not record its inputs", _ADVICE)
        request = self.request.like(dataset)
        decision = self._generate(
            request, if_different=f"Pass --overwrite to replace it. {_ADVICE}"
        )
        note = "No record shows that the finished version is current, so it is compared in full."
        return dataclasses.replace(decision, notes=[*decision.notes, note])

    def _update(self, parent: Parent) -> Decision:
        """Runs the whole builder, and stores the examples that differ from those of `parent`."""
        parent.require_no(self._in_settings(parent.dataset))
        if parent.dataset.settings["max_examples_per_split"]:
            raise parent.refusal("it is a sample, built with max_examples_per_split")
        request = self.request.like(parent.dataset)
        open_ledger(parent, request.fields())

        def conclude(dataset: Manifest) -> list[str]:
            removed = _changes(request.folder, dataset, parent)["removed"]
            return versions.advice(request.folder, dataset, removed)

        return dataclasses.replace(self._generate(request, parent), conclude=conclude)

    def _numbering_check(self, stored: Manifest) -> Callable[[Sequence[Field]], None]:
        """A model that was trained on a version must still fit it after an overwrite.

        As in any builder, classes that the code declares have the numbers that its author chose.
        """
        declared = class_names(_declared_fields(self.request.builder))

        def check(fields: Sequence[Field]) -> None:
            now = class_names(fields)
            stable = class_names(schema.with_stored_numbers(stored.fields, fields, {}))
            shifted = [name for name in now if now[name] not in (stable[name], declared.get(name))]
            if shifted:
                raise BuildError(
                    f"{self.request.folder} was not replaced, since the builder now gives the "
                    f"stored classes of {sample_names(shifted)} other numbers. Build another "
                    "--version, or delete that folder first."
                )

        return check

    def _generate(
        self,
        request: TfdsRequest,
        parent: Parent | None = None,
        if_different: str | None = None,
        check: Callable[[Sequence[Field]], None] | None = None,
    ) -> Decision:
        def origin() -> ledger.Origin:
            return ledger.Origin(code=self.code.hashes, source_files=self.source_files.digest())

        def write(workspace: Workspace) -> Written:
            workspace.discard("receipts")  # One that a bucket keeps counts only for equal records.
            workspace.remove("files")
            if self.options.overwrite:  # The code may have read files that nothing names.
                workspace.discard("paths")
            by_path = ByPath(self.paths, self._identify) if self.paths else None
            workspace = workspace.for_writing()
            generation = Generation(request, self.options, self.launch, workspace, by_path)
            notes = generation.run(origin, parent is not None, if_different, check)
            if not self.options.update:
                return Written(None if if_different else 0, notes)
            dataset = manifest.load(request.folder)
            before = {(s.size, s.crc32c) for s in parent.dataset.shards} if parent else set()
            kept = sum((shard.size, shard.crc32c) in before for shard in dataset.shards)
            return Written(kept, notes, _changes(request.folder, dataset, parent))

        notes = ["The builder's code was not run, so its examples are unknown."]
        return Decision(write=write, notes=notes if self.launch.runner.dry_run else ())

    def _identify(self, paths: Sequence[object]) -> object | None:
        inputs = self.source_files.identify(paths)
        return [self.code.hashes, inputs] if self.code.is_complete and inputs else None

    def _in_settings(self, dataset: Manifest) -> str | None:
        # A sample must never be taken for the whole dataset.
        names = self.request.given | {"max_examples_per_split"}
        return differences.in_settings(dataset, self.request.settings, names)


def _changes(target: str, dataset: Manifest, parent: Parent | None) -> dict[str, int]:
    """Returns what an update has just done."""
    counts = {"added": 0, "removed": 0, "changed": 0}
    if not parent:
        return {**counts, "added": sum(shard.examples for shard in dataset.shards)}
    if (target, dataset.plan_digest) == (parent.folder, parent.dataset.plan_digest):
        return counts
    return {kind: dataset.history[-1][kind] for kind in counts}


def _declared_fields(builder: dataset_builder.DatasetBuilder) -> Sequence[Field]:
    """Describes the builder's own features. Those of its `info` may be an earlier build's."""
    features = builder._info().features
    return () if features is None else serialized_fields(features)


def _declared_digest(builder: dataset_builder.DatasetBuilder) -> str:
    return checksums.digest([field.to_dict() for field in _declared_fields(builder)])


@contextlib.contextmanager
def _with_declared_info(builder: dataset_builder.DatasetBuilder) -> Iterator[dict[str, object]]:
    """Lets the block start from the builder's own `info`, and then restores the one before.

    The constructor may have read an earlier build's class names and metadata into it. The dict that
    this yields gets the attributes that `info` has at the end of the block.
    """
    info, before = builder.info, dict(vars(builder.info))
    if manifest.tfds_info(storage.absolute(builder.data_dir)):
        declared = builder._info()
        declared.set_file_format(info.file_format, override=True)
        vars(info).update(vars(declared))
    after: dict[str, object] = {}
    try:
        yield after
    finally:
        after.update(vars(info))
        vars(info).update(before)


def _write_description_only(request: TfdsRequest) -> None:
    """Does what TFDS does for `max_examples_per_split=0`. A real build replaces the result."""
    if not storage.get_filesystem(request.folder).has_files(request.folder):
        for name, data in described_files(request.builder.info).items():
            storage.write(storage.join(request.folder, name), data)
