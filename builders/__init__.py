"""The built-in datasets, one file each.

librispeech_flac.py uses only the public API, so it is the one to copy for a dataset of your own.
"""
