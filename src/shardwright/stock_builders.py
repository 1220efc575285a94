"""The two ways to build a stock TFDS builder with our engine: `build`, and a base class."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from absl import logging
from tensorflow_datasets.core import dataset_builder, download

from shardwright import storage
from shardwright.builder import Builder
from shardwright.builder_options import folder_for_format, settings_of_download_config
from shardwright.errors import UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds import patches
from shardwright.reading_builder import can_tfds_open
from shardwright.util.options import option
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import version_folder
from shardwright.writer.workspace import Workspace

if TYPE_CHECKING:
    from shardwright.engine.generation.request import Request
    from shardwright.runners.runner import Runner

# TFDS's features decide how an example is encoded, so the other settings do not apply.
_SETTINGS = (
    *("format", "compression", "num_shards", "shard_size"),
    *("max_examples_per_split", "item_timeout"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StockOptions:
    """The options that only a stock builder has. Each is also a flag of `shardwright build`."""

    ignore_duplicates: bool = option(False, "keep one example for each key, instead of failing")
    download_dir: str | None = option(None, "default: DIR/downloads", metavar="DIR")
    register_checksums: bool = option(False, "record the checksums of the downloads")


def build(
    builder: dataset_builder.DatasetBuilder,
    source: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    update: bool = False,
    version: str | None = None,
    workers: int | None = None,
    beam_options: Sequence[str] | Any = None,
    beam_runner: Any = None,
    dry_run: bool = False,
    progress: bool = True,
    download_config: download.DownloadConfig | None = None,
    **options: Any,
) -> BuildResult:
    """Builds the dataset of any TFDS builder, or finishes a build that was cut off.

    Args:
      source: TFDS's `manual_dir`. A builder that only downloads needs none.
      overwrite: build again, although the version is finished.
      update: add the examples whose keys the finished dataset lacks.
      version: the version to write, in place of the builder's own.
      workers: local parallelism; by default every core.
      beam_options: Beam's PipelineOptions, or its command-line flags.
      beam_runner: a Beam runner, or its name.
      dry_run: check the options, but run and write nothing.
      progress: show progress on standard error.
      download_config: TFDS's options. The other arguments take precedence.
      **options: `format`, `compression`, `num_shards`, `shard_size`, `max_examples_per_split`,
        `item_timeout`, `ignore_duplicates`, `download_dir` and `register_checksums`. With
        `output_dir`, the dataset goes there in place of the builder's `data_dir`, which TFDS
        does not allow to be on S3.
    """
    if isinstance(builder, Builder):
        if given := [*options, *(["download_config"] if download_config else [])]:
            raise UsageError(
                f"{given[0]} is for stock builders; a Builder's constructor takes its options"
            )
        return builder.build(
            source,
            overwrite=overwrite,
            update=update,
            version=version,
            workers=workers,
            beam_options=beam_options,
            beam_runner=beam_runner,
            dry_run=dry_run,
            progress=progress,
        )
    if not isinstance(builder, dataset_builder.DatasetBuilder):
        raise UsageError(f"Give an instance of a TFDS builder, not {builder!r}")
    # These are late, so that reading a dataset through its builder does not import Beam.
    from shardwright.engine.generation.splits import check_buildable
    from shardwright.runners.runner import Runner

    check_buildable(builder, also_bypassed=["download_and_prepare"])
    request = make_request(builder, source, download_config, options)
    config = request.download_config
    runner = Runner(
        beam_options or config.beam_options, beam_runner or config.beam_runner, workers, dry_run
    )
    request = dataclasses.replace(
        request,
        folder=version_folder(request.folder, version),
        overwrite=overwrite or request.overwrite,
        update=update,
        show_progress=progress,
    )
    return _run(request, runner)


class GeneratorBasedBuilder(dataset_builder.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """TFDS's base class of this name, with our engine under `tfds build` and `tfds.load`."""

    def __init__(self, **arguments: Any) -> None:
        if (data_dir := arguments.get("data_dir")) and not can_tfds_open(os.fspath(data_dir)):
            raise UsageError(
                f"TFDS cannot open {data_dir}. Give it to `shardwright build` as --data-dir, or "
                "to shardwright.build as output_dir"
            )
        with patches.without_bucket_lookup():
            super().__init__(**arguments)

    def download_and_prepare(
        self,
        *,
        download_dir: Any = None,
        download_config: download.DownloadConfig | None = None,
        file_format: Any = None,
        permissions: Any = None,
    ) -> None:
        config = download_config or download.DownloadConfig()
        if config.download_mode == download.GenerateMode.UPDATE_DATASET_INFO:
            super().download_and_prepare(download_config=config)
            return
        folder = storage.absolute(self.data_dir)
        is_finished = (
            manifest.tfds_info(folder).get("splits") and Workspace(folder).is_target_taken()
        )
        if is_finished and not config.download_mode.overwrite_dataset:
            # This is every call of `tfds.load`, so it neither checks the shards nor imports Beam.
            self.assert_is_not_blocked()
            logging.info(
                "Reused the finished version in %s. Pass --overwrite to rebuild it.", folder
            )
            if not self.info.splits:
                _read_info(self)
            return
        from shardwright.engine.generation.splits import check_buildable
        from shardwright.runners.runner import Runner

        check_buildable(self)
        if file_format:
            self.info.set_file_format(file_format, override=True)
        request = make_request(self, None, config, {"download_dir": download_dir})
        runner = Runner(config.beam_options, config.beam_runner)
        for note in _run(dataclasses.replace(request, show_progress=True), runner).notes:
            logging.warning("%s", note)


