"""The cases of users' own builders."""

import sys
from collections.abc import Iterator

from .model import BENCHMARKS, OUT, Case, Input, Program, Setting, build, generated, script

# The DirectRunner would download Prism. This is the engine that it falls back on.
ON_BEAM = "--beam_pipeline_options=runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def cases(setting: Setting) -> Iterator[Case]:
    def written_by(builder: str, count: int, *originals: object) -> Input:
        command = (sys.executable, setting.builders / f"{builder}.py", *originals, OUT, count)
        return Input(f"{builder}-{count}", command)

    episodes, photos = setting.count(30), setting.count(20_000)
    texts = setting.count(30) * 10_000
    text_files = written_by("short_texts", texts)
    episode_files = written_by("robot_episodes", episodes, setting.photos)
    for name, builder, source, most_times in [
        (f"{episodes} robot episodes", "robot_episodes", episode_files, None),
        (f"{texts:,} short texts", "short_texts", text_files, None),
        (f"{photos:,} JPEGs", "photos_on_beam", generated("photos", photos, setting.photos), 1 / 6),
    ]:
        path = setting.builders / f"{builder}.py"
        flags = (ON_BEAM, "--manual_dir", source, "--data_dir", OUT)
        stock = script("stock TFDS", "tfds_build", "build", path, *flags)
        yield Case(name, build(path, source, name=f"build {path.name}"), [stock], most_times, 1_200)

    tokenizer = BENCHMARKS / "tokenizer.py"
    bare = Program("the bare tokenizer", (sys.executable, "-P", tokenizer, text_files))
    yield Case(f"{texts:,} short texts", build(tokenizer, text_files, name="a tokenizer"), [bare])
