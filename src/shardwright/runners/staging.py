"""Stages Shardwright and the user's requirements for workers that run Beam's own image.

Shardwright is staged as a wheel of its installed files. A requirement that names a URL or a
repository is built into a wheel here, so the workers need no git.

On a worker, Beam's `boot` first installs the requirements file, and then each extra package in
turn. pip looks on PyPI for whatever such a package needs and the worker does not have yet.
"""

import functools
import importlib
import importlib.metadata
import json
import pathlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from wheel.wheelfile import WheelFile

from shardwright.errors import BuildError, UsageError
from shardwright.runners import versions
from shardwright.version import __version__

# Workers get the launcher's versions of these, since they decide the bytes that are written.
# The first installed name of each tuple is used.
_WORKER_PACKAGES = (
    *[(name,) for name in ("backports.zstd", "cramjam", "fastavro", "google-crc32c", "numpy")],
    *[(name,) for name in ("importlib_resources", "isal", "pillow", "simplejpeg", "tqdm")],
    *[(name,) for name in ("av", "boto3", "pandas", "pillow-heif", "psutil", "soundfile", "soxr")],
    *[(name,) for name in ("pyarrow", "xxhash")],
    ("opencv-python-headless", "opencv-contrib-python-headless", "opencv-python"),
    ("tensorflow-datasets", "tfds-nightly"),
)
_NEVER_ADDED = frozenset({"apache-beam", "shardwright"})
_DIRECT = re.compile(r"^(?:-e\s+|--editable[ =]\s*)?([^-].*://.*|[./].*)")
_PATH_OPTION = re.compile(r"(-[rcf]|--requirement|--constraint|--find-links)[ =]\s*(\S+)")
# Beam's image has the C library of Debian 12, which is glibc 2.36.
_WORKER_PLATFORMS = (
    *(f"manylinux_2_{n}_x86_64" for n in range(36, 16, -1)),
    "manylinux2014_x86_64",
)
_SHARDWRIGHT = re.compile(r"^shardwright(?![\w.-])|#egg=shardwright(?![\w.-])", re.IGNORECASE)


def stage(setup_options: Any, imports: Iterable[str], folder: str) -> None:
    """Points Beam's options for the workers' packages at files that it makes in `folder`."""
    lines: list[str] = []
    constraints: list[str] = []
    if setup_options.requirements_file:
        _read_requirements(pathlib.Path(setup_options.requirements_file), lines, constraints)
    plain = [line for line in lines if not _DIRECT.match(line)]
    wheels = _build_wheels([match[1] for match in map(_DIRECT.match, lines) if match], folder)
    given = [*(setup_options.extra_packages or ()), *wheels]

    # A package that the user gives as a file may be on no index.
    needed = _needed_packages(imports)[0] - set(map(_name_of_file, given))
    pinned, direct = _requirements(needed)
    _refuse_other_versions([*plain, *constraints], needed, setup_options.requirements_file)
    given += _build_wheels(direct, folder)
    others = [path for path in given if _name_of_file(path) != "shardwright"]
    setup_options.extra_packages = [str(_own_wheel(folder, pinned)), *_in_order_of_need(others)]
    _stage_requirements_file(setup_options, plain, constraints, folder)


def notes_on_staging(imports: Iterable[str]) -> Iterator[str]:
    """Says what the workers import that cannot be staged as it is installed here."""
    packages, ambiguous = _needed_packages(imports)
    for module in sorted(ambiguous):
        yield (
            f"Several packages provide `{module}`, so none is staged. If Beam's image lacks the "
            "one that the builder needs, name it in --requirements_file."
        )
    for name in sorted(packages):
        package = importlib.metadata.distribution(name)
        public, _, variant = package.version.partition("+")
        if variant and not _origin(package):
            yield (
                f"PyPI does not have {name} {package.version}, so each worker will install its "
                f"default build of {public}, which may be gigabytes larger. To keep yours, use a "
                "custom image."
            )


