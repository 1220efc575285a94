"""Installs builders/ and pipelines/ inside the shardwright package.

At the top level those two names would collide with users' own packages.
"""

import glob

from setuptools import Extension, find_packages, setup

setup(
    packages=[
        *find_packages(include=["shardwright", "shardwright.*"]),
        "shardwright.builders",
        "shardwright.pipelines",
        *(f"shardwright.pipelines.{name}" for name in find_packages("pipelines")),
    ],
    package_dir={
        "shardwright": "shardwright",
        "shardwright.builders": "builders",
        "shardwright.pipelines": "pipelines",
    },
    package_data={
        "shardwright": ["py.typed"],
        "shardwright.images": ["*.pyi"],
        "shardwright.pipelines.page": ["templates/*"],
    },
    ext_modules=[
        # Only a speed-up: with no C compiler, everything works and gives the same results.
        Extension(
            "shardwright.images._jpeg_blocks",
            ["shardwright/images/native/jpeg_blocks.c"],
            depends=sorted(glob.glob("shardwright/images/native/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-fwrapv"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
