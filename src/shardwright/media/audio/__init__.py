"""Recognizes, checks, decodes and cuts audio files."""
