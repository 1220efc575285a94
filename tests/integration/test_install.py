"""Installs Shardwright outside the checkout, and uses it from other folders and from the root.

The tests marked `install` make new environments, with the newest dependencies that fit. They need
the package registry, and are much faster with uv on PATH. SHARDWRIGHT_INSTALL_PYTHON names their
interpreter; by default it is this one. The others borrow this environment's dependencies.
"""

import functools
import json
import os
import pathlib
import re
import shutil
import sys

import pytest

from shardwright.pipelines.find_builder import find_builder
from tests.support import inputs, samples
from tests.support.cloud.workers import REPOSITORY

PYTHON = os.environ.get("SHARDWRIGHT_INSTALL_PYTHON", sys.executable)
NOISE = re.compile(
    r"^[IWEF]\d{4} |^(INFO|WARNING|ERROR)\b|Warning:|\.cc:\d+|absl|oneDNN|(?i:cuda|tensorflow)"
    r"|apache_beam|Traceback",
    re.MULTILINE,
)
SOURCES = inputs.FILES | {"text": lambda: {"a.txt": b"one\ntwo\n"}}
DESCRIBE = """
import importlib.metadata, json, shardwright
from shardwright.media.image import _jpeg_blocks
files = [str(file) for file in importlib.metadata.files("shardwright")]
print(json.dumps([shardwright.__file__, _jpeg_blocks.__file__, files]))
"""


def without(*prefixes):
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def tool(program, *arguments, **options):
    """Runs a program on PATH. It may reach the registry, since PYTHONPATH holds our guard."""
    path = shutil.which(program)
    assert path, f"{program} was not found"
    return samples.run(path, *arguments, env=without("PYTHONPATH", "GIT_"), **options)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A new git repository of the working tree, so that no leftover of a build gets in."""
    folder = tmp_path_factory.mktemp("checkout")
    listed = tool("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY).stdout
    files = [name for name in listed.split("\0") if (REPOSITORY / name).is_file()]
    samples.write_files(folder, {name: (REPOSITORY / name).read_bytes() for name in files})
    author = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        tool("git", *command, cwd=folder)
    return folder


def requirement(route, checkout, folder):
    if route == "git":
        return f"git+{checkout.as_uri()}"
    copy = shutil.copytree(checkout, folder / "source", ignore=shutil.ignore_patterns(".git"))
    build = f"from setuptools import build_meta; build_meta.build_{route}('../dist')"
    samples.run("python", "-c", build, cwd=copy)
    (built,) = (folder / "dist").iterdir()
    return built


@pytest.fixture(
    scope="module",
    params=[pytest.param(route, marks=pytest.mark.install) for route in ("wheel", "sdist", "git")],
)
def environment(request, checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    wanted, made = requirement(request.param, checkout, folder), folder / "env"
    if shutil.which("uv"):
        tool("uv", "venv", "--no-python-downloads", "--python", PYTHON, made, cwd=folder)
        tool("uv", "pip", "install", "--python", made, wanted, cwd=folder)
    else:
        tool(PYTHON, "-m", "venv", made, cwd=folder)
        tool(made / "bin/python", "-m", "pip", "install", "--no-compile", wanted, cwd=folder)
    yield made
    shutil.rmtree(made)  # Gigabytes.


@pytest.fixture
def run(environment, tmp_path):
    """Runs an installed program as a user would, without the suite's settings for TensorFlow."""
    env = without("TF_", "EPATH_") | {"PATH": f"{environment}/bin{os.pathsep}{os.environ['PATH']}"}

    def run(program, *arguments, **options):
        path = environment / "bin" / program
        return samples.run(path, *arguments, env=env, **{"cwd": tmp_path, **options})

    return run


def check_tfds_builds_every_file_of_builders(tfds, folder):
    """`tfds` runs that command in a checkout's root, where it puts the root on `sys.path`."""
    names = sorted(path.stem for path in REPOSITORY.glob("builders/[!_]*.py"))
    for name in names:
        source = samples.write_files(folder / "in" / name, SOURCES[name]())
        samples.build(source, folder / "expected", find_builder(name))
    paths = [f"builders/{name}" for name in names]
    manual = ["--manual_dir", folder / "in", "--add_name_to_manual_dir"]
    tfds("build", *paths, *manual, "--data_dir", folder / "out")
    assert shards(folder / "out") == shards(folder / "expected")
    assert len(shards(folder / "out")) >= len(names)


