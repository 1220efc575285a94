"""Builds an unchanged TFDS builder: it calls the builder's code, and a sorted write does the rest.

`request` turns TFDS's arguments into ours, `build` decides what to do about a stored version, and
`run` runs the builder. `splits` asks it for its splits, and `sharding` cuts them as TFDS does.
"""
