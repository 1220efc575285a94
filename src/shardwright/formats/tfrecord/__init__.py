"""The TFRecord format: its framing, the encoding of Examples, our shards, and external files."""
