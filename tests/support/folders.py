"""Reads and writes whole folders, on any file system."""

from shardwright import storage


def contents(folder):
    entries = storage.get_filesystem(folder).walk(folder, hidden=lambda name: False)
    return {each.path: storage.read(f"{folder}/{each.path}") for each in entries}


def put(folder, files):
    for name, data in files.items():
        storage.write(f"{folder}/{name}", data)
