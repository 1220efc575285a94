import json
import os
import pathlib
import re
import subprocess

import pytest

import shardwright
from shardwright.pipelines import saved_throughput
from shardwright.pipelines.cli import arguments, builder_flags
from shardwright.runners.options import beam_parser
from tests.support import samples
from tests.support.samples import run

STAGES = ["raw", "parse", "decode"]


def imported(log):
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_help_imports_nothing_heavy():
    done = run("python", "-X", "importtime", samples.BIN / "shardwright", "--help")
    assert "throughput" in done.stdout
    assert "argparse" in imported(done.stderr)
    assert not imported(done.stderr) & {"apache_beam", "tensorflow", "tensorflow_datasets", "numpy"}


@pytest.mark.parametrize("name", ["verify", "inspect"])
def test_reading_commands_import_neither_beam_nor_tensorflow(name, pets, tmp_path):
    path = samples.build(pets, tmp_path).path
    program = "import sys; from shardwright.pipelines import cli; cli.main(); print(*sys.modules)"
    modules = set(samples.run("python", "-c", program, name, path).stdout.split())
    assert f"shardwright.pipelines.cli.{name}" in modules
    assert not modules & {"apache_beam", "tensorflow"}


def test_the_demo_builds_and_measures_both_formats(tmp_path):
    done = run("shardwright", "demo", "--data-dir", tmp_path)
    assert len(re.findall(r"decode \+ augment +[\d,]+ +[\d,.]+", done.stdout)) == 2
    for name in ("tfrecord", "avro"):
        assert len(shardwright.open(tmp_path / "demo" / name / "1.0.0")) == 400
    *_, dataset, _, _ = done.stdout.split()  # It is part of the suggested next command.
    assert list(saved_throughput.load(dataset)["stages"]) == STAGES


def test_with_no_command_it_lists_them(command):
    assert "show what is in a dataset" in command(status=2).err


