"""The commands that take a builder: `build`, `preflight` and `schema`."""

import argparse
import time
from typing import Any

import shardwright
from shardwright import formats
from shardwright.builder import Builder
from shardwright.engine.from_tfds.request import can_tfds_open
from shardwright.engine.options import BuildOptions
from shardwright.errors import ShardwrightError, UsageError
from shardwright.formats.settings import Settings
from shardwright.schema import notation
from shardwright.writer.result import BuildResult

from .. import build, find_builder
from . import flags
from .report import Report, print_notes
from .summaries import build_report, throughput_report

_THROUGHPUT_SHARDS = 32
_THROUGHPUT_SECONDS = 0.5


def run(options: argparse.Namespace) -> Report:
    """Builds the dataset, and then briefly measures how fast it reads."""
    started = time.perf_counter()
    builder, stock_options = _builder(options)
    how = vars(_build_options(options))
    result = shardwright.build(builder, options.source, **how, **stock_options)
    print_notes(result.notes)
    built = build_report(result, time.perf_counter() - started)
    text = f"{built.text}\n\n{result.path}"
    if options.no_throughput or not result.committed:
        return Report(text, built.data)
    try:
        measured = _measure(result, options)
    except ShardwrightError as error:
        failure = f"The dataset was built, but the read-throughput stage failed: {error}"
        return Report(text, built.data, failure)
    return Report(
        f"{built.text}\n\n{measured.text}\n\n{result.path}",
        {**built.data, "throughput": measured.data},
    )


def run_preflight(options: argparse.Namespace) -> Report:
    from shardwright.runners.preflight import describe  # This imports Beam.

    builder, stock_options = _builder(options)
    result = build.preflight(
        builder, options.source, options.data_dir, _build_options(options), **stock_options
    )
    problems = [problem.text for problem in result.problems]
    data = {"ok": not problems, "problems": problems, "notes": result.notes}
    if problems:
        text = "\n".join([f"Problems found: {len(problems)}", *result.notes])
        return Report(text, data, describe(result.problems))
    lines = ["Ready: the options, the storage and the code are valid.", *result.notes]
    return Report("\n".join(lines), data)


def run_schema(options: argparse.Namespace) -> Report:
    result = build.infer_schema(_builder(options)[0], options.source)
    print_notes(result.notes)
    data = {field.name: notation.written(field) for field in result.fields}
    return Report(notation.to_text(result.fields), data)


def _build_options(parsed: argparse.Namespace) -> BuildOptions:
    """Each of these flags has the name of its option."""
    given = {name: value for name, value in vars(parsed).items() if name in BuildOptions.names()}
    return BuildOptions(**given, beam_options=parsed.beam_flags)


def _builder(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Returns the builder, and the options that its constructor does not take."""
    kind, given = options.builder_class, flags.given(options)
    if not issubclass(kind, Builder):
        arguments = find_builder.catalog_arguments(options.builder, kind)
        if options.config and arguments.setdefault("config", options.config) != options.config:
            raise UsageError(f"{options.builder} names a config, and --config names another")
        if options.data_dir and not can_tfds_open(options.data_dir):
            given["output_dir"] = options.data_dir
            return build.stock_builder(kind, None, arguments), given
        return build.stock_builder(kind, options.data_dir, arguments), given
    config, format_name = options.config, given.pop("format", None)
    names = [each.name for each in kind.BUILDER_CONFIGS] or [Settings.format]
    if not config and set(names) <= set(formats.NAMES):
        config = format_name or kind.DEFAULT_BUILDER_CONFIG_NAME or names[0]
    elif format_name:
        given["file_format"] = format_name
    return kind(data_dir=options.data_dir, config=config, **given), {}


def _measure(result: BuildResult, options: argparse.Namespace) -> Report:
    """A cluster reads a sample of the shards. This machine reads the largest split for a moment."""
    from .. import throughput

    runner = _build_options(options).runner
    if not (runner.is_local or runner.makes_template or runner.dry_run):
        return throughput_report(
            throughput.run(result.path, runner=runner, max_shards=_THROUGHPUT_SHARDS)
        )
    largest = max(result.splits, key=lambda split: result.splits[split]["examples"])
    return throughput_report(
        throughput.run(result.path, largest, seconds=_THROUGHPUT_SECONDS, workers=options.workers)
    )
