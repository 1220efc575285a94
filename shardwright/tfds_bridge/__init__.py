"""Our builder as a TFDS one. tests/test_contracts.py pins what we assume of TFDS."""
