"""`inspect --html`: the page in a real browser, and its programs in the real frameworks."""

import html
import importlib.util
import json
import os
import pathlib
import re
import shutil

import pytest

from shardwright import storage
from shardwright.pipelines import cli, saved_throughput, statistics
from shardwright.pipelines.html_report import page as html_page
from tests.pipelines.html_report import browser as browsers
from tests.pipelines.html_report.datasets import AWKWARD, MARKUP, make_all
from tests.support import records, samples

# The images, the players and the rows among each dataset's samples.
SHOWN = {
    "images": (9, 0, 8),
    "imagenet": (9, 0, 8),
    "audio": (0, 2, 2),
    "mp3": (0, 1, 1),
    "librilight": (0, 1, 1),
    "video": (8, 0, 2),
    "sequence": (8, 0, 2),
    "frame": (11, 0, 11),
    "clip": (12, 0, 4),
    "nested": (0, 0, 3),
    "media": (1, 1, 2),
    "awkward": (0, 0, 3),
    "plain": (3, 0, 3),
    "plain_avro": (0, 0, 2),
    "stock": (2, 0, 2),
}
DURATIONS = """Promise.all(all("audio").map((player) => new Promise((done, failed) => {
    player.onloadedmetadata = () => done(player.duration);
    player.onerror = () => failed(player.error.message);
    player.load();
})))"""
RUN_EACH = """
import runpy, sys
for program in sys.argv[1:]:
    print("program", flush=True)
    runpy.run_path(program, run_name="__main__")
"""


def write_page(dataset, page):
    assert cli.main(["inspect", str(dataset), "--html", str(page)]) == 0
    return page


def programs(page):
    found = re.findall(r"<h3>([\w.]+)</h3><pre><code>(.*?)</code>", page.read_text(), re.DOTALL)
    return {title: html.unescape(code) for title, code in found}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("datasets")


@pytest.fixture(scope="module")
def datasets(root):
    return make_all(root)


