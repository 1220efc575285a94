"""Finds the user's own modules behind a source, and the packages that they import."""

import ast
import dataclasses
import os
import pathlib
import posixpath
import re
import sys
import types
from collections.abc import Iterator

_NON_USER_MODULES = frozenset({"shardwright", *sys.stdlib_module_names})
_NON_USER_CLASSES = _NON_USER_MODULES | {"tensorflow_datasets"}
# TFDS reads these from the folder of a builder.
_TFDS_FILES = ("README.md", "CITATIONS.bib", "TAGS.txt", "checksums.tsv")
_MAX_DATA_FILE_SIZE = 64 << 20


@dataclasses.dataclass(frozen=True)
class UserCode:
    """What a worker needs in order to run a source.

    Attributes:
      files: the text of each user module, by its path in a package tree.
      modules: the names of those modules.
      imports: the third-party top-level modules that they import.
      folders: the folders that hold the files.
      is_stock_builder: whether workers import the modules, and construct the builder again.
    """

    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    modules: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()
    is_stock_builder: bool = False

    def fingerprint(self) -> list[str]:
        # Names are omitted, since `tfds build PATH` imports a file under another name.
        return sorted(text.hex() for text in self.files.values() if text)


def find_user_code(source: object) -> UserCode:
    """Follows the import statements of the modules that define `source` and its functions."""
    held = [value for value in getattr(source, "__dict__", {}).values() if callable(value)]
    starts = [
        each
        for each in (*type(source).__mro__, *held)
        if _top(getattr(each, "__module__", None) or "builtins") not in _NON_USER_CLASSES
    ]
    own_packages = {_top(each.__module__) for each in starts}
    waiting = [
        (each.__module__, path)
        for each in starts
        if (path := _file_of(sys.modules.get(each.__module__)))
    ]
    found: dict[str, pathlib.Path] = {}
    imports = set()
    while waiting:
        name, path = waiting.pop()
        if name in found:
            continue
        found[name] = path
        for imported in _imported_by(name, path):
            if _top(imported) in _NON_USER_MODULES:
                continue
            place = _locate(imported, name, path)
            if place and (_top(imported) in own_packages or not is_installed(place)):
                waiting.append((imported, place))
            else:
                imports.add(_top(imported))
    files = {_tree_path(name, path): path.read_bytes() for name, path in found.items()}
    others = imports - set(map(_top, found))
    folders = (str(path.parent) for path in found.values())
    return UserCode(files, frozenset(found), frozenset(others), frozenset(folders))


def find_builder_code(builder: object) -> UserCode:
    """Returns the code of a stock TFDS builder, which Beam constructs again on each worker.

    So it includes the files beside the builder that TFDS reads, or that the code names.
    """
    code = find_user_code(builder)
    name = type(builder).__module__
    files = dict(code.files)
    if name in code.modules and (path := _file_of(sys.modules[name])):
        package, text = _tree_path(name, path).rpartition("/")[0], b"".join(code.files.values())
        for file in path.parent.iterdir():
            is_named = re.search(b"[\"'/]%s[\"']" % re.escape(os.fsencode(file.name)), text)
            is_data = file.is_file() and file.suffix != ".py"
            if (
                is_data
                and (is_named or file.name in _TFDS_FILES)
                and file.stat().st_size <= _MAX_DATA_FILE_SIZE
            ):
                files[posixpath.join(package, file.name)] = file.read_bytes()
    return dataclasses.replace(code, files=files, is_stock_builder=True)


def loaded_modules(code: UserCode) -> list[types.ModuleType]:
    """Returns the imported modules that a worker may lack."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType  # Looking into a lazy module would load it.
        and module.__name__ == name
        and _top(name) not in _NON_USER_MODULES
        and (name in code.modules or ((path := _file_of(module)) and not is_installed(path)))
    ]


def is_user_module(module_name: object, code: UserCode) -> bool:
    """Whether a module is the user's own. One with no file is."""
    name = str(module_name)
    if name in code.modules or _top(name) in _NON_USER_MODULES:
        return name in code.modules
    file = getattr(sys.modules.get(_top(name)), "__dict__", {}).get("__file__")
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__", file)
    return not (file and is_installed(pathlib.Path(file)))


def is_installed(path: pathlib.Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _file_of(module: object) -> pathlib.Path | None:
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    path = pathlib.Path(file) if isinstance(file, str) and file.endswith(".py") else None
    return path if path and path.is_file() else None


def _tree_path(name: str, path: pathlib.Path) -> str:
    return name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _imported_by(name: str, path: pathlib.Path) -> Iterator[str]:
    """Yields each imported name, even inside functions, and its parent packages."""
    package = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    wanted = [name]
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            wanted += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            start = [*base, *filter(None, [node.module])]
            wanted += [".".join([*start, alias.name]) for alias in node.names]
    for each in wanted:
        parts = each.split(".")
        yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _locate(name: str, importer: str, importer_path: pathlib.Path) -> pathlib.Path | None:
    """Finds a module's file without importing it."""
    if name in sys.modules:
        return _file_of(sys.modules[name])
    root = importer_path.parents[_tree_path(importer, importer_path).count("/")]
    for folder in (root, *map(pathlib.Path, sys.path)):
        stem = folder.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return path.absolute()
    return None
