import os

import pytest

from shardwright.formats import row_writers, serialized
from shardwright.media.audio import codec
from shardwright.media.image import jpeg
from shardwright.sources.table import text_file
from shardwright.storage import input_file
from tests.support import inputs, samples
from tests.support.cloud import workers

NOTE = "Note: a C extension is missing"


def test_the_c_extensions_are_built():
    """An install works without them, so only a test can notice a failed compile."""
    built = [jpeg.fast_path, codec.fast_path, serialized.fast_path]
    built += [row_writers.native, text_file.native, input_file.native]
    assert all(built), f"{built}: run `pip install -v -e .` to see the compiler's errors"


@pytest.fixture(scope="module")
def without_compiler(tmp_path_factory):
    """The programs of an environment whose wheel was built with no C compiler."""
    folder = tmp_path_factory.mktemp("uncompiled")
    wheel = workers.build_wheel(folder, env=os.environ | {"CC": "false"})
    return workers.environment_with(folder / "env", wheel).parent


def test_a_build_without_them_has_one_note_and_the_same_shards(without_compiler, tmp_path):
    source = samples.write_files(tmp_path / "in", inputs.FILES["table"]())
    command = ["build", "table", source, "--no-throughput", "--data-dir"]
    slow = samples.run(without_compiler / "shardwright", *command, tmp_path / "slow")
    fast = samples.run("shardwright", *command, tmp_path / "fast")
    assert (slow.stderr.count(NOTE), fast.stderr.count(NOTE)) == (1, 0)
    slow_shards, fast_shards = (
        [path.read_bytes() for path in samples.shard_paths(folder / "table/tfrecord/1.0.0")]
        for folder in (tmp_path / "slow", tmp_path / "fast")
    )
    assert slow_shards == fast_shards != []


def test_neither_another_module_nor_a_child_process_repeats_the_note(without_compiler):
    imports = "import shardwright.media.image.jpeg, shardwright.media.audio.codec"
    child = f"import subprocess, sys; subprocess.check_call([sys.executable, '-c', {imports!r}])"
    done = samples.run(without_compiler / "python", "-c", f"{imports}; {child}")
    assert done.stderr.count(NOTE) == 1
    assert "_jpeg_blocks" in done.stderr