def test_a_closed_pipe_or_a_narrow_encoding_is_no_crash(tmp_path):
    path = samples.build(samples.write_files(tmp_path / "in", ["café/a.jpg"]), tmp_path).path
    words = [samples.BIN / "shardwright", "inspect", path]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"caf\xe9" in subprocess.check_output(words, env=environment)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(words, stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_build_reports_as_json_with_progress_and_no_noise(tmp_path):
    source = samples.image_folder(tmp_path / "in", train=4)
    samples.write_files(source, {"train/cat/7.jpg": samples.jpeg()[:-300]})
    flags = ["--data-dir", tmp_path / "out", "--json", "--on-error", "skip", "--num-shards", 2]
    done = run("shardwright", "build", "image_folder", source, *flags)
    report = json.loads(done.stdout)
    assert report["path"] == str(tmp_path / "out/image_folder/tfrecord/1.0.0")
    assert (report["splits"]["train"]["examples"], report["splits"]["train"]["shards"]) == (12, 2)
    assert report["skipped"] == [{"source": "train/cat/7.jpg", "reason": "truncated JPEG"}]
    assert (report["shards_written"], report["shards_reused"]) == (2, 0)
    assert list(report["throughput"]["stages"]) == STAGES
    expected = "Classes: |Split |Writing.*examples/s.*left"
    assert all(re.match(expected, line) for line in done.stderr.splitlines() if line)


PROBE_BUILDER = """
import os, sys
import tensorflow_datasets as tfds
import shardwright
from shardwright.builders.image_folder import ImageFolderSource

class Source(ImageFolderSource):
    def load(self, item, files):
        for example in super().load(item, files):
            yield {**example, "filename": f"{os.getpid()} {'tensorflow' in sys.modules}"}

class Probe(shardwright.Builder):
    def source(self, root):
        print("chatter")
        return Source(root)

    def features(self, listing):
        label = tfds.features.ClassLabel(names=listing.class_names)
        return tfds.features.FeaturesDict(
            {"image": tfds.features.Image(), "label": label, "filename": tfds.features.Text()}
        )
"""


@pytest.mark.parametrize(("mode", "processes"), [("in_memory", 1), ("multi_processing", 2)])
def test_workers_never_import_tensorflow(mode, processes, pets, tmp_path):
    builder = samples.write_files(tmp_path, {"mine.py": PROBE_BUILDER.encode()}) / "mine.py"
    flags = ["--num-shards=4", "--short-side=32", "--workers=2", f"--direct_running_mode={mode}"]
    done = run("shardwright", "build", builder, pets, "--data-dir", tmp_path, "--json", *flags)
    seen = {each["filename"] for each in shardwright.open(json.loads(done.stdout)["path"])}
    assert [each.split()[1] for each in seen] == ["False"] * processes


def test_verify_exits_with_1_for_damage(pets, tmp_path, command):
    path = samples.build(pets, tmp_path).path
    assert "72 examples" in command("verify", path).out
    pathlib.Path(path, "features.json").unlink()
    report = json.loads(command("verify", path, "--json", status=1).out)
    assert report["problems"] == ["features.json is missing"]


def test_bad_data_exits_with_1_and_a_file_name_stays_text(tmp_path, command):
    source = samples.write_files(
        tmp_path / "in", {"a/\x1b[2Jb.jpg": b"", "a/c.jpg": samples.jpeg()}
    )
    words = ["build", "image_folder", source, "--data-dir", tmp_path / "out"]
    error = command(*words, status=1).err
    assert r"a/\x1b[2Jb.jpg: empty file" in error
    assert "Traceback" not in error
    assert "Traceback" in command(*words, "--verbose", status=1).err


def test_a_file_name_that_is_not_utf8_is_named(tmp_path, command):
    source = samples.write_files(tmp_path / "in", ["a/caf\udce9.jpg", "a/b.jpg"])
    done = command("build", "image_folder", source, "--data-dir", tmp_path, "--on-error=skip")
    assert r"a/caf\udce9.jpg: its filename is not valid UTF-8" in done.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-shard", "2"], "knows the option --num-shard"),
        (["--direct_num_worker=2"], "did you mean --direct_num_workers"),
        (["--direct_num_workers=two"], "invalid int value"),
        (["--runner=DaskRunner"], "wrong results"),
        (["--runner=Nothing"], "Unexpected pipeline runner"),
        (["--num-shards=0"], "at least 1"),
        ([f"--data-dir={__file__}"], "it is a file"),
        (["--workers=0"], "at least 1"),
        (["--shard-size=big"], "not a size"),
        (["--format=avro", "--compression=gzip"], "deflate"),
        (["--label-pattern=cat"], "one (group)"),
    ],
)
def test_wrong_usage_exits_with_2_and_writes_nothing(flags, message, pets, tmp_path, command):
    done = command("build", "image_folder", pets, "--data-dir", tmp_path, *flags, status=2)
    assert message in done.err
    assert not list(tmp_path.iterdir())


def test_an_unknown_or_broken_builder_is_named(pets, tmp_path, command):
    rest = [pets, "--data-dir", tmp_path]
    assert "image_folder, librilight" in command("build", "images", *rest, status=2).err
    (tmp_path / "typo.py").write_text("\nimport numpyy\n")
    assert (
        "typo.py:2: ModuleNotFoundError" in command("build", tmp_path / "typo", *rest, status=1).err
    )


def test_none_of_our_options_hides_one_of_beams():
    commands = arguments.parser(builder_flags.of_built_ins())._subparsers._group_actions[0].choices
    ours = {flag for each in commands.values() for flag in each._option_string_actions}
    # Beam's --update replaces a streaming job, which a build never is.
    assert ours & set(beam_parser()._option_string_actions) == {"--update"}


HANGING_UP = """
import threading
from shardwright.pipelines import cli

def main():
    for message in ("Multiplexer hanging up", "a bug"):
        thread = threading.Thread(target=int, args=[message])
        thread.start()
        thread.join()

cli.main = main
cli.console()
"""


def test_a_runner_that_hangs_up_prints_no_traceback_but_a_bug_does():
    printed = samples.run("python", "-c", HANGING_UP).stderr
    assert "a bug" in printed
    assert "hanging up" not in printed
