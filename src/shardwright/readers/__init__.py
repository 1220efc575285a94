"""Reads stored records by position or in runs, and hands them to tf.data and DALI."""
