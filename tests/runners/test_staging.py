import importlib
import importlib.metadata
import pathlib
import subprocess
import sys
import tomllib
import types
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardwright.runners import staging, worker_imports
from shardwright.runners.user_code import find_user_code
from tests.support import samples
from tests.support.cloud import installed, workers


def staged(folder, requirements=None, imports=()):
    options = types.SimpleNamespace(requirements_file=requirements, extra_packages=["theirs.whl"])
    staging.stage(options, imports, str(folder))
    return options


def test_the_wheel_pins_what_workers_and_the_builder_import(tmp_path):
    theirs, wheel = staged(
        tmp_path, imports=["yaml", "tensorflow", "google", "absent"]
    ).extra_packages
    assert theirs == "theirs.whl"
    (package,) = importlib.metadata.distributions(path=[wheel])
    pins = dict(requirement.lower().split("==") for requirement in package.requires)
    assert {"pillow", "fastavro", "simplejpeg", "pyyaml", "tensorflow"} <= set(pins)
    assert "absent" not in pins
    assert all(importlib.metadata.version(name) == version for name, version in pins.items())
    assert "shardwright/pipelines/cli/throughput.py" in zipfile.ZipFile(wheel).namelist()


def test_a_git_requirement_becomes_a_wheel_and_shardwrights_own_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads this one backwards.
    setup = b"import setuptools; setuptools.setup(name='tools', version='1', py_modules=['tools'])"
    repository = samples.write_files(tmp_path / "tools", {"setup.py": setup, "tools.py": b""})
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.test"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], check=True)
    lines = {
        "all.txt": f"-r base.txt\ntools @ git+file://{repository}  # ours\n"
        "shardwright @ git+https://example.test/shardwright.git\n",
        "base.txt": "six==1.17.0\n",
    }
    samples.write_files(tmp_path, {name: text.encode() for name, text in lines.items()})
    options = staged(tmp_path, str(tmp_path / "all.txt"))
    assert pathlib.Path(options.requirements_file).read_text() == "six==1.17.0\n"
    names = [pathlib.Path(path).name.split("-")[0] for path in options.extra_packages[1:]]
    assert names == ["tools", "shardwright"]


def test_a_build_that_pypi_lacks_is_named(tmp_path, monkeypatch):
    (tmp_path / "flame-2.0+cpu.dist-info").mkdir()
    (tmp_path / "flame-2.0+cpu.dist-info/METADATA").write_text("Name: flame\nVersion: 2.0+cpu\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(staging, "_providers", lambda: {"fire": {"flame"}})
    assert staging._requirements(["flame"]) == (["flame==2.0"], [])
    (note,) = staging.notes_on_staging(["fire"])
    assert "PyPI does not have flame 2.0+cpu" in note


def test_what_the_image_lacks_is_named():
    (note,) = staging.notes_on_image(["tensorflow", "PIL", "pyarrow", "hypothesis"])
    assert note.startswith("The workers import hypothesis, tensorflow, and")
    assert not list(staging.notes_on_image(["numpy", "pyarrow"]))


SOURCE = """
import jinja2, yaml
from dill import dumps
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf
UNPICKLABLE, MARKUP = (n for n in ()), jinja2.utils.markupsafe.Markup("a")
def for_the_launcher():
    import lxml
def load():
    {}
"""
EVERYTHING = {"jinja2", "yaml", "dill", "tensorflow_datasets", "lxml"}


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("return 1", set()),
        ("return yaml.safe_load, dumps", {"yaml", "dill"}),
        ("return MARKUP", {"markupsafe"}),
        ("return lambda: for_the_launcher()", {"lxml"}),
        ("from flask.json import dumps", {"flask"}),
        ("return tfds.features", {"tensorflow_datasets", "tensorflow"}),
        ("return tf.constant", {"etils", "tensorflow", "tensorflow_datasets"}),
        ("return UNPICKLABLE", EVERYTHING),
        ("import shipped", EVERYTHING),
    ],
)
def test_only_what_the_workers_use_counts(body, wanted, tmp_path, monkeypatch):
    (tmp_path / "shipped.py").write_text(SOURCE.format(body))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "shipped", None)  # So that it is removed afterwards.
    del sys.modules["shipped"]
    source = types.SimpleNamespace(load=importlib.import_module("shipped").load)
    assert worker_imports.of_content(source, find_user_code(source)) == wanted


def test_workers_on_beams_image_get_every_dependency_that_is_not_only_the_launchers(tmp_path):
    launchers = {"gcsfs", "jinja2", "mlcroissant", "tensorflow", "wheel"}
    project = tomllib.loads((workers.REPOSITORY / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(text) for text in project["dependencies"]]
    names = {canonicalize_name(r.name) for r in wanted if not r.marker or r.marker.evaluate()}
    options = types.SimpleNamespace(requirements_file=None, extra_packages=None)
    staging.stage(options, (), str(tmp_path))
    assert names - installed.on_beams_image(options.extra_packages) <= launchers
