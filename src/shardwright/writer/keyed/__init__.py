"""Writes examples that have a key but no address, so that their payload must be sorted.

They come from a TFDS builder's generator, or from a PCollection. The steps are:

1. `encoding` turns them into serialized records, each with a sort key.
2. `runs` sorts the records into temporary files.
3. `key_ranges` cuts a histogram of the keys into shards.
4. `job` writes each shard by merging its part of the runs, and commits the dataset.

`sink` does what a launcher would, for a write at the end of a user's own pipeline.
`shuffling` stands in for `encoding` when a table is built with `--shuffle`.
"""