def make_request(
    builder: Any,
    source: str | os.PathLike[str] | None,
    download_config: download.DownloadConfig | None,
    options: dict[str, Any],
) -> Request:
    from shardwright.engine.generation.request import Request

    config = download_config or download.DownloadConfig()
    options = dict(options)
    output_dir = storage.absolute(options.pop("output_dir", None) or builder.data_dir_root)
    if source is not None and not can_tfds_open(storage.absolute(source)):
        raise UsageError(
            f"{builder.name} reads its source through TFDS, which cannot open {source}. Copy it "
            "to this machine or to GCS"
        )
    own = {field.name for field in dataclasses.fields(StockOptions)}
    if unknown := options.keys() - own - set(_SETTINGS):
        raise UsageError(
            f"{builder.name} is a TFDS builder, which has no option {', '.join(sorted(unknown))}; "
            f"it has {', '.join(sorted([*own, *_SETTINGS]))}"
        )
    stock = StockOptions(**{name: options[name] for name in own & options.keys()})
    given = settings_of_download_config(config) | {k: v for k, v in options.items() if k not in own}
    own_format = builder.info.file_format.value
    given.setdefault("format", own_format)
    limit = given.get("max_examples_per_split")
    settings = Settings(**{**given, "max_examples_per_split": limit or None})
    config = config.replace(
        manual_dir=config.manual_dir if source is None else storage.absolute(source),
        num_shards=settings.num_shards,
        max_examples_per_split=limit,
        ignore_duplicates=config.ignore_duplicates or stock.ignore_duplicates,
        register_checksums=config.register_checksums or stock.register_checksums,
    )
    folder = storage.absolute(builder.data_dir)
    if output_dir != (own_root := storage.absolute(builder.data_dir_root)):
        folder = storage.join(output_dir, folder.removeprefix(f"{own_root}/"))
    if settings.format not in ("tfrecord", own_format):
        folder = folder_for_format(output_dir, folder, settings.format)
    return Request(
        builder=builder,
        folder=folder,
        settings=settings,
        given=frozenset(given),
        download_config=config,
        download_dir=stock.download_dir,
        overwrite=config.download_mode.overwrite_dataset,
    )


def _run(request: Request, runner: Runner) -> BuildResult:
    from shardwright.engine.generation import build as generation

    builder = request.builder
    if request.download_config.max_examples_per_split == 0:
        if not runner.dry_run:
            generation.write_description_only(builder, request.folder)
        return BuildResult.planned(
            request.folder, (), (), ["As in TFDS, a limit of 0 generates nothing."]
        )
    info, own_folder = builder.info, storage.absolute(builder.data_dir)
    before = dict(vars(info))
    if manifest.tfds_info(own_folder):
        # The constructor has read an earlier build's class names and metadata into `info`.
        declared = builder._info()  # noqa: SLF001
        declared.set_file_format(info.file_format, override=True)
        vars(info).update(vars(declared))
    try:
        result = generation.build(request, runner)
    finally:
        after = dict(vars(info))
        vars(info).update(before)
    if result.committed and request.folder == own_folder:
        vars(info).update(after)
        _read_info(builder)
        builder._post_download_and_prepare_hook()  # noqa: SLF001
    return result


def _read_info(builder: Any) -> None:
    """Makes `builder.info` and `builder.as_dataset` see a dataset that is newer than they are."""
    builder.info.read_from_directory(builder.data_dir)
    vars(builder).pop("_example_specs", None)
