"""The flags that are generated from `Settings` and from a builder's `OPTIONS`."""

import dataclasses
import itertools
import json
import pathlib
import re

import pytest

import shardwright
from shardwright.formats.settings import Settings
from shardwright.pipelines import find_builder
from shardwright.pipelines.cli import arguments, flags
from shardwright.util.options import flag_of
from tests.support import samples

# Its one example holds the options that it was built with.
BUILDER = """\
{future}
import dataclasses, pathlib, typing
from collections.abc import Sequence
import tensorflow_datasets as tfds
import shardwright

print("chatter")

@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
{fields}

class Mine(shardwright.Builder):
    OPTIONS = Options
    FEATURES = {{"options": tfds.features.Text()}}

    def items(self, root):
        return [shardwright.Item("train", "a", meta=repr(vars(self.options)))]

    @staticmethod
    def examples(item, files):
        yield {{"options": item.meta}}
"""
PLAIN_FIELDS = [
    'title: str = "100%"',
    "max_lines: int = 3",
    "ratio: float = 0.5",
    "lower: bool = False",
    "strip: bool = True",
    "seed: int | None = None",
    "suffix: typing.Optional[str] = None",
    "tags: list[str] = dataclasses.field(default_factory=lambda: ['x'])",
    "sizes: tuple[int, ...] = ()",
    "weights: Sequence[float] | None = None",
]
NUMBERS = itertools.count()


