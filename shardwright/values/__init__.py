"""Converts between the values that users give and get, and the plain ones that formats store.

A plain value is None, bytes, str, int, float, bool, a NumPy array (for a tensor), or a list or
dict of plain values. `Field.held_as` says which.
"""
