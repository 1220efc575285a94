"""Stages Shardwright and the user's requirements for workers that run Beam's own image.

Shardwright is staged as a wheel of its installed files. A requirement that names a URL or a
repository is built into a wheel here, so the workers need no git.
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
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.requirements import Requirement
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
    ("xxhash",),
    ("opencv-python-headless", "opencv-contrib-python-headless", "opencv-python"),
    ("tensorflow-datasets", "tfds-nightly"),
)
_NEVER_ADDED = frozenset({"apache-beam", "shardwright"})
_DIRECT = re.compile(r"^(?:-e\s+|--editable[ =]\s*)?([^-].*://.*|[./].*)")
_SHARDWRIGHT = re.compile(r"^shardwright(?![\w.-])|#egg=shardwright(?![\w.-])", re.IGNORECASE)


def stage(setup_options: Any, imports: Iterable[str], folder: str) -> None:
    """Adds to Beam's `extra_packages` and rewrites its `requirements_file`, in `folder`."""
    pinned, direct = _requirements(_needed_packages(imports)[0])
    if setup_options.requirements_file:
        lines = list(_requirement_lines(pathlib.Path(setup_options.requirements_file)))
        direct += [match[1] for match in map(_DIRECT.match, lines) if match]
        plain = [line for line in lines if not _DIRECT.match(line)]
        rewritten = pathlib.Path(folder, "requirements.txt")
        rewritten.write_text("".join(f"{line}\n" for line in plain))
        setup_options.requirements_file = str(rewritten) if plain else None
    built = {path.name: path for each in direct for path in _build_wheels(each, folder)}
    wheels = [path for name, path in built.items() if not name.startswith("shardwright-")]
    wheels.append(_own_wheel(folder, pinned))
    setup_options.extra_packages = [*(setup_options.extra_packages or ()), *map(str, wheels)]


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


def _requirement_lines(path: pathlib.Path) -> Iterator[str]:
    """Yields the lines of a file and its includes, except any that name Shardwright."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the requirements file {path}: {error.strerror}") from error
    for line in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.match(r"(?:-r|--requirement)[ =]\s*(\S+)", line):
            yield from _requirement_lines(path.parent / included[1])
        elif line and not _SHARDWRIGHT.search(line):
            yield line


def _build_wheels(requirement: str, folder: str) -> list[pathlib.Path]:
    out = tempfile.mkdtemp(dir=folder)
    requirement = re.sub(r"^[\w.-]+\s*@\s*(?=\S+$)", "", requirement)  # Older pips need a bare URL.
    command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-q",
        "-w",
        out,
        "--",
        requirement,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        shown = re.sub(r"://[^/@\s]+@", "://", requirement)  # It may hold a token.
        raise BuildError(f"Cannot build {shown} for the workers:\n{done.stderr.strip()[-600:]}")
    return list(pathlib.Path(out).glob("*.whl"))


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
