"""Keeps held-out data held out under `--split-fractions`.

A hash of an input's name or of a row gives its split, so a copy, a rename or a correction could
move it. Only loading shows which examples are equal, so the commit compares their fingerprints. It
*pins* an input to the split where it belongs, and the build is planned again. A block of examples
cannot be pinned, so there the commit stops.
"""
