"""Recognising, checking, cutting and decoding audio."""
