"""TFDS's features, metadata files and split expressions. Importing a module here imports TFDS."""
