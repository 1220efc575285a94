"""Renders the page from the templates."""

import base64
import contextlib
import hashlib
import importlib.resources
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from markupsafe import Markup

from shardwright.formats.statistics.duplicates import train_first
from shardwright.util.terminal import printable

from .. import bar_geometry, episodes
from ..formatting import format_count, format_rate, format_size
from ..saved_throughput import rate_groups
from ..statistics import StatisticsResult, short_type
from . import charts, media, snippets
from .samples import Sampler

# This matches the folders of an absolute path, which may have spaces in their names.
_FOLDERS = re.compile(r"""(?<![^\s('"])/(?:[^;\n]*/)?""")


def render(result: StatisticsResult, throughput: Mapping[str, Any] | None, path: str) -> str:
    """Returns the page of a dataset's statistics, and of its saved throughput report, if any.

    `path` is the dataset's path as the user gave it. The page reveals no other path.
    """
    dataset = result.dataset
    with contextlib.ExitStack() as stack:
        splits = {
            name: stack.enter_context(contextlib.closing(dataset.view(name)))
            for name in result.splits
        }
        sampler = Sampler(splits)
        samples = sampler.samples()
        groups = result.duplicates["groups"] if result.duplicates else []
        duplicates = [(group, sampler.duplicate(group)) for group in groups]
    shown = [*samples, *(sample for _, sample in duplicates)]
    style, script = _asset("page.css"), _asset("page.js")
    environment = _environment()
    environment.filters["as_given"] = lambda message: message.replace(dataset.path, path)
    return environment.get_template("page.html").render(
        data=result,
        path=path,
        order=train_first(result.splits),
        skipped=[{k: _FOLDERS.sub("…/", v) for k, v in each.items()} for each in result.skipped],
        sampler=sampler,
        samples=samples,
        duplicates=duplicates,
        unreadable=list({(s.split, s.position): s for s in shown if s.problems}.values()),
        throughput=throughput,
        rates=rate_groups(throughput) if throughput else {},
        programs=snippets.programs(dataset, sampler.media, path, result.sounds),
        excerpt_seconds=media.EXCERPT_SECONDS,
        style=style,
        script=script,
        policy=(
            f"default-src 'none'; img-src data:; media-src data:; style-src {_hash(style)}; "
            f"script-src {_hash(script)}; base-uri 'none'; form-action 'none'"
        ),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        # A control character, or a file name that is not UTF-8, is shown as its escape.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, episodes=episodes, geometry=bar_geometry)
    environment.filters.update(
        number=_number, counted=format_count, size=format_size, measure=_measure, type=short_type
    )
    return environment


def _asset(name: str) -> Markup:
    file = importlib.resources.files(__package__) / "templates" / name
    return Markup(file.read_text(encoding="utf-8"))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else format_rate(value, 1)


def _measure(value: float, name: str) -> str:
    """Formats a value of the distribution `name` in a suitable unit."""
    if name.endswith(": milliseconds"):
        return f"{value / 3.6e6:,.1f} h" if value >= 3.6e6 else f"{value / 1000:,.2f} s"
    return format_size(value) if name.endswith(": bytes") else _number(value)
