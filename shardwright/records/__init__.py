"""TFRecord files that were made elsewhere: their framing, their features and their values."""