def notes_on_image(imports: Iterable[str]) -> Iterator[str]:
    """Says what the workers import that the image of docker/Dockerfile may lack."""
    required = map(Requirement, importlib.metadata.requires("shardwright") or ())
    held = {canonicalize_name(each.name) for each in required if "extra" not in str(each.marker)}
    lacking = _needed_packages(imports)[0] - _needed_packages(())[0] - (held - {"tensorflow"})
    if lacking:
        yield (
            f"The builder's files import {', '.join(sorted(lacking))}, and nothing is installed in "
            "a custom image. It must have those that the workers use, as from USER_REQUIREMENTS."
        )


@functools.cache
def _providers() -> dict[str, set[str]]:
    found = importlib.metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


def _needed_packages(imports: Iterable[str]) -> tuple[set[str], set[str]]:
    """Returns the packages to stage, and the modules that any of several packages may provide."""
    installed = set().union(*_providers().values())
    needed: set[str] = set()
    for choices in _WORKER_PACKAGES:
        needed.update([name for name in map(canonicalize_name, choices) if name in installed][:1])
    ambiguous = set()
    modules = set(imports)
    if "keras" in modules:  # It imports TensorFlow, and does not require it.
        modules.add("tensorflow")
    for module in modules:
        owners = _providers().get(module, set())
        if len(owners) == 1:
            needed |= owners
        elif owners and not owners & needed:
            ambiguous.add(module)
    return needed - _NEVER_ADDED, ambiguous


