"""Checks and decodes video files with PyAV."""
