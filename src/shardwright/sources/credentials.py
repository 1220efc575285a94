"""Recognizes private keys and files of credentials, which must never become examples."""

import re
from collections.abc import Sequence

from shardwright.formats.table import COMPRESSED
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree

# Such files are small. A larger one that quotes a key is a document, and is not read here.
_MAX_SIZE = 64 << 10
_MAX_OTHER_LINES = 10  # In a file of settings.

_SETTINGS_EXTENSION = r"\.(ya?ml|toml|ini|cfg|conf|properties|xml)"
_NAME = re.compile(
    rf"""(^|/)(
        id_(rsa|dsa|ecdsa|ed25519)(_sk)?
        | [^/]*\.(pem|key|ppk|env|tfvars|tfstate|ovpn)
        | _?(netrc|pgpass|htpasswd|kubeconfig|s3cfg|pypirc|npmrc)(\.conf)?
        | (credentials|api[-_]?keys?|token|password)(\.txt)?
        | ([^/]*[-_.])?(credentials|secrets?|api[-_]?keys?)({_SETTINGS_EXTENSION})?
    ){COMPRESSED}$""",
    re.IGNORECASE | re.VERBOSE,
)
_KEY_WORDS = (b"PRIVATE KEY", b"PuTTY-User-Key", b"AGE-SECRET-KEY")
_PRIVATE_KEY = re.compile(
    rb"""(^[ \t]*|["'=])(-{4,5} ?BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key|AGE-SECRET-KEY)""",
    re.MULTILINE,
)
_SECRET_LINE = re.compile(
    rb"""(export\ )?["']?[\w./:-]{0,80}
        (secret|passw(or)?d|token|(api|access|secret|private|account|client)[-_]?key([-_]data)?)
        ["']?\s*[=:]\s*(\S+|".*",?|'.*')
    | machine\ \S+\ login\ \S+\ password\ \S+
    | ((export\ )?\w+\s*[=:]\s*["']?)?[\w+]+://[^\s:/@]+:[^\s/@]+@\S+
    | (gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abp]-|AKIA|AIza)[\w-]{16,}""",
    re.IGNORECASE | re.VERBOSE,
)
# A comment, a section, a bracket, or a name with a value of at most one word.
_SETTINGS_LINE = re.compile(
    rb"""[#;].*|\[.*\]|[][{},]+|(export |- )?["']?[\w./-]+["']?\s*[=:]\s*(\S*|".*",?|'.*')"""
)


def find(tree: FileTree, files: Sequence[FileRange]) -> set[str]:
    """Returns the names of those files that are private keys or credentials, by name or content."""
    small = [file for file in files if file.size <= _MAX_SIZE]
    found = {file.name for file in small if _NAME.search(file.name)}
    for file, data in zip(small, tree.read(small), strict=True):
        # The scan of a file that cannot be read reports it.
        if isinstance(data, bytes) and _holds_secret(data):
            found.add(file.name)
    return found


def _holds_secret(data: bytes) -> bool:
    data = data.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # UTF-16 then reads as ASCII.
    if any(word in data for word in _KEY_WORDS) and _PRIVATE_KEY.search(data):
        return True
    # Prose and code can have a line such as `password: swordfish` too, but they are not settings.
    lines = [line.strip() for line in data.splitlines() if line.strip()]
    secrets = others = 0
    for line in lines:
        if _SECRET_LINE.fullmatch(line):
            secrets += 1
        elif not _SETTINGS_LINE.fullmatch(line):
            others += 1
            if 3 * others > len(lines) or others > _MAX_OTHER_LINES:
                return False
    return secrets > 0
