"""Describes the project in the folder above, without the dependencies that only building needs."""

import pathlib
import re
import runpy
import tomllib

ROOT = pathlib.Path("..")
ONLY_FOR_BUILDING = {
    "apache-beam",
    "gcsfs",
    "importlib_resources",
    "mlcroissant",
    "tensorflow",
    "tensorflow-datasets",
    "wheel",
}

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
runpy.run_path(str(ROOT / "setup.py"))["set_up"](
    ROOT,
    name=project["name"],
    version=runpy.run_path(str(ROOT / "src/shardwright/version.py"))["__version__"],
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=[
        requirement
        for requirement in project["dependencies"]
        if re.split(r"[^\w.-]", requirement)[0] not in ONLY_FOR_BUILDING
    ],
    entry_points={"console_scripts": list(map(" = ".join, project["scripts"].items()))},
)
