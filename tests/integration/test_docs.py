"""The manual's commands and programs run, its links lead somewhere, and its messages are real."""

import contextlib
import importlib.util
import io
import pathlib
import re

import pytest

import shardwright
from shardwright import dali, testing
from shardwright.pipelines import cli
from tests.support import page_inputs
from tests.support.pages import run_page

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Each page, with the datasets that it must leave and the examples in their split `all`.
BUILT = {
    "README.md": {"image_folder": 72},
    "docs/tfds.md": {"array_record": 2},
    "docs/beam.md": {"reviews": 100, "rated": 100},
    "docs/commands.md": {"image_folder": 72},
    "docs/python.md": {"image_folder": 72},
    "docs/folders.md": {"hashed": 72, "packed": 72},
    "docs/images.md": {"image_folder": 72},
    "docs/audio.md": {"audio_folder": 6, "librispeech_flac": 6, "librilight": 6},
    "docs/video.md": {"video_sequences": 2, "clips": 6, "actions": 2},
    "docs/tables.md": {"table": 40, "typed": 40, "shuffled": 40, "captioned": 1},
    "docs/updates.md": {},
    "docs/text.md": {"text": 2},
    "docs/batches.md": {"items": 2},
    "docs/builders.md": {"my_texts": 2, "sentences": 2, "recordings": 6},
    "docs/other-files.md": {"old": 3},
    "docs/dali.md": {"image_folder": 72},
}


@pytest.mark.parametrize("page", BUILT)
def test_a_page_runs(page, pets, tmp_path):
    if page in page_inputs.NEED_DALI and not importlib.util.find_spec("nvidia"):
        pytest.skip("DALI runs on Linux only")
    page_inputs.write(page, tmp_path, pets)
    run_page(ROOT / page, tmp_path)
    for name, count in BUILT[page].items():
        (path,) = (tmp_path / "datasets" / name).glob("*/1.0.0")
        assert len(shardwright.open(path, "all")) == count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return out.getvalue()


def flags_in_help():
    """Returns the flags that `--help` lists, for the program and for each of its commands."""
    top = help_text()
    commands = re.findall(r"(?m)^ {4}(\w+)", top)
    texts = [top, *map(help_text, commands)]
    # Two spaces separate an option's spellings from its description.
    options = re.findall(r"(?m)^  (-.*?)(?:  |$)", "\n".join(texts))
    return {flag for option in options for flag in re.findall(r"(?:^|, )(--?[\w-]+)", option)}


def undocumented(names, pages):
    """Returns the names that are not a whole word of any code span or code block."""
    pattern = re.compile(r"^ *```[^\n]*\n(.*?)^ *```$|`([^`]+)`", re.MULTILINE | re.DOTALL)
    code = "\n".join(block or span for page in pages for block, span in pattern.findall(page))
    # `shardwright.open` documents `open`, and `file.open` does not.
    code = re.sub(r"(?<![\w.])(shardwright\.)?((dali|testing)\.)?", "", code)
    return sorted(set(names) - set(re.findall(r"(?<![\w.-])[\w-]+", code)))


def test_every_option_and_public_name_is_documented():
    names = {*flags_in_help(), *shardwright.__all__, *dali.__all__, *testing.__all__}
    assert undocumented(names, [page.read_text() for page in PAGES]) == []


def test_the_guard_sees_the_flags_of_the_program_its_commands_and_its_builders():
    assert flags_in_help() >= {"-h", "--version", "--data-dir", "--decoded", "--clip-seconds"}


@pytest.mark.parametrize(
    ("name", "accident", "mention"),
    [
        ("open", "You can open a dataset.", "Call `open`."),
        ("open", "Call `reopen` or `open_file`.", "Call `shardwright.open(path)`."),
        ("open", "Call `file.open()`.", "```python\nds = shardwright.open(path)\n```"),
        ("Item", "`a` makes an Item from `b`.", "`a` makes an `Item(split,\nkey)`."),
        ("Item", "```\na\n```\nItem\n```\nb\n```", "```\na\n```\n`Item`\n```\nb\n```"),
        ("Dataset", "`tf.data.Dataset`, `DatasetError`", "`Dataset.to_tf()`"),
        ("SequenceSource", "`other.dali.SequenceSource`", "`shardwright.dali.SequenceSource`"),
        ("--size", "`--shard-size`, `--size-limit`, `--sizes`", "`--size=224`"),
        ("-h", "`--help`, `--header`", "`-h`"),
    ],
)
def test_the_guard_fails_unless_the_whole_name_is_in_code(name, accident, mention):
    assert name in accident
    assert undocumented([name], [accident]) == [name]
    assert undocumented([name], [mention]) == []


def test_each_message_under_troubleshooting_is_in_the_code():
    folders = (ROOT / name for name in ("src/shardwright", "builders", "pipelines"))
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    code = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert [text for text in re.findall(r"`(.*?)`", " ".join(rows)) if text not in code] == []
