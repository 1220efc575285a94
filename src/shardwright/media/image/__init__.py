"""Recognizes, checks, converts and decodes images."""
