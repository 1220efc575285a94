"""Avro files into tf.data, a column at a time."""
