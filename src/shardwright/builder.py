"""`shardwright.Builder`: a TFDS builder whose build is ours."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from absl import logging
from google.protobuf import json_format
from tensorflow_datasets.core import constants, dataset_builder, download
from tensorflow_datasets.core import features as tfds_features

from shardwright import formats, storage
from shardwright.builder_options import (
    folder_for_format,
    format_name_of,
    settings_of_download_config,
    split_options,
)
from shardwright.errors import ShardwrightError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds import info as infos
from shardwright.formats.tfds import patches
from shardwright.reading_builder import ReadingBuilder, can_tfds_open
from shardwright.sources.base import Item, Listing, Source
from shardwright.sources.functions import FunctionSource
from shardwright.storage.input_file import InputFile
from shardwright.util.options import check_dataset_name
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import remove_source_text, version_folder

if TYPE_CHECKING:
    from shardwright.runners.runner import Runner


patches.fix_downloading()
patches.fix_publishing()


class Config(dataset_builder.BuilderConfig):
    """A TFDS config whose other keywords are options of the builder.

    `tfds build --config '{"name": "avro", "compression": "snappy"}'` makes one.
    """

    def __init__(
        self, name: str = "tfrecord", description: str | None = None, **options: Any
    ) -> None:
        super().__init__(name=name, description=description)
        self.options = options


class Builder(ReadingBuilder, skip_registration=True):  # type: ignore[call-arg]
    """The base class of a dataset's definition. docs/builders.md shows how to write one.

    A subclass gives `FEATURES` or `features`, and either `items` and `examples` or a `source`.

    Args:
      data_dir: where datasets go; by default TFDS's.
      config: one of `BUILDER_CONFIGS`, or a format: "tfrecord", "avro" or "array_record".
      file_format: the format, for a config that is not named after one.
      name: the dataset's name; by default the class's, in snake case.
      **options: the options of `shardwright build` that shape the data, such as `num_shards`,
        `compression` or `short_side`, and the fields of the class's `OPTIONS`.
    """

    VERSION = "1.0.0"
    # Only the default, since `tfds build` builds every config that is listed.
    BUILDER_CONFIGS: ClassVar[list[Any]] = [Config("tfrecord")]
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Give the folder to build from as --manual_dir."
    SUPERVISED_KEYS: ClassVar[tuple[str, str] | None] = None
    # A dataclass of the builder's own options. An instance of it is `self.options`.
    OPTIONS: ClassVar[type | None] = None
    FEATURES: ClassVar[Mapping[str, Any]] = {}

    def features(self, listing: Listing) -> Mapping[str, Any] | tfds_features.FeaturesDict:
        """The TFDS features of the examples, by name, for when they depend on what was found."""
        return self.FEATURES or self._declared_info.features or {}

    def items(self, root: str) -> Iterable[Any] | Listing:
        """Lists the input on the launcher, as Items, paths or found files, or as a Listing.

        `root` is `SOURCE` on the command line, or TFDS's `manual_dir`.
        """
        raise UsageError(f"{type(self).__name__} must define `items` and `examples`, or `source`")

    @staticmethod
    def examples(item: Item, files: Sequence[InputFile]) -> Iterable[Any]:
        """Yields an item's examples, on a worker. See `Source.load`."""
        raise NotImplementedError

    @staticmethod
    def setup() -> Any:
        """Runs once in each process that calls `examples`, before its first call.

        A result other than None, such as a model, becomes the third argument of `examples`.
        """

    def source(self, root: str) -> Source:
        """What lists and loads `root`. By default, `items` and `examples`."""
        examples = inspect.getattr_static(self, "examples")
        if not isinstance(examples, staticmethod) or examples is vars(Builder)["examples"]:
            raise UsageError(
                f"{type(self).__name__} must define `examples(item, files)` as a @staticmethod: it "
                "runs on workers, which never get the builder. Put what it needs in `item.meta`."
            )
        setup = inspect.getattr_static(self, "setup")
        is_hook = isinstance(setup, staticmethod) and setup is not vars(Builder)["setup"]
        return FunctionSource(
            root, self.items, examples.__func__, setup.__func__ if is_hook else None
        )

    @functools.cached_property
    def dl_manager(self) -> download.DownloadManager:
        """TFDS's download manager, for `items`. It keeps its files in `<data_dir>/downloads`."""
        folder, config = self._downloading
        if not (folder or can_tfds_open(self.data_dir)):
            folder = os.path.join(constants.get_default_data_dir(), "downloads")
        return self._make_download_manager(folder, config)

    def __init__(
        self,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        config: str | Config | None = None,
        version: Any = None,
        name: str | None = None,
        file_format: Any = None,
        **options: Any,
    ) -> None:
        self.name: str = self.name if name is None else name
        check_dataset_name(self.name)
        chosen, format_name = self._choose_config(config, format_name_of(file_format))
        merged = {**getattr(chosen, "options", {}), **options}
        self.settings, self.options = split_options(self.name, format_name, merged, self.OPTIONS)
        data_dir = storage.absolute(data_dir) if data_dir else None
        self._downloading: tuple[Any, Any] = None, download.DownloadConfig()
        with patches.without_bucket_lookup():
            super().__init__(data_dir=data_dir, config=chosen, version=version)
        self._constructed = True
        self._original_state.update(name=name, file_format=file_format, **options)

    def _choose_config(self, config: Any, format_name: str) -> tuple[Any, str]:
        """Returns the config and the format. A config that is named after a format sets it."""
        listed = {each.name: each for each in self.BUILDER_CONFIGS}
        config = config or self.get_default_builder_config() or Settings.format
        name = getattr(config, "name", config)
        if name in formats.NAMES and format_name not in (name, Settings.format):
            config = name = format_name
        if isinstance(config, str):
            if name not in (known := dict.fromkeys([*listed, *formats.NAMES])):
                raise UsageError(
                    f"The config or format must be one of {', '.join(known)}; got {name!r}"
                )
            config = listed.get(name) or Config(name)
        return config, name if name in formats.NAMES else format_name

    def _build_data_dir(self, given_data_dir: str | None) -> tuple[str, str]:
        root, folder = super()._build_data_dir(given_data_dir)
        if self.settings.format in (Settings.format, self.builder_config.name):
            return root, folder
        return root, folder_for_format(root, folder, self.settings.format)

    def build(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        repair: bool = False,
        update: bool = False,
        version: str | None = None,
        workers: int | None = None,
        beam_options: Sequence[str] | Any = None,
        beam_runner: Any = None,
        dry_run: bool = False,
        progress: bool = True,
    ) -> BuildResult:
        """Builds the dataset from `source`, or finishes a build that was cut off.

        Args:
          source: a builder that only downloads needs none.
          overwrite: replace a finished dataset whose inputs or settings differ.
          repair: only rebuild the damaged shards of a finished dataset.
          update: apply the source's changes to the finished dataset, and keep its other shards.
          version: the version to write, in place of the builder's own.
          workers: local parallelism; by default every core.
          beam_options: Beam's PipelineOptions, or its command-line flags.
          beam_runner: a Beam runner, or its name.
          dry_run: check and plan, but submit and write nothing.
          progress: show a bar on standard error.
        """
        runner = _runner(beam_options, beam_runner, workers, dry_run)
        self._downloading = None, download.DownloadConfig(manual_dir=source)
        how = runner, overwrite, progress, repair, update, version
        if source is not None:
            return self._build(self.settings, source, *how)
        needs_one = f"{self.name} needs a SOURCE: the folder or file to build from"
        if type(self).items is Builder.items:
            raise UsageError(needs_one)
        root = storage.absolute(self.data_dir_root / "downloads/manual")  # TFDS's default.
        try:
            return self._build(self.settings, root, *how)
        except (ShardwrightError, FileNotFoundError) as error:
            if root not in str(error) or storage.get_filesystem(root).has_files(root):
                raise
            raise UsageError(f"{needs_one}. Without one: {error}") from error

    def download_and_prepare(
        self,
        *,
        download_dir: Any = None,
        download_config: download.DownloadConfig | None = None,
        file_format: Any = None,
        permissions: Any = None,
    ) -> None:
        """TFDS's way into `build`. The source is `download_config.manual_dir`."""
        if format_name_of(file_format) not in (Settings.format, self.settings.format):
            raise UsageError(
                f"To write {file_format}, give file_format to the builder's constructor"
            )
        config = download_config or download.DownloadConfig()
        if config.download_mode == download.GenerateMode.UPDATE_DATASET_INFO:
            self._description().with_stored_features().refresh(manifest.load(self.data_dir))
            return
        if config.max_examples_per_split == 0:
            if not storage.get_filesystem(self.data_dir).has_files(self.data_dir):
                described = json_format.MessageToJson(self.info.as_proto, sort_keys=True)
                storage.write(storage.join(self.data_dir, manifest.TFDS_INFO), described.encode())
            return  # As in TFDS, nothing is generated.
        self._downloading = download_dir, config
        overwrite = config.download_mode.overwrite_dataset
        root = config.manual_dir
        if root is None:
            if not overwrite and manifest.find(self.data_dir):
                if download_config:  # `tfds build` gives one, and may publish the dataset next.
                    for note in remove_source_text(storage.absolute(self.data_dir)):
                        logging.warning("%s", note)
                return  # As `tfds.load` calls it: with no source, there is nothing to compare.
            root = f"{download_dir or self.data_dir_root / 'downloads'}/manual"
            if not storage.get_filesystem(root).remote:
                # TFDS asserts that the folder has files. `DatasetBuilderTestCase` replaces it.
                with contextlib.suppress(AssertionError):
                    root = os.fspath(self.dl_manager.manual_dir)
            may_download = type(self).items is not Builder.items
            if not may_download and not storage.get_filesystem(root).has_files(root):
                raise UsageError(
                    f"{self.data_dir} is not built yet. Give the source as --manual_dir, or as "
                    "download_config=tfds.download.DownloadConfig(manual_dir=...)"
                )
        settings = dataclasses.replace(self.settings, **settings_of_download_config(config))
        runner = _runner(config.beam_options, config.beam_runner)
        result = self._build(settings, root, runner, overwrite, progress=True)
        for note in result.notes:
            logging.warning("%s", note)
        if result.skipped:
            where = manifest.skipped_list_name(len(result.skipped))
            logging.warning("Left out %d inputs; %s lists them.", len(result.skipped), where)

    def _build(
        self,
        settings: Settings,
        root: str | os.PathLike[str],
        runner: Runner,
        overwrite: bool,
        progress: bool,
        repair: bool = False,
        update: bool = False,
        version: str | None = None,
    ) -> BuildResult:
        from shardwright.engine import (
            launcher,  # Late: reading through a builder needs no Beam.
            updates,  # Late: reading through a builder needs no Beam.
        )

        own = self._description()
        folder = version_folder(own.folder, version)
        request = launcher.BuildRequest(
            source=self.source(storage.absolute(root)),
            features=self.features,
            description=dataclasses.replace(
                own, folder=folder, version=str(version or own.version)
            ),
            settings=settings,
            overwrite=overwrite,
            repair=repair,
            show_progress=progress,
        )
        result = updates.build(request, runner, update)
        for cached in ("_stored_info", "_example_specs", "dl_manager"):
            self.__dict__.pop(cached, None)
        return result

    def _basic_description(self) -> infos.Description:
        config, default = self.builder_config, self.get_default_builder_config()
        details = {"releaseNotes": self.release_notes, "configDescription": config.description}
        return infos.Description(
            name=self.name,
            config=config.name,
            format=self.settings.format,
            default_config=default.name if default else Settings.format,
            version=str(self.version),
            folder=storage.absolute(self.data_dir),
            text=type(self).__doc__,
            supervised_keys=self.SUPERVISED_KEYS,
            details={key: value for key, value in details.items() if value},
        )


def _runner(
    beam_options: Any, beam_runner: Any, workers: int | None = None, dry_run: bool = False
) -> Runner:
    # Late, so that reading a dataset through its builder does not import Beam.
    from shardwright.runners.runner import Runner

    return Runner(beam_options, beam_runner, workers, dry_run)
