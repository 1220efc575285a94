"""Writes examples that have a key but no address, so that their payload must be sorted.

They come from a TFDS builder's generator, or from a PCollection. The steps are:

1. `encoding` turns them into serialized records, each with a sort key, after `inferring` has found
   any fields that are unknown. For a table that is built with `--shuffle`, `shuffling` does that.
2. `runs` sorts the records into temporary files.
3. `planning` cuts each split into shards, by a histogram of its keys (`key_ranges`). For an update,
   `updating` does that for the records that differ from the stored ones (`comparing`).
4. `merging` writes each shard from its part of the runs, and `kept_shards` from a stored one.
"""
