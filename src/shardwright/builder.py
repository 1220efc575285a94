"""The two base classes of a builder, and `build`, which builds any TFDS builder."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from absl import logging
from etils import epath
from google.protobuf import json_format
from tensorflow_datasets.core import constants, dataset_builder, download
from tensorflow_datasets.core import features as tfds_features

from shardwright import dataset as datasets
from shardwright import formats, storage
from shardwright.engine import lifecycle
from shardwright.engine.from_tfds.path_contract import parses_by_path
from shardwright.engine.from_tfds.request import (
    TfdsRequest,
    can_tfds_open,
    folder_for_format,
    read_info,
    settings_of_download_config,
)
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, DatasetError, ShardwrightError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds import gcs_paths, patches
from shardwright.formats.tfds import info as infos
from shardwright.formats.tfds.description import is_readable_by_tfds
from shardwright.runners import fingerprint, user_code
from shardwright.sources.base import Item, Listing, Source
from shardwright.sources.functions import FunctionSource, accepts
from shardwright.storage.input_file import InputFile
from shardwright.util.options import check_dataset_name
from shardwright.writer import ledger
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import version_folder
from shardwright.writer.workspace import Workspace

patches.fix_gcs_client()
patches.fix_publishing()


@gcs_paths.through_our_client()
def build(
    builder: dataset_builder.DatasetBuilder,
    source: str | os.PathLike[str] | None = None,
    *,
    download_config: download.DownloadConfig | None = None,
    **options: Any,
) -> BuildResult:
    """Builds the dataset of any TFDS builder, or finishes a build that was cut off.

    Args:
      builder: an instance of a stock TFDS builder, or of a `shardwright.Builder`.
      source: the folder or file to build from, which is TFDS's `manual_dir`. A builder that only
        downloads needs none.
      download_config: TFDS's options, for a stock builder. The other arguments take precedence.
      **options: those below. A stock builder also takes `format`, `compression`, `num_shards`,
        `shard_size`, `max_examples_per_split`, `item_timeout`, `ignore_duplicates`, `download_dir`
        and `register_checksums`, and if it parses by path, `on_error` and `max_skipped`. With
        `output_dir`, its dataset goes there in place of its `data_dir`, which TFDS does not allow
        to be on S3.

    Keyword Args:
      overwrite: replace a finished dataset whose inputs, code or settings differ.
      update: apply the source's changes to the finished dataset, and keep its other shards.
      missing: "keep" or "remove" the stored examples that an update's source no longer gives. It is
        needed where a TFDS builder omits stored keys, or a split or most of a dataset would go.
      repair: only rebuild the damaged shards of a finished dataset. A stock builder cannot.
      version: the version to write, in place of the builder's own.
      processes: declares that the builder's `examples`, or a stock builder's own features, are
        stateless. A local build then runs them in a process for each core.
      stage: files to send to the workers, which find them beside the builder's module.
      workers: local parallelism; by default every core.
      beam_options: Beam's PipelineOptions, or its command-line flags.
      beam_runner: a Beam runner, or its name.
      no_flush: do not wait for the disk before the commit.
      dry_run: check and plan, but submit and write nothing.
      progress: show progress on standard error. It is on by default.
    """
    if not isinstance(builder, dataset_builder.DatasetBuilder):
        raise UsageError(f"Give an instance of a TFDS builder, not {builder!r}")
    how = {name: options.pop(name) for name in BuildOptions.names() & options.keys()}
    if not isinstance(builder, Builder):
        request = TfdsRequest.of(builder, source, download_config, options, how.get("version"))
        return _build_stock(request, BuildOptions(**how), bypassed=["download_and_prepare"])
    if options or download_config:
        raise UsageError(
            f"{next(iter(options), 'download_config')} is for stock builders; a Builder's "
            "constructor takes its options"
        )
    return builder.build(source, **how)


class Config(dataset_builder.BuilderConfig):
    """A TFDS config whose other keywords are options of the builder.

    `tfds build --config '{"name": "avro", "compression": "snappy"}'` makes one.
    """

    def __init__(
        self, name: str = "tfrecord", description: str | None = None, **options: Any
    ) -> None:
        super().__init__(name=name, description=description)
        self.options = options


class Builder(dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """The base class of a dataset's definition. docs/builders.md shows how to write one.

    A subclass gives `FEATURES` or `features`, and either `items` and `examples` or a `source`.

    Args:
      data_dir: where datasets go; by default TFDS's.
      config: one of `BUILDER_CONFIGS`, or a format: "tfrecord", "avro" or "array_record".
      file_format: the format, for a config that is not named after one.
      version: one of the class's versions; by default `VERSION`.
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
    # Whether `examples` is stateless, so that a process for each core can run it.
    PROCESSES: ClassVar[bool] = False

    _constructed = False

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
        """Runs once for each build in each process that calls `examples`, before its first call.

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
        if not (isinstance(setup, staticmethod) and accepts(setup.__func__, 0)):
            raise UsageError(
                f"The `setup` of {type(self).__name__} must be a @staticmethod that takes no "
                "argument. If it is a helper of your own, give it another name."
            )
        has_setup = setup is not vars(Builder)["setup"]
        return FunctionSource(
            root, self.items, examples.__func__, setup.__func__ if has_setup else None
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
        chosen, format_name = self._choose_config(config, _format_name_of(file_format))
        merged = {**getattr(chosen, "options", {}), **options}
        self.settings, self.options = _split_options(self.name, format_name, merged, self.OPTIONS)
        data_dir = storage.absolute(data_dir) if data_dir else None
        self._downloading: tuple[Any, Any] = None, download.DownloadConfig()
        with patches.without_bucket_lookup(), gcs_paths.through_our_client():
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
            known = dict.fromkeys([*listed, *formats.NAMES])
            if name not in known:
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

    @gcs_paths.through_our_client()
    def build(self, source: str | os.PathLike[str] | None = None, **options: Any) -> BuildResult:
        """Builds the dataset, or finishes a build that was cut off.

        Args:
          source: the folder or file to build from. A builder that only downloads needs none.
          **options: the keyword arguments that `shardwright.build` documents, such as `overwrite`,
            `update` and `workers`.
        """
        how = BuildOptions(**options)
        self._downloading = None, download.DownloadConfig(manual_dir=source)
        if source is not None:
            return self._build(source, self.settings, how)
        needs_one = f"{self.name} needs a SOURCE: the folder or file to build from"
        if type(self).items is Builder.items:
            raise UsageError(needs_one)
        root = storage.absolute(self.data_dir_root / "downloads/manual")  # TFDS's default.
        try:
            return self._build(root, self.settings, how)
        except (ShardwrightError, FileNotFoundError) as error:
            if root not in str(error) or storage.get_filesystem(root).has_files(root):
                raise
            raise UsageError(f"{needs_one}. Without one: {error}") from error

    @gcs_paths.through_our_client()
    def download_and_prepare(
        self,
        *,
        download_dir: Any = None,
        download_config: download.DownloadConfig | None = None,
        file_format: Any = None,
        permissions: Any = None,
    ) -> None:
        """TFDS's way into `build`. The source is `download_config.manual_dir`."""
        if _format_name_of(file_format) not in (Settings.format, self.settings.format):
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
        options = _with_download_config(BuildOptions(), config)
        if config.manual_dir is None and not options.overwrite and manifest.find(self.data_dir):
            if not download_config:  # `tfds.load` gives none, and only wants to read.
                return
            if not self._has_items_without_source(download_dir):
                self._require_same_code()
                return
        settings = dataclasses.replace(self.settings, **settings_of_download_config(config))
        root = config.manual_dir or self._default_source(download_dir)
        _log(self._build(root, settings, options))

    def _default_source(self, download_dir: Any) -> str:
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
        return root

    def _has_items_without_source(self, download_dir: Any) -> bool:
        """A builder that downloads its inputs has, and so can be compared in full."""
        try:
            root = storage.absolute(self._default_source(download_dir))
            return bool(self.source(root).list().items)
        except (ShardwrightError, FileNotFoundError) as error:
            logging.info(
                "Only the code of %s is compared, for lack of a source: %s", self.name, error
            )
            return False

    def _require_same_code(self) -> None:
        folder = storage.absolute(self.data_dir)
        lifecycle.remove_source_text(folder)
        stored = ledger.read_origin(folder, manifest.load(folder)).code
        code = user_code.find_user_code(self.source(folder))
        if stored and not set(fingerprint.hashes_of_files(code)) <= set(stored):
            raise BuildError(
                f"{folder} was built by other builder code. Pass --overwrite to replace it."
            )

    def _build(
        self, root: str | os.PathLike[str], settings: Settings, options: BuildOptions
    ) -> BuildResult:
        # These are late, so that reading a dataset through its builder does not import Beam.
        from shardwright.engine import from_source
        from shardwright.engine.planning import SourceRequest

        own, source = self._description(), self.source(storage.absolute(root))
        request = SourceRequest(
            source=source,
            features=self.features,
            description=dataclasses.replace(
                own,
                folder=version_folder(own.folder, options.version),
                version=str(options.version or own.version),
            ),
            settings=settings,
            code=user_code.with_staged(user_code.find_user_code(source), self, options.stage),
        )
        result = from_source.build(request, _with_declarations(options, self))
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

    def _description(self) -> infos.Description:
        """Adds what the `_info` of a subclass declares, such as a citation."""
        basic, declared = self._basic_description(), self._declared_info
        described = json_format.MessageToDict(declared.as_proto)
        return dataclasses.replace(
            basic,
            text=declared.description or basic.text,
            supervised_keys=basic.supervised_keys or declared.supervised_keys,
            details={**basic.details, **infos.details_of(described)},
            values=declared.metadata,
        )

    @functools.cached_property
    def _declared_info(self) -> infos.Info:
        return self._info()

    @functools.cached_property
    def _stored_info(self) -> infos.Info:
        try:
            stored = manifest.find(self.data_dir)
            if stored:
                description = self._description().with_stored_features()
                if isinstance(description.values, dict):
                    description.values.update(infos.stored_values(self.data_dir) or {})
                return description.info(stored)
        except (DatasetError, FileNotFoundError, ValueError) as error:
            # Not raised, or nothing could overwrite it. Building and reading both report it.
            logging.warning("Ignoring the dataset in %s: %s", self.data_dir, error)
        return self._declared_info

    # What follows overrides TFDS. Its constructor looks at `info` and `data_path`, and for gs://
    # it would import TensorFlow to do so; until it is done, both stand for "nothing there".

    @property
    def info(self) -> infos.Info:
        return self._stored_info if self._constructed else self._info()

    @property
    def data_path(self) -> epath.Path:
        return epath.Path(self.data_dir if self._constructed else "/nonexistent")

    def _info(self) -> infos.Info:
        return self._basic_description().info(None)

    def _create_builder_config(self, builder_config: Any, version: Any) -> Any:
        return builder_config

    def is_prepared(self) -> bool:
        files = storage.get_filesystem(self.data_dir)
        return manifest.FILE_NAME in files.names(self.data_dir)

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("TFDS's own build cannot resume; call download_and_prepare or build")

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if not can_tfds_open(self.data_dir):
            raise UsageError(
                f"TFDS cannot open {self.data_dir}; use shardwright.open(path).to_tf()"
            )
        return super().as_dataset(*args, **kwargs)

    def _as_dataset(
        self, split: Any, decoders: Any = None, read_config: Any = None, shuffle_files: bool = False
    ) -> Any:
        stored = manifest.load(self.data_dir)
        if is_readable_by_tfds(stored) and stored.settings["format"] == "tfrecord":
            return super()._as_dataset(split, decoders, read_config, shuffle_files)
        if decoders or shuffle_files or getattr(read_config, "input_context", None):
            raise UsageError(
                "decoders, shuffle_files and input_context need uncompressed TFRecord; for "
                f"{self.data_dir}, start from shardwright.open(path).to_tf()"
            )
        return datasets.open(self.data_dir, split, decode=True).to_tf()


