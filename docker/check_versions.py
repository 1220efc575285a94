"""Fails the image's build if it does not hold the Python and Beam that its arguments name."""

import sys

from shardwright.runners import versions

for what, wanted in zip(("Python", "Beam"), sys.argv[1:], strict=True):
    if versions.installed()[what] != wanted:
        sys.exit(f"The image has {what} {versions.installed()[what]}, but was asked for {wanted}")
