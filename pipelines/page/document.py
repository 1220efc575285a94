"""Puts the page together."""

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
from shardwright.terminal import printable

from ..inspection import Inspection, throughput_groups, type_words
from ..rate_tables import figure
from ..report import size
from . import charts, media, snippets
from .samples import Sampler

# The folders of an absolute path, which may have spaces in their names.
_FOLDERS = re.compile(r"""(?<![^\s('"])/(?:[^;\n]*/)?""")


def render(inspection: Inspection, data: Mapping[str, Any], path: str) -> str:
    """`path` is the dataset's as the user gave it: the page shows no other."""
    with contextlib.ExitStack() as stack:
        splits = {name: stack.enter_context(inspection.open(name)) for name in data["splits"]}
        sampler = Sampler(inspection, splits)
        samples = sampler.samples()
        groups = data["duplicates"]["groups"] if data["duplicates"] else []
        duplicates = [(group, sampler.duplicate(group)) for group in groups]
    shown = [*samples, *(sample for _, sample in duplicates)]
    style, script = _asset("page.css"), _asset("page.js")
    environment = _environment()
    environment.filters["as_given"] = lambda message: message.replace(inspection.path, path)
    return environment.get_template("page.html").render(
        data=data,
        path=path,
        order=train_first(data["splits"]),
        is_ours=inspection.is_ours,
        skipped=[{k: _FOLDERS.sub("…/", v) for k, v in each.items()} for each in data["skipped"]],
        sampler=sampler,
        samples=samples,
        duplicates=duplicates,
        unreadable=list({(s.split, s.position): s for s in shown if s.problems}.values()),
        rates=throughput_groups(data["throughput"]) if data["throughput"] else {},
        programs=snippets.programs(inspection, sampler.media, path, data["sounds"]),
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
    environment.globals["charts"] = charts
    environment.filters.update(number=_number, size=size, measure=_measure, type=type_words)
    return environment


def _asset(name: str) -> Markup:
    file = importlib.resources.files(__package__) / "templates" / name
    return Markup(file.read_text(encoding="utf-8"))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else figure(value, 1)


def _measure(value: float, name: str) -> str:
    """A value of the spread `name`, in a unit that suits it."""
    if name.endswith(": milliseconds"):
        return f"{value / 3.6e6:,.1f} h" if value >= 3.6e6 else f"{value / 1000:,.2f} s"
    return size(value) if name.endswith(": bytes") else _number(value)