@pytest.fixture
def builder(tmp_path, monkeypatch):
    """Writes a builder whose options have the given fields. Each gets a new module name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(*fields, future=""):
        path = tmp_path / f"flags_builder_{next(NUMBERS)}.py"
        path.write_text(BUILDER.format(future=future, fields="    " + "\n    ".join(fields)))
        return path

    return write


@pytest.fixture
def help_of(command, capsys):
    def show(*words):
        with pytest.raises(SystemExit, match="0"):
            command(*words, "--help")
        return " ".join(capsys.readouterr().out.split())

    return show


def parsed(*words):
    return arguments.parse(["build", *map(str, words), "--data-dir", "out"])


def given(*words):
    return flags.given(parsed(*words))


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_a_users_plain_options_are_set_by_flags(future, builder, tmp_path, command):
    path = builder(*PLAIN_FIELDS, future=future)

    def built(*words):
        common = ["--data-dir", tmp_path / "out", "--json", "--no-throughput", "--overwrite"]
        report = json.loads(command("build", path, *words, tmp_path / "in", *common).out)
        return shardwright.open(report["path"])[0]["options"]

    defaults = {"title": "100%", "max_lines": 3, "ratio": 0.5, "lower": False, "strip": True}
    defaults |= {"seed": None, "suffix": None, "tags": ["x"], "sizes": (), "weights": None}
    assert built() == repr(defaults)
    words = "--title T --max-lines 7 --ratio 2 --lower --no-strip --seed=-1 --suffix .txt --tags a"
    words += " --tags b --sizes 1 --sizes 2 --weights 3"
    values = ["T", 7, 2.0, True, False, -1, ".txt", ["a", "b"], (1, 2), [3.0]]
    assert built(*words.split()) == repr(dict(zip(defaults, values, strict=True)))


@pytest.mark.parametrize("name", ["build", "preflight", "schema"])
def test_the_help_of_a_users_builder_lists_its_flags_and_defaults(name, builder, help_of):
    text = help_of(name, builder(*PLAIN_FIELDS))
    assert "--title TEXT default: '100%' --max-lines N default: 3 --ratio X default: 0.5" in text
    assert "--strip, --no-strip default: True" in text
    assert "--tags TEXT default: ['x']" in text
    assert "--num-shards N" in text
    assert "--delimiter" not in text
    assert "chatter" not in text


def test_the_help_is_found_from_a_shell_in_the_builders_folder(builder, tmp_path):
    builder(*PLAIN_FIELDS).rename(tmp_path / "my.py")
    done = samples.run("shardwright", "build", "my.py", "--help", cwd=tmp_path)
    assert re.search(r"--max-lines N +default: 3", done.stdout)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--count", "many"], "--count: invalid int value: 'many'"),
        (["--count", "1", "--unit", "page"], "--unit: invalid choice: 'page'"),
        ([], "required: --count"),
    ],
)
def test_a_wrong_or_missing_value_is_named(words, message, builder, capsys):
    path = builder("count: int", "unit: typing.Literal['line', 'file'] = 'line'")
    with pytest.raises(SystemExit, match="2"):
        parsed(path, *words)
    assert message in capsys.readouterr().err


def test_a_builders_constructor_may_supply_a_field_that_has_no_default(builder, tmp_path, command):
    path = builder("count: int")
    constructor = "    def __init__(self, **given):\n        super().__init__(count=3, **given)\n"
    path.write_text(path.read_text() + constructor)
    assert list(json.loads(command("schema", path, tmp_path, "--json").out)) == ["options"]


def test_a_field_that_cannot_be_a_flag_does_not_stop_the_others(builder, help_of):
    path = builder(
        "table: dict[str, int] | None = None",
        "pair: tuple[int, str] = (1, 'a')",
        "model: 'OnlyForTypeCheckers' = None",
        "derived: int = dataclasses.field(init=False, default=0)",
        "encoding: typing.Any = None",
        "vocabulary: pathlib.Path | None = None",
    )
    assert not re.search("--(table|pair|model|derived)", help_of("build", path))
    # A built-in builder's flag still reaches a field of the same name.
    found = given(path, "--vocabulary", "v.txt", "--encoding", "latin-1")
    assert found == {"vocabulary": pathlib.Path("v.txt"), "encoding": "latin-1"}


def test_a_flag_of_the_command_or_of_beam_keeps_its_meaning(builder, capsys):
    fields = ["workers: int = 0", "region: str = ''", "throughput: bool = True"]
    path = builder(*fields, "source: str = ''", "quality: int = 0", "version: str = ''")
    options = parsed(path, "in", "--workers=2", "--region", "r", "--no-throughput", "--quality=5")
    assert (options.workers, options.beam_flags) == (2, ["--region=r"])
    assert (options.no_throughput, flags.given(options)) == (True, {"quality": 5})
    assert "--region does not set the builder's region; --builder-region" in capsys.readouterr().err
    own = ["--builder-workers=3", "--builder-region=eu", "--no-builder-throughput", "--source=web"]
    options = parsed(path, "in", *own)
    assert (options.source, options.workers, options.beam_flags) == ("in", None, [])
    wanted = {"workers": 3, "region": "eu", "throughput": False, "source": "web"}
    assert flags.given(options) == wanted


def test_a_users_type_wins_over_that_of_a_built_in_flag(builder):
    path = builder("header: bool = False", "layout: int = 0")
    found = given("--num-shards", 2, path, "--layout", 3, "--runner=DirectRunner", "--header")
    assert found == {"num_shards": 2, "layout": 3, "header": True}


def test_flags_may_precede_a_built_in_builder():
    options = parsed("--layout", "splits", "--json", "--workers", 1, "image_folder", "in")
    assert (options.builder, options.source, options.json) == ("image_folder", "in", True)
    assert flags.given(options) == {"layout": "splits"}


def test_the_flag_of_another_builder_is_refused_by_name(pets, tmp_path, command):
    words = ["build", "image_folder", "--delimiter", ";", pets, "--data-dir", tmp_path]
    assert "image_folder has no option delimiter" in command(*words, status=2).err


def test_a_builder_that_is_not_found_is_reported_as_json(command):
    done = command("--json", "build", "typo", "in", "--data-dir", "out", status=2)
    assert "typo is not a built-in builder" in json.loads(done.out)["error"]


def test_the_released_flags_give_the_released_types():
    words = "--name n --format avro --compression snappy --shard-size 1MB --split-fractions a=1"
    words += " --max-examples-per-split 1 --check header --on-error skip --max-skipped 1%"
    words += " --item-timeout 2 --short-side 3 --quality 4 --keep-orientation --restart-markers"
    words += " --clip-seconds 5 --clip-length 6 --clip-stride 7 --skip-rows 8 --label-column 9"
    assert json.dumps(list(given("table", *words.split()).values())) == (
        '["n", "avro", "snappy", "1MB", "a=1", 1, "header", "skip", "1%", 2.0, 3, 4, true, true, '
        '5.0, 6, 7, 8, ["9"]]'
    )
    assert given("table") == {}


def test_the_number_and_the_size_of_shards_exclude_each_other(capsys):
    with pytest.raises(SystemExit, match="2"):
        parsed("table", "--num-shards=1", "--shard-size=1MB")
    assert "not allowed with argument --num-shards" in capsys.readouterr().err


@pytest.mark.parametrize("name", find_builder.built_in_names())
def test_each_built_in_option_has_a_flag_with_its_own_help(name, help_of):
    text, options = help_of("build", name), find_builder.find_builder(name).OPTIONS
    for field in [*dataclasses.fields(Settings), *(dataclasses.fields(options) if options else ())]:
        assert f"--{field.name.replace('_', '-')} " in text
        assert flag_of(field).help in text


def test_a_build_imports_only_its_own_builder():
    program = (
        "import sys; from shardwright.pipelines.cli import arguments; "
        "arguments.parse(['build', 'image_folder', 'in', '--data-dir=out', '--layout=classes']); "
        "print(*(name for name in sys.modules if name.startswith('shardwright.builders.')))"
    )
    assert samples.run("python", "-c", program).stdout == "shardwright.builders.image_folder\n"