class GeneratorBasedBuilder(dataset_builder.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """TFDS's base class of this name, with our engine under `tfds build` and `tfds.load`.

    Args:
      **arguments: those of TFDS's class, such as `data_dir`, `config` and `version`.
    """

    # Whether the builder's own features are stateless, so that other processes can run them.
    PROCESSES: ClassVar[bool] = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        """A builder that parses by path needs neither of TFDS's two methods."""
        for name in ("_split_generators", "_generate_examples"):
            if parses_by_path(cls) and getattr(getattr(cls, name), "__isabstractmethod__", False):
                setattr(cls, name, None)
        super().__init_subclass__(**arguments)

    def __init__(self, **arguments: Any) -> None:
        data_dir = arguments.get("data_dir")
        if data_dir and not can_tfds_open(os.fspath(data_dir)):
            raise UsageError(
                f"TFDS cannot open {data_dir}. Give it to `shardwright build` as --data-dir, or "
                "to shardwright.build as output_dir"
            )
        with patches.without_bucket_lookup(), gcs_paths.through_our_client():
            super().__init__(**arguments)

    @gcs_paths.through_our_client()
    def download_and_prepare(
        self,
        *,
        download_dir: Any = None,
        download_config: download.DownloadConfig | None = None,
        file_format: Any = None,
        permissions: Any = None,
    ) -> None:
        """TFDS's way into `shardwright.build`. With no `download_config`, it only loads."""
        config = download_config or download.DownloadConfig()
        if config.download_mode == download.GenerateMode.UPDATE_DATASET_INFO:
            super().download_and_prepare(download_config=config)
            return
        folder = storage.absolute(self.data_dir)
        has_splits = manifest.tfds_info(folder).get("splits")
        if not download_config and has_splits and Workspace(folder).is_target_taken():
            # This is every call of `tfds.load`, so it neither checks the shards nor imports Beam.
            self.assert_is_not_blocked()
            if not self.info.splits:
                read_info(self)
            return
        if file_format:
            self.info.set_file_format(file_format, override=True)
        request = TfdsRequest.of(self, None, config, {"download_dir": download_dir})
        _log(_build_stock(request, BuildOptions()))


def _build_stock(
    request: TfdsRequest, options: BuildOptions, bypassed: Sequence[str] = ()
) -> BuildResult:
    """`bypassed` names more methods of TFDS's write, which the builder must not override."""
    # These are late, so that reading a dataset through its builder does not import Beam.
    from shardwright.engine.from_tfds import build as from_tfds
    from shardwright.engine.from_tfds.splits import check_buildable

    check_buildable(request.builder, bypassed)
    options = _with_download_config(options, request.download_config)
    return from_tfds.build(request, _with_declarations(options, request.builder))


def _with_download_config(options: BuildOptions, config: download.DownloadConfig) -> BuildOptions:
    return dataclasses.replace(
        options,
        overwrite=options.overwrite or config.download_mode.overwrite_dataset,
        beam_options=options.beam_options or config.beam_options,
        beam_runner=options.beam_runner or config.beam_runner,
    )


def _with_declarations(options: BuildOptions, builder: object) -> BuildOptions:
    # A stock builder may have an attribute of this name for a purpose of its own.
    is_stateless = options.processes or getattr(builder, "PROCESSES", False) is True
    return dataclasses.replace(options, processes=is_stateless)


def _log(result: BuildResult) -> None:
    """TFDS's `download_and_prepare` returns nothing."""
    for note in result.notes:
        logging.warning("%s", note)
    if result.skipped:
        where = manifest.skipped_list_name(len(result.skipped))
        logging.warning("Left out %d inputs; %s lists them.", len(result.skipped), where)


def _split_options(
    builder_name: str, format_name: str, options: dict[str, Any], source_options: type | None
) -> tuple[Settings, Any]:
    """Deals a builder's keyword arguments out to the settings and to the source's options."""
    ours = {field.name for field in dataclasses.fields(Settings)} - {"format"}
    its = {field.name for field in dataclasses.fields(source_options)} if source_options else set()
    unknown = options.keys() - ours - its
    if unknown:
        raise UsageError(
            f"{builder_name} has no option {', '.join(sorted(unknown))}; "
            f"it has {', '.join(sorted(ours | its))}"
        )
    settings = Settings(format=format_name, **{k: v for k, v in options.items() if k in ours})
    if not source_options:
        return settings, None
    return settings, source_options(**{k: v for k, v in options.items() if k in its})


def _format_name_of(file_format: Any) -> str:
    name = getattr(file_format, "value", file_format) or Settings.format
    if name not in formats.NAMES:
        raise UsageError(f"Cannot write {name}; choose one of {', '.join(formats.NAMES)}")
    return name


patches.fix_overwriting(Builder, GeneratorBasedBuilder)
