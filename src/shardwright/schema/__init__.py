"""Describes features as `Field`s, and validates, encodes, decodes and infers their values."""
