"""Builds an unchanged TFDS builder: it calls the builder's code, and our keyed write does the rest.

`build` runs the steps. `splits` asks the builder for its splits, `sharding` cuts them as TFDS does,
`finished` recognizes a finished version, and `checkpoints` lets a rerun skip finished splits.
"""