def _origin(package: importlib.metadata.Distribution) -> dict[str, Any]:
    """Returns the URL or repository that a package came from, or nothing for an index."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    is_condas = package.read_text("INSTALLER") in ("conda", "conda\n")
    return {} if is_condas and "vcs_info" not in origin else origin


def _requirements(packages: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns pins for the packages from an index, and URLs for the rest."""
    pinned, direct = [], []
    for name in sorted(packages):
        package = importlib.metadata.distribution(name)
        origin = _origin(package)
        if "vcs_info" in origin:
            vcs = origin["vcs_info"]
            inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            direct.append(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{inside}")
        elif origin:
            direct.append(origin["url"])
        else:
            pinned.append(f"{name}=={package.version.partition('+')[0]}")
    return pinned, direct


def _read_requirements(path: pathlib.Path, lines: list[str], constraints: list[str]) -> None:
    """Adds the lines of a file and its includes to the lists, except any that name Shardwright."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the requirements file {path}: {error.strerror}") from error
    for line in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        found = _PATH_OPTION.match(line)
        option, target = (found[1], path.parent / found[2]) if found else (None, path)
        if option in ("-r", "--requirement"):
            _read_requirements(target, lines, constraints)
        elif option in ("-c", "--constraint"):
            _read_requirements(target, constraints, constraints)
        elif option and target.exists():  # pip looks beside the file, whose lines are moved.
            lines.append(f"{option} {target.resolve().as_uri()}")
        elif line and not _SHARDWRIGHT.search(line):
            lines.append(line)


def _refuse_other_versions(lines: Iterable[str], pinned: set[str], path: str) -> None:
    """pip would silently replace such a version, since `boot` installs the pins later."""
    for line in lines:
        try:
            requirement = Requirement(line.partition(" --")[0])
        except InvalidRequirement:  # It is an option, or pip will name the fault.
            continue
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate()
        if not applies or name not in {*pinned, "apache-beam"}:
            continue
        version = importlib.metadata.version(name)
        if not requirement.specifier.contains(version, prereleases=True):
            raise UsageError(
                f"{path} asks for {requirement}, but the workers get this machine's {name}, which "
                f"is {version}. Install that requirement here, or change it."
            )


def _stage_requirements_file(
    setup_options: Any, lines: Sequence[str], constraints: Sequence[str], folder: str
) -> None:
    """Stages the lines, and the packages that they name, which may be on a private index."""
    setup_options.requirements_file = None
    if not lines:
        return
    files = []
    if constraints:
        files.append(pathlib.Path(folder, "shardwright-constraints.txt"))
        files[0].write_text("".join(f"{line}\n" for line in constraints))
        lines = [f"-c {files[0].name}", *lines]
    path = pathlib.Path(folder, "requirements.txt")
    path.write_text("".join(f"{line}\n" for line in lines))
    setup_options.requirements_file = str(path)
    if not setup_options.requirements_cache and not setup_options.requirements_cache_only_sources:
        # Beam would download them, but it takes each line for a name, even an option or a hash.
        setup_options.requirements_cache = "skip"
        platforms = [f"--platform={platform}" for platform in _WORKER_PLATFORMS]
        arguments = ["download", *platforms, "-r", str(path)]
        files += _files_from_pip("--dest", arguments, "download the requirements", folder)
    setup_options.files_to_stage = [*(setup_options.files_to_stage or ()), *map(str, files)]


def _build_wheels(requirements: Iterable[str], folder: str) -> list[str]:
    wheels = []
    for requirement in requirements:
        bare = re.sub(r"^[\w.-]+\s*@\s*(?=\S+$)", "", requirement)  # Older pips need a bare URL.
        wheels += _files_from_pip("--wheel-dir", ["wheel", "--", bare], f"build {bare}", folder)
    return list(map(str, wheels))


def _files_from_pip(
    output_flag: str, arguments: Sequence[str], purpose: str, folder: str
) -> list[pathlib.Path]:
    out = tempfile.mkdtemp(dir=folder)
    verb, *rest = arguments
    command = [sys.executable, "-m", "pip", verb, "--no-deps", "-q", output_flag, out, *rest]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        message = f"Cannot {purpose} for the workers:\n{done.stderr.strip()[-600:]}"
        raise BuildError(re.sub(r"://[^/@\s]+@", "://", message))  # A URL may hold a token.
    return sorted(pathlib.Path(out).iterdir())


def _name_of_file(path: str) -> str:
    """Returns the name of the package in a wheel or a source archive."""
    return canonicalize_name(re.split(r"-\d", pathlib.PurePath(path).name)[0])


def _in_order_of_need(paths: Sequence[str]) -> list[str]:
    """Puts each wheel after the files that it needs. The others keep their order."""
    waiting = {pathlib.PurePath(path).name: path for path in paths}
    ordered: list[str] = []

    def add(file: str) -> None:
        if file not in waiting:
            return
        path = waiting.pop(file)
        for wheel in importlib.metadata.distributions(path=[path]):  # None, for any other file.
            needs = {canonicalize_name(Requirement(each).name) for each in wheel.requires or ()}
            for other in [each for each in waiting if _name_of_file(each) in needs]:
                add(other)
        ordered.append(path)

    for file in list(waiting):
        add(file)
    return ordered


def _own_wheel(folder: str, requirements: Iterable[str]) -> pathlib.Path:
    stem = f"shardwright-{__version__}"
    headers = {
        "METADATA": [
            *("Metadata-Version: 2.1", "Name: shardwright", f"Version: {__version__}"),
            *(f"Requires-Dist: {requirement}" for requirement in requirements),
        ],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
    }
    path = pathlib.Path(folder, f"{stem}-py3-none-any.whl")
    files = {
        f"{name.replace('.', '/')}/{file.relative_to(root).as_posix()}": file
        for name, root in versions.package_folders().items()
        # A worker that cannot load a compiled extension does without it.
        for file in (*root.rglob("*.py"), *root.rglob("*.abi3.so"))
    }
    with WheelFile(path, "w") as wheel:
        for name, file in files.items():
            wheel.writestr(name, file.read_bytes())
        for name, lines in headers.items():
            wheel.writestr(f"{stem}.dist-info/{name}", "".join(f"{line}\n" for line in lines))
    return path
