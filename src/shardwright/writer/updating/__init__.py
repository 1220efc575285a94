"""Brings a finished dataset up to date with its source, and keeps the shards that still hold."""
