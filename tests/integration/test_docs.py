"""The manual's commands and programs run, its links lead somewhere, and its messages are real."""

import importlib.util
import pathlib
import re

import pytest

import shardwright
from shardwright.pipelines.cli import arguments, builder_flags
from tests.support import inputs, records, samples
from tests.support.pages import run_page

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Each page, with the datasets that it must leave and the examples in their split `all`.
BUILT = {
    "README.md": {"image_folder": 72},
    "docs/commands.md": {"image_folder": 72},
    "docs/python.md": {"image_folder": 72},
    "docs/folders.md": {"dealt": 72, "packed": 72},
    "docs/images.md": {"image_folder": 72},
    "docs/audio.md": {"audio_folder": 6, "librispeech_flac": 6, "librilight": 6},
    "docs/video.md": {"video_sequences": 2, "clips": 6},
    "docs/tables.md": {"table": 40, "typed": 40, "captioned": 1},
    "docs/builders.md": {"my_texts": 2},
    "docs/other-files.md": {"old": 3},
    "docs/dali.md": {"image_folder": 72},
}


@pytest.fixture
def home(pets, tmp_path):
    """What the pages take for granted."""
    (tmp_path / "photos").symlink_to(pets)
    folders = {
        "sounds": "audio_folder",
        "LibriSpeech": "librispeech_flac",
        "libri-light": "librilight",
        "frames": "video_sequences",
    }
    for folder, builder in folders.items():
        samples.write_files(tmp_path / folder, inputs.FILES[builder]())
    records.write(tmp_path / "objectron/a", [records.example(*records.video(n)) for n in range(2)])
    records.write(tmp_path / "old.tfrecord", [records.example({"n": n}) for n in range(3)])
    files = {
        "orders.csv": b"zip,price\n" + b"".join(b"1%04d,1.5\n" % n for n in range(40)),
        "captions.csv": b"path,kind,caption\npairs/a.jpg,cat,A cat\n",
        "pairs/a.jpg": samples.jpeg(),
        "pairs/a.txt": b"A cat",
        "texts/a.txt": b"one\ntwo\n",
    }
    return samples.write_files(tmp_path, files)


@pytest.mark.parametrize("page", BUILT)
def test_a_page_runs(page, home):
    if page == "docs/dali.md":
        if not importlib.util.find_spec("nvidia"):
            pytest.skip("DALI runs on Linux only")
        samples.build(home / "photos", home / "datasets")
    run_page(ROOT / page, home)
    for name, count in BUILT[page].items():
        (path,) = (home / "datasets" / name).glob("*/1.0.0")
        assert len(shardwright.open(path, "all")) == count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_option_and_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    parser = arguments.parser(builder_flags.of_built_ins())
    commands = parser._subparsers._group_actions[0].choices.values()
    options = {flag for command in commands for flag in command._option_string_actions}
    assert [name for name in {*options, *shardwright.__all__} if name not in manual] == []


def test_each_message_under_troubleshooting_is_in_the_code():
    sources = [*(ROOT / "shardwright").rglob("*.py"), *(ROOT / "pipelines").rglob("*.py")]
    code = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert [text for text in re.findall(r"`(.*?)`", " ".join(rows)) if text not in code] == []
