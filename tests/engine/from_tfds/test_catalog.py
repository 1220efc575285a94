"""A varied few of TFDS's own builders equal stock TFDS. `make test-catalog` runs all of them."""

import shutil

import pytest

from tests.support import samples

BUILT = [
    *(":LibrispeechTest", ":Ucf101Test", ":RobomimicPhTest", ":CocoCaptionsTest"),
    *(":Cifar100Test", ":TranslateDeEnWmt19Test", ":IstellaTest"),
]
READ = [":Cifar10HTest", ":SpokenDigitTest", ":SegmentAnythingTest", ":ArcTest"]
CONVERTED = [":NyuDepthV2Test", ":SummscreenTest"]


@pytest.mark.parametrize(
    ("flag", "cases"), [("--workers=2", BUILT), ("--read", READ), ("--convert", CONVERTED)]
)
def test_some_builders_of_the_catalog(flag, cases, shared_data, monkeypatch):
    if not shutil.which("ffmpeg"):
        pytest.skip("TFDS decodes audio and video with ffmpeg")
    monkeypatch.setenv("PATH", str(samples.BIN), prepend=":")  # The tool runs `shardwright`.
    done = samples.run("python", shared_data.parent / "tools/tfds_catalog.py", flag, *cases)
    assert f"{len(cases)} of {len(cases)} catalog builders equal stock TFDS" in done.stdout
