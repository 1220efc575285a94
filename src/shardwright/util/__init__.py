"""Threads, processes, spilling, options and the terminal. Nothing here knows about datasets."""