def check_shardwright_builds(command, builder, folder):
    name = pathlib.Path(builder).stem
    source = samples.write_files(folder / "in" / name, SOURCES[name]())
    samples.build(source, folder / "expected", find_builder(name))
    command("build", builder, source, "--data-dir", folder / "out", "--no-throughput")
    assert shards(folder / "out") == shards(folder / "expected") != {}


def shards(folder):
    return {name: data for name, data in samples.contents(folder).items() if "-of-" in name}


def test_with_a_wheel_tfds_build_works_in_the_root(wheel_python, tmp_path):
    tfds = functools.partial(samples.run, wheel_python, samples.BIN / "tfds", cwd=REPOSITORY)
    check_tfds_builds_every_file_of_builders(tfds, tmp_path)


def test_with_a_wheel_our_command_and_imports_work_in_the_root(wheel_python, tmp_path):
    package, extension, _ = json.loads(
        samples.run(wheel_python, "-c", DESCRIBE, cwd=REPOSITORY).stdout
    )
    assert package.startswith(str(wheel_python.parents[1]))
    assert extension.startswith(str(wheel_python.parents[1]))
    command = functools.partial(samples.run, wheel_python.parent / "shardwright", cwd=REPOSITORY)
    check_shardwright_builds(command, "builders/image_folder", tmp_path)


def test_tfds_build_works_in_the_root(run, checkout, tmp_path):
    check_tfds_builds_every_file_of_builders(functools.partial(run, "tfds", cwd=checkout), tmp_path)


@pytest.mark.parametrize("builder", ["image_folder", *(f"builders/{name}.py" for name in SOURCES)])
def test_our_command_works_in_the_root(builder, run, checkout, tmp_path):
    check_shardwright_builds(functools.partial(run, "shardwright", cwd=checkout), builder, tmp_path)


def test_it_installs_one_name_with_its_types_and_its_extension(run, environment):
    package, extension, files = json.loads(run("python", "-c", DESCRIBE).stdout)
    assert package.startswith(str(environment))
    assert extension.startswith(str(environment))
    assert "shardwright/py.typed" in files
    others = [file for file in files if not re.match(r"shardwright(-[^/]+\.dist-info)?/", file)]
    assert others == ["../../../bin/shardwright"]


def test_the_demo_builds_both_formats_quietly(run):
    done = run("shardwright", "demo", "--json")
    datasets = json.loads(done.stdout)["datasets"]
    assert set(datasets) == {"tfrecord", "avro"}
    assert all(each["splits"]["train"]["examples"] for each in datasets.values())
    assert not NOISE.search(done.stderr), done.stderr


def test_tfds_build_finds_the_builder_by_its_import(run, pets, tmp_path):
    imports = ["--imports", "shardwright.builders.image_folder"]
    run("tfds", "build", "image_folder", *imports, "--manual_dir", pets, "--data_dir", "out")
    samples.build(pets, tmp_path / "expected")
    assert samples.contents(tmp_path / "out") == samples.contents(tmp_path / "expected")


def test_commands_are_quiet_unless_verbose(run, pets, tmp_path):
    samples.write_files(tmp_path, {"texts/a.txt": b"one\ntwo\n", "rows.csv": b"a,b\n1,x\n2,\n"})
    dataset, out = "out/image_folder/tfrecord/1.0.0", ["--data-dir", "out"]
    quickly = [*out, "--no-throughput"]
    for command in (
        ["--help"],
        ["build", "image_folder", pets, *out],
        ["verify", dataset],
        ["inspect", dataset],
        ["throughput", dataset],
        ["convert", dataset, "--format", "avro", *out],
        ["build", "table", "rows.csv", *quickly],
        ["new", "poems"],
        ["preflight", "poems.py", "texts"],
        ["build", "poems.py", "texts", *quickly],
    ):
        done = run("shardwright", *command)
        assert not NOISE.search(done.stderr), f"{command}: {done.stderr}"
    loud = run("shardwright", "build", "poems.py", "texts", "--name=loud", *quickly, "--verbose")
    assert NOISE.search(loud.stderr)
