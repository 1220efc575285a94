"""Installs builders/ and pipelines/ inside the shardwright package.

At the top level those two names would collide with users' own packages.
"""

import pathlib
import tempfile

from setuptools import Extension, find_packages, setup


def optional_extension(root: pathlib.Path, package: str, name: str) -> Extension:
    """Without a C compiler, everything except --restart-markers still gives the same results."""
    native = root / "src/shardwright" / package / "native"
    return Extension(
        f"shardwright.{package.replace('/', '.')}._{name}",
        [str(native / f"{name}.c")],
        depends=sorted(map(str, native.glob("*.h"))),
        define_macros=[
            ("Py_LIMITED_API", "0x030B0000"),
            # Python 3.13's headers no longer choose this function, without which 3.11 and 3.12
            # refuse "y#". One checkout's extensions serve all of its environments.
            ("PyArg_ParseTuple", "_PyArg_ParseTuple_SizeT"),
        ],
        extra_compile_args=["-O3", "-fwrapv"],
        py_limited_api=True,
        optional=True,
    )


def set_up(root: pathlib.Path, **metadata: object) -> None:
    """reading/setup.py calls this too, with other metadata than pyproject.toml has."""
    # In a lasting build/, a module that has since been moved or deleted would get into the wheel.
    with tempfile.TemporaryDirectory() as build_folder:
        setup(
            packages=[
                *find_packages(str(root / "src")),
                "shardwright.builders",
                "shardwright.pipelines",
                *(
                    f"shardwright.pipelines.{name}"
                    for name in find_packages(str(root / "pipelines"))
                ),
            ],
            package_dir={
                "shardwright": str(root / "src/shardwright"),
                "shardwright.builders": str(root / "builders"),
                "shardwright.pipelines": str(root / "pipelines"),
            },
            package_data={
                "shardwright": ["py.typed"],
                "shardwright.formats": ["*.pyi"],
                "shardwright.media.image": ["*.pyi"],
                "shardwright.media.audio": ["*.pyi"],
                "shardwright.sources.table": ["*.pyi"],
                "shardwright.storage": ["*.pyi"],
                "shardwright.pipelines.html_report": ["templates/*"],
            },
            ext_modules=[
                optional_extension(root, "media/image", "jpeg_blocks"),
                optional_extension(root, "media/audio", "flac_frames"),
                optional_extension(root, "formats", "records"),
                optional_extension(root, "formats", "row_writers"),
                optional_extension(root, "sources/table", "text_blocks"),
                optional_extension(root, "storage", "small_files"),
            ],
            options={
                "build": {"build_base": build_folder},
                "bdist_wheel": {"py_limited_api": "cp311"},
            },
            **metadata,
        )


if __name__ == "__main__":
    set_up(pathlib.Path())
