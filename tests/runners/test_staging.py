import hashlib
import importlib
import importlib.metadata
import io
import pathlib
import subprocess
import sys
import tomllib
import zipfile

import pytest
from apache_beam.options.pipeline_options import SetupOptions
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tensorflow_datasets.core import registered

from shardwright import BuildError, UsageError
from shardwright.runners import payload, staging
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import find_builder_code, find_user_code, with_staged
from tests.runners import user_builders
from tests.support import samples
from tests.support.cloud import installed, workers
from tests.support.tfds_builders import make


@pytest.fixture(autouse=True)
def no_index(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def staged(folder, requirements=None, imports=(), flags=()):
    options = SetupOptions([*flags])
    options.requirements_file = requirements and str(requirements)
    (folder / "staged").mkdir()
    staging.stage(options, imports, str(folder / "staged"))
    return options


def names(paths):
    return [pathlib.Path(path).name.split("-")[0] for path in paths]


def pins_of(wheel):
    (package,) = importlib.metadata.distributions(path=[wheel])
    return dict(requirement.lower().split("==") for requirement in package.requires)


def test_the_wheel_pins_what_workers_and_the_builder_import(tmp_path):
    imports = ["yaml", "tensorflow", "google", "absent"]
    wheel, theirs = staged(tmp_path, None, imports, ["--extra_package=theirs.whl"]).extra_packages
    assert theirs == "theirs.whl"
    pins = pins_of(wheel)
    assert {"pillow", "fastavro", "simplejpeg", "pyarrow", "pyyaml", "tensorflow"} <= set(pins)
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
    options = staged(tmp_path, tmp_path / "all.txt", flags=["--requirements_cache=skip"])
    assert pathlib.Path(options.requirements_file).read_text() == "six==1.17.0\n"
    assert names(options.extra_packages) == ["shardwright", "tools"]


def test_each_file_comes_after_what_it_needs_and_is_not_sought_on_pypi(tmp_path):
    wheels = [
        user_builders.wheel(tmp_path, "top", "1", requires=["Jinja2>=1", "shardwright"]),
        user_builders.wheel(tmp_path, "jinja2", "1", requires=["low"]),
        user_builders.wheel(tmp_path, "low", "1", requires=["jinja2; extra == 'all'"]),
    ]
    options = staged(tmp_path, None, ["jinja2"], [f"--extra_package={each}" for each in wheels])
    assert names(options.extra_packages) == ["shardwright", "low", "jinja2", "top"]
    assert "jinja2" not in pins_of(options.extra_packages[0])


def test_a_requirements_file_may_have_options_constraints_and_hashes(tmp_path):
    wheels = [user_builders.wheel(tmp_path / "private", "words", version) for version in "12"]
    hashes = [f"--hash=sha256:{hashlib.sha256(each.read_bytes()).hexdigest()}" for each in wheels]
    files = {
        "all.txt": "-f private\n-c limits.txt\nwords==1 \\\n  " + " ".join(hashes),
        "limits.txt": f"words==1 {hashes[0]}",
    }
    samples.write_files(tmp_path, {name: text.encode() for name, text in files.items()})
    options = staged(tmp_path, tmp_path / "all.txt")
    assert options.requirements_cache == "skip"
    limits, wheel = map(pathlib.Path, options.files_to_stage)
    assert (limits.read_text().strip(), wheel.name) == (files["limits.txt"], wheels[0].name)
    assert f"-c {limits.name}\n" in pathlib.Path(options.requirements_file).read_text()


def test_a_requirement_that_does_not_exist_is_named(tmp_path):
    (tmp_path / "all.txt").write_text("misspelt")
    with pytest.raises(BuildError, match=r"(?s)^Cannot download the requirements .* misspelt$"):
        staged(tmp_path, tmp_path / "all.txt")


@pytest.mark.parametrize("line", ["numpy<2", "Jinja2==2.0 --hash=sha256:00", "apache_beam[gcp]<2"])
def test_a_version_that_the_workers_would_not_get_is_refused(line, tmp_path):
    (tmp_path / "all.txt").write_text(f"pillow<1; python_version < '3'\ntqdm>1\n{line}")
    with pytest.raises(UsageError, match=rf"all.txt asks for {line[:5]}.* this machine's"):
        staged(tmp_path, tmp_path / "all.txt", ["jinja2"])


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
    assert note.startswith("The builder's files import hypothesis, tensorflow, and")
    assert not list(staging.notes_on_image(["numpy", "pyarrow"]))


BUILDER = """
import pathlib
import jinja2
import tensorflow_datasets as tfds
import shardwright

# The token is in ".env".
def for_the_launcher():
    import lxml
    return open(pathlib.Path(__file__).with_name("service.key"))

class Shipped(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    _split_generators = _generate_examples = None

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)
"""


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    names = (".env", "service.key", "checksums.tsv", "words/en.txt")
    samples.write_files(tmp_path, {"shipped.py": BUILDER.encode()} | dict.fromkeys(names, b""))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "shipped", None)  # So that it is removed afterwards.
    del sys.modules["shipped"]
    with registered.skip_registration():
        return make(importlib.import_module("shipped").Shipped, tmp_path / "out")


def test_every_package_that_the_files_import_counts(shipped):
    assert find_user_code(shipped).imports == {"jinja2", "lxml", "tensorflow_datasets"}


def test_only_tfdss_files_and_the_given_ones_are_staged(shipped, tmp_path):
    code = find_builder_code(shipped)
    code = with_staged(code, shipped, [tmp_path / "words/en.txt", __file__])
    packed = zipfile.ZipFile(io.BytesIO(payload.pack(None, code))).namelist()
    staged = ["checksums.tsv", "shipped.py", "test_staging.py", "words/en.txt"]
    assert sorted(name[5:] for name in packed if name.startswith("code/")) == staged
    listed, missed = Runner(["--runner=PortableRunner"]).notes_on_files(code)
    assert listed == f"These files are staged for the workers: {', '.join(staged)}."
    assert f"names {tmp_path}/service.key, which is not staged" in missed


def test_a_file_to_stage_must_exist_and_have_a_place_of_its_own(shipped, tmp_path):
    code, other = find_builder_code(shipped), tmp_path.with_name(f"{tmp_path.name}-other")
    with pytest.raises(UsageError, match="missing is not one"):
        with_staged(code, shipped, [tmp_path / "missing"])
    samples.write_files(other, {"service.key": b"another"})
    with pytest.raises(UsageError, match="Two different files would be staged as service"):
        with_staged(code, shipped, [tmp_path / "service.key", other / "service.key"])


def test_workers_on_beams_image_get_every_dependency_that_is_not_only_the_launchers(tmp_path):
    launchers = {"gcsfs", "jinja2", "mlcroissant", "tensorflow", "wheel"}
    project = tomllib.loads((workers.REPOSITORY / "pyproject.toml").read_text())["project"]
    wanted = [Requirement(text) for text in project["dependencies"]]
    needed = {canonicalize_name(r.name) for r in wanted if not r.marker or r.marker.evaluate()}
    assert needed - installed.on_beams_image(staged(tmp_path).extra_packages) <= launchers
