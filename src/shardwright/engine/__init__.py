"""Runs each job that writes a dataset.

`lifecycle` has the steps that they share, and `options` what a user can ask of them. `from_source`,
`update`, `from_tfds`, `sink` and `export` each decide what their kind of job writes. `jobs` runs
that on Beam, with the graphs of `transforms`.
"""
