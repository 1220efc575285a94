"""The Avro format: its container files, its schemas, our shards, and decoding to Arrow."""
