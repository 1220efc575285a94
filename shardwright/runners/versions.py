"""What must be the same on the launcher and on its workers."""

import functools
import hashlib
import importlib.metadata
import pathlib
import re
import sys
from collections.abc import Mapping

import shardwright
from shardwright.errors import BuildError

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
        "Shardwright": f"{shardwright.__version__}+{_library_digest()}",
    }


def of_image(image: str) -> dict[str, str]:
    """The versions that an image's name gives away."""
    found = {what: pattern.search(image) for what, pattern in _IN_IMAGE_NAMES.items()}
    return {what: match[1] for what, match in found.items() if match}


def require_same(launcher: Mapping[str, str]) -> None:
    for what, version in installed().items():
        if launcher[what] != version:
            raise BuildError(
                f"The workers have {what} {version}, and the launcher has {launcher[what]}. "
                "Give them the launcher's versions: build their image anew, if they have one."
            )


def _library_digest() -> str:
    """Tells apart two commits with one version number."""
    root = pathlib.Path(shardwright.__file__).parent
    # An editable install keeps these two elsewhere.
    apart = ("builders", "pipelines")
    paths = (p for p in root.rglob("*.py") if p.relative_to(root).parts[0] not in apart)
    texts = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in paths)
    return hashlib.sha256(b"".join(texts)).hexdigest()[:8]
