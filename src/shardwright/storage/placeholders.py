"""Recognizes the placeholder that a failed download or checkout leaves instead of a file."""

from shardwright.errors import BadInputError


def reject_placeholder_file(data: bytes, wanted: str) -> None:
    start = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not data:
        raise BadInputError("empty file")
    if start.startswith(b"version https://git-lfs"):
        raise BadInputError(f"a Git LFS pointer, not {wanted}; run `git lfs pull`")
    if start.startswith(b"<"):
        raise BadInputError(f"a web page (HTML or XML), not {wanted}")
