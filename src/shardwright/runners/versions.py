"""Checks that the launcher and its workers have the same versions."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import pathlib
import re
import sys
from collections.abc import Mapping
from typing import Any

from shardwright.errors import BuildError
from shardwright.version import __version__

# Beam's images, and the tags that docker/cloudbuild.yaml gives ours.
_IN_IMAGE_NAMES = {
    "Python": re.compile(r"(?:beam_python|[:_-]py(?:thon)?)(3\.\d+)"),
    "Beam": re.compile(r"(?:beam_python3\.\d+_sdk:|[:_-]beam-?)(2\.\d+\.\d+)"),
}


@functools.cache
def installed() -> dict[str, str]:
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "Beam": importlib.metadata.version("apache-beam"),
        "Shardwright": f"{__version__}+{_library_digest()}",
    }


def of_image(image: str) -> dict[str, str]:
    """Returns the versions that an image's name states."""
    found = {what: pattern.search(image) for what, pattern in _IN_IMAGE_NAMES.items()}
    return {what: match[1] for what, match in found.items() if match}


def require_same(launcher: Mapping[str, str]) -> None:
    for what, version in installed().items():
        if launcher[what] != version:
            raise BuildError(
                f"The workers have {what} {version}, and the launcher has {launcher[what]}. "
                "Install the launcher's versions on them, or rebuild their image."
            )


def package_folders() -> dict[str, pathlib.Path]:
    """Returns the folder of each top package. An editable install keeps the three apart."""
    names = ("shardwright", "shardwright.builders", "shardwright.pipelines")
    specs: dict[str, Any] = {name: importlib.util.find_spec(name) for name in names}
    return {name: pathlib.Path(spec.origin).parent for name, spec in specs.items()}


def _library_digest() -> str:
    """Distinguishes two commits that have the same version number."""
    paths = {path for folder in package_folders().values() for path in folder.rglob("*.py")}
    texts = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in paths)
    return hashlib.sha256(b"".join(texts)).hexdigest()[:8]
