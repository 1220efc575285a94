"""Gives a mock's workers only those of this environment's packages that real ones would have."""

import collections
import csv
import functools
import importlib.metadata
import pathlib
import sysconfig
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SITE = pathlib.Path(sysconfig.get_path("purelib"))


def on_beams_image(wheels):
    """Returns what Beam needs and what the wheels require. The real image has a few more."""
    wanted = ["apache-beam[gcp]", "pip", "setuptools"]
    for wheel in wheels:
        (info,) = (each for each in zipfile.Path(wheel).iterdir() if ".dist-info" in each.name)
        wanted += importlib.metadata.PathDistribution(info).requires or ()
    return needed_for(wanted)


def needed_for(wanted):
    """Returns the names of these requirements, and of all that they need in turn."""
    waiting, seen = [(text, "") for text in wanted], set()
    while waiting:
        text, extra = waiting.pop()
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        for its in {"", *requirement.extras}:
            if (key := (canonicalize_name(requirement.name), its)) not in seen:
                seen.add(key)
                waiting += [(each, its) for each in importlib.metadata.requires(key[0]) or ()]
    return {name for name, _ in seen}


def on_our_image(repository):
    """Returns what docker/Dockerfile installs."""
    lines = (repository / "requirements.txt").read_text().splitlines()
    return {line.partition("==")[0] for line in lines} - {"tensorflow", "keras", "libclang"}


def link(packages, site):
    for path, owners in _owners().items():
        # A folder that several packages share, such as `google`, is linked one level down.
        is_top = "/" not in path or len(_owners()[path.rpartition("/")[0]]) > 1
        if is_top and owners & packages and (len(owners) == 1 or (SITE / path).is_file()):
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).symlink_to(SITE / path)


@functools.cache
def _owners():
    """Returns the packages that have a file at or under each path."""
    found = collections.defaultdict(set)
    for package in importlib.metadata.distributions(path=[str(SITE)]):
        name = canonicalize_name(package.name)
        for path, *_ in csv.reader((package.read_text("RECORD") or "").splitlines()):
            while path and path[0] != "." and "__pycache__" not in path and name not in found[path]:
                found[path].add(name)
                path = path.rpartition("/")[0]
    return dict(found)
