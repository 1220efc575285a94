"""A varied dozen of TFDS's own builders equal stock TFDS. `make test-catalog` runs all of them."""

import shutil

import pytest

from tests.support import samples

DOZEN = [
    *(":LibrispeechTest", ":SpokenDigitTest", ":Ucf101Test", ":RobomimicPhTest"),
    *(":CocoCaptionsTest", ":NyuDepthV2Test", ":Cifar100Test", ":Caltech101Test"),
    *(":TranslateDeEnWmt19Test", ":IstellaTest", ":QuacTest", ":Sift1mTest"),
]


def test_a_dozen_builders_of_the_catalog(shared_data):
    if not shutil.which("ffmpeg"):
        pytest.skip("TFDS decodes audio and video with ffmpeg")
    done = samples.run(
        "python", shared_data.parent / "tools/tfds_catalog.py", "--workers=2", *DOZEN
    )
    assert f"{len(DOZEN)} of {len(DOZEN)} catalog builders equal stock TFDS" in done.stdout
