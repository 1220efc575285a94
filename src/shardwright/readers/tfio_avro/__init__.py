"""Reads Avro files into tf.data a column at a time, as TensorFlow I/O's Avro reader did."""