@pytest.fixture(scope="module")
def pages(datasets, root):
    """The pages are made from relative paths."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        return {n: write_page(os.path.relpath(p), root / f"{n}.html") for n, p in datasets.items()}


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    with browsers.started(chromium, driver) as started:
        yield started


@pytest.mark.parametrize("name", SHOWN)
def test_every_kind_of_dataset_shows_its_samples(name, pages, browser):
    browser.open(pages[name], width=360)
    counts = [len(browser.texts(f"#samples {each}")) for each in ("img", "audio", "td:first-child")]
    assert tuple(counts) == SHOWN[name]
    assert browser.evaluate("all('img').every((image) => image.naturalWidth > 0)")
    assert all(0.4 < seconds < 5.3 for seconds in browser.evaluate(DURATIONS))
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert browser.texts("#unreadable") == browser.complaints() == []


def test_no_page_refers_to_the_network_or_this_machine(pages, root):
    for page in pages.values():
        text = page.read_text()
        assert root.name not in text
        assert "://" not in text
        assert set(re.findall(r'(?:src|href)="(data:|.)', text)) == {"#", "data:"}
        assert len(text) < 300_000


def test_leaks_come_first_and_names_stay_text(pages, browser):
    browser.open(pages["images"])
    assert browser.evaluate("all('section')[0].id") == "duplicates"
    assert browser.texts(".alert") == ["Leak. Images of test that are in train too: 1 of 2"]
    cards = browser.evaluate("all('.twins .card').map((card) => card.className)")
    assert (cards, len(browser.texts(".twins img"))) == (["card leak", "card"], 2)
    assert browser.texts("#classes .name") == ["cat", MARKUP]
    assert browser.texts("#classes .value") == ["6", "3"]
    assert browser.texts("#skipped td") == [f"train/cat/{MARKUP}.jpg", "empty file"]
    browser.open(pages["awkward"])
    assert AWKWARD in browser.texts("#samples th")
    assert AWKWARD + "\n\\x1b" in browser.texts("#samples td")
    assert (len(browser.texts("img")), len(browser.texts("script"))) == (0, 1)
    assert browser.texts(".program code") == [
        code.strip() for code in programs(pages["awkward"]).values()
    ]


def test_the_policy_lets_only_our_script_and_style_run(pages, browser):
    browser.open(pages["nested"], scheme="dark")
    assert browser.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 25)"
    browser.click(".tab:nth-child(3)")
    assert browser.texts(".program:not([hidden]) h3") == ["Grain"]
    browser.click(".copy")
    copied = """new Promise(function look(done) {
        const said = all(".copy")[0].textContent;
        said === "Copy" ? setTimeout(look, 10, done) : done(said);
    })"""
    assert browser.evaluate(copied) == "Copied"
    added = "Object.assign(document.createElement('script'), {text: 'window.ran = true'})"
    assert browser.evaluate(f"(document.body.append({added}), window.ran)") is None
    assert "Content Security Policy" in browser.complaints()[0]


@pytest.mark.parametrize("framework", ["tf.data", "PyTorch", "Grain", "DALI"])
def test_the_programs_run(framework, pages, root):
    module = {"PyTorch": "torch", "DALI": "nvidia.dali"}.get(framework)
    if module and not importlib.util.find_spec(module):
        pytest.skip(f"{framework} is not installed")
    files = {f"{framework}_{name}.py": programs(p)[framework].encode() for name, p in pages.items()}
    samples.write_files(root, files)
    environment = {**os.environ, "PATH": f"{samples.BIN}{os.pathsep}{os.environ['PATH']}"}
    done = samples.run("python", "-c", RUN_EACH, *files, cwd=root, env=environment)
    printed = dict(zip(pages, done.stdout.split("program\n")[1:], strict=True))
    image = "3, 224, 224" if framework == "PyTorch" else "224, 224, 3"
    expected = {
        **dict.fromkeys(["images", "imagenet", "frame", "plain", "stock"], image),
        **dict.fromkeys(["video", "sequence", "files"], "8, 224, 224, 3"),
        "clip": "3, 224, 224, 3",
        "audio": "80000",
        "mp3": "16000|80000",
        "librilight": "8000",
    }
    rows = {"nested": 3, "media": 2, "awkward": 3, "plain_avro": 2}
    for name, output in printed.items():
        assert re.search(expected.get(name) or rf"[ (\[]{rows[name]}\b", output), (name, output)


def test_what_cannot_be_read_is_named(datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = {b"good.jpg": samples.jpeg(), b"cut.jpg": samples.jpeg()[:700]}
    rows = [records.example({"image": data, "filename": name}) for name, data in photos.items()]
    text = write_page(records.write(tmp_path / "a", rows), tmp_path / "a.html").read_text()
    assert "cut.jpg</bdi>: image does not decode: truncated JPEG" in text
    assert text.count("<img") == 1

    shutil.copytree(datasets["images"], "copy")
    lost, damaged = samples.shard_paths("copy")
    lost.unlink()
    damaged.write_bytes(bytes(damaged.stat().st_size))
    text = write_page("copy", tmp_path / "b.html").read_text()
    assert str(lost) in text
    assert str(damaged) in text
    assert str(tmp_path) not in text


def test_a_thousand_classes_and_five_thousand_shards_stay_small(datasets, browser, tmp_path):
    result = statistics.run(datasets["images"])
    classes = [{"name": f"c{n}", "examples": {"test": 1, "train": n}} for n in range(1000)]
    sizes = [100] * 2500 + [1] + [100] * 2499
    result.classes["label"] = classes
    result.splits["train"] |= {"shards": 5000, "shard_examples": sizes, "shard_bytes": sizes}
    page = tmp_path / "page.html"
    page.write_text(html_page.render(result, None, "large"))
    assert page.stat().st_size < 300_000
    browser.open(page)
    assert browser.texts("#classes .name")[::15] == ["c999", "c0"]
    assert len(browser.texts("#classes tr")) == 1001
    assert "shard 2500 to 2549: 1 to 100" in browser.texts("#shards title")


def test_the_latest_throughput_is_in_the_text_the_json_and_the_page(pets, tmp_path, capsys):
    path = samples.build(pets, tmp_path).path

    def inspected():
        assert cli.main(["inspect", path, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert inspected()["throughput"] is None
    assert cli.main(["throughput", path, "--seconds=0.05", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert inspected()["throughput"]["stages"] == report["stages"]

    row = {"workload": "crop", "cache": "warm"}
    rates = {"examples_per_second": {"median": 1234.0}, "mb_per_second": {"median": 5.0}}
    loaders = [
        {**row, "loader": "dali", "status": "failed", "cause": "in /home/someone"},
        {**row, "loader": "ours", "status": "ok", **rates},
    ]
    saved_throughput.save(path, {**report, "size": 224, "loaders": loaders})
    text = write_page(path, tmp_path / "page.html").read_text()
    assert all(each in text for each in ("raw read", ">1,234<", "dali: failed"))
    assert "someone" not in text
    assert re.search(r"raw read.*ours +1,234 +5.0\ndali +failed", capsys.readouterr().out, re.S)


def test_a_dataset_and_its_page_on_gcs(datasets, gcs, tmp_path):
    for name, content in samples.contents(datasets["images"]).items():
        storage.write(f"gs://bucket/pets/{name}", content)
    write_page("gs://bucket/pets", "gs://bucket/page.html")
    page = tmp_path / "page.html"
    page.write_bytes(storage.read("gs://bucket/page.html"))
    assert page.read_text().count("<img") == 11
    assert "(7, [224, 224, 3])" in samples.run("python", "-c", programs(page)["DALI"]).stdout


def test_the_page_never_replaces_the_dataset(datasets, capsys):
    ours, plain = datasets["images"], datasets["plain"]
    for dataset, page in [(plain, plain), (ours, f"{ours}/manifest.json"), (plain, ours)]:
        assert cli.main(["inspect", dataset, "--html", page]) == 2
        assert "--html" in capsys.readouterr().err


def test_the_page_replaces_only_a_page(datasets, tmp_path, command):
    (tmp_path / "t.csv").write_text("a\n1\n")
    done = command("inspect", datasets["plain"], "--html", tmp_path / "t.csv", status=2)
    assert "t.csv would replace" in done.err
    for _ in range(2):
        write_page(datasets["plain"], tmp_path / "page")


def test_programs_that_do_not_resample_say_when_rates_differ(pages):
    assert "WAV, 9,000 Hz, 2 channels" in pages["audio"].read_text()
    for framework in ("tf.data", "Grain"):
        assert "resample" in programs(pages["audio"])[framework]
        assert "resample" not in programs(pages["mp3"])[framework]
    assert "sample_rate=16_000" in programs(pages["audio"])["PyTorch"]


@pytest.mark.slow
def test_the_wheel_has_the_templates(wheel_python):
    (installed,) = wheel_python.parents[1].glob(
        "lib/*/site-packages/shardwright/pipelines/html_report"
    )
    source = pathlib.Path(html_page.__file__).parent
    assert samples.contents(installed / "templates") == samples.contents(source / "templates")
