"""Recognizes private keys and files of credentials, which must never become examples.

A name alone never decides, since a document may be called `token.txt` or `answers.key`.
"""

import re
from collections.abc import Sequence

from shardwright.errors import BadInputError
from shardwright.formats.table import COMPRESSED
from shardwright.storage import archives, compression
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree

# Such files are small. A larger one that quotes a key is a document, and is not read here.
_MAX_SIZE = 64 << 10
_MAX_OTHER_LINES = 10  # In a file of settings.

_EXTENSION = r"\.(txt|ya?ml|toml|ini|cfg|conf|properties|xml)"
# Such a file holds secrets in any form, unless it is prose.
_SECRETS_NAME = re.compile(
    rf"""(^|/)(
        id_(rsa|dsa|ecdsa|ed25519)(_sk)?
        | [^/]*\.(ppk|tfvars|tfstate|ovpn)
        | _?(netrc|pgpass|htpasswd|kubeconfig|s3cfg|pypirc|npmrc)(\.conf)?
        | (credentials|secrets?|passwords?|api[-_]?keys?)({_EXTENSION})?
    ){COMPRESSED}$""",
    re.IGNORECASE | re.VERBOSE,
)
# Such a file holds secrets if it is settings, or a single word.
_SUSPECT_NAME = re.compile(
    rf"""(\.(pem|key|env) | (^|/)token(\.txt)?
        | [-_.](credentials|secrets?|api[-_]?keys?)((?!\.txt){_EXTENSION})?
    ){COMPRESSED}$""",
    re.IGNORECASE | re.VERBOSE,
)
_KEY_WORDS = ("PRIVATE KEY", "PuTTY-User-Key", "AGE-SECRET-KEY")
_PRIVATE_KEY = re.compile(
    r"""(^[ \t]*|["'=])(
        -{4,5}\ ?BEGIN\ [A-Z0-9\ ]*PRIVATE\ KEY[A-Z\ ]*-{4,5}(\s|\\[rn])*[\w+/]
        | PuTTY-User-Key | AGE-SECRET-KEY)""",
    re.MULTILINE | re.VERBOSE,
)
_NETRC = re.compile(
    r"^(machine\s+\S+|default)\s+(login\s+\S+\s+password|password\s+\S+\s+login)\s+\S", re.MULTILINE
)
_SECRET = re.compile(
    r"""# Names that say that their value is a secret.
    (passw(or)?d | passphrase | [-_.](pass|pwd|token) | [-_.a-z]secret | (auth|access|api)token
        | (api|access|secret|private|account|client)[-_]?key([-_]data)?)["']?\s*[=:]\s*\S
    | (\b(pass|pwd|secret|token)|(?-i:_KEY))\s*=\s*\S | (?-i:secret|SECRET|TOKEN|_KEY)"?:\s*\S
    # These are ordinary words too, so the value must not be one.
    | (key|token|secret|pass|auth)["']?\s*[=:]\s*["']?((?=[^\s"']{0,80}\d)[\w+/.-]{8}|[\w+/.-]{24})
    # Values that are secrets under any name.
    | ://[^\s:/@]*:[^\s/@]+@
    | \b(?-i:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[abp]-|AKIA|AIza)
        (?!(?-i:[a-z]+([-_][a-z]+)+)(\s|$))[\w-]{16}""",
    re.IGNORECASE | re.VERBOSE,
)
_SETTINGS_LINE = re.compile(
    r"""[#;].* | \[.*\] | [][{},]+
    | (export\ |-\ )?["']?[\w./:-]{1,120}["']?\s*(
        [=:]\s*(\S*|".*",?|'.*'|\{.*\})(\s+[#;].*)?
        | =[^()]*[^().])""",
    re.VERBOSE,
)
_PASSPHRASE_LINE = re.compile(r"[\w.-]{0,80}(password|passphrase): [^()]*[^().?!]")
_SENTENCE = re.compile(r"(\b[^\W\d_]+,? ){4}|^[^=:]* [^\W\d_]+\.$|\u3002")


def find(tree: FileTree, files: Sequence[FileRange]) -> set[str]:
    """Returns the names of those files that are private keys or credentials."""
    small = [file for file in files if file.size <= _MAX_SIZE]
    return {
        file.name
        for file, data in zip(small, tree.read(small), strict=True)
        # The scan of a file that cannot be read reports it.
        if isinstance(data, bytes) and _holds_secret(file.name, _text(tree.root, file, data))
    }


def _text(root: str, file: FileRange, data: bytes) -> str:
    """Returns the text of a small file, or "" if it is damaged or expands to a large one."""
    codec = compression.sniff(data)
    if codec:
        try:
            content = archives.decompressed(root, file, codec)
            data = InputFile(root, content).read() if content.size <= _MAX_SIZE else b""
        except BadInputError:
            return ""  # Its scan fails in the same way, and reports it.
    data = data.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # UTF-16 then reads as ASCII.
    return data.decode(errors="replace")


def _holds_secret(name: str, text: str) -> bool:
    if any(word in text for word in _KEY_WORDS) and _PRIVATE_KEY.search(text):
        return True
    if "password" in text and _NETRC.search(text):
        return True
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if _SECRETS_NAME.search(name) and _is_not_prose(lines):
        return True
    if len(lines) == 1 and not lines[0].isascii() and not re.search("[=:]", lines[0]):
        return False  # A sentence of Chinese has no spaces, and is still not a single word.
    # Prose and code can have a line such as `password: swordfish` too, but they are not settings.
    if not _are_settings(lines):
        return False
    if _SUSPECT_NAME.search(name):
        return True
    return any(_SECRET.search(line) for line in lines if not _is_heading(line))


def _is_heading(line: str) -> bool:
    """A comment can hold an old secret, but `# Password: how to choose one` is Markdown."""
    return line.startswith("#") and len(line.split()) > 4


def _is_not_prose(lines: Sequence[str]) -> bool:
    sentences = [line for line in lines if line[0] not in "#;" and _SENTENCE.search(line)]
    return 2 * len(sentences) < len(lines)


def _are_settings(lines: Sequence[str]) -> bool:
    """Returns whether most lines are names with values, or bare values, or it is one object."""
    if len(lines) == 1 and lines[0].startswith("{"):
        return True
    others = 0
    for line in lines:
        is_value = " " not in line and (len(lines) == 1 or _SECRET.search(line))
        if not (is_value or _SETTINGS_LINE.fullmatch(line) or _PASSPHRASE_LINE.fullmatch(line)):
            others += 1
            if 3 * others > len(lines) or others > _MAX_OTHER_LINES:
                return False
    return bool(lines)
