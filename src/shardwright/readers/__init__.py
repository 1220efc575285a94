"""Reads stored datasets into Python, tf.data, PyTorch and DALI. Each is imported only on use."""
