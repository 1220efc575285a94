"""Readers of tables, one module for each kind of file. `base.Reader` is their protocol."""
