"""Finds the user's own modules behind a source, and the packages that they import."""

import ast
import dataclasses
import os
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator

from shardwright.errors import UsageError

_NON_USER_MODULES = frozenset({"shardwright", *sys.stdlib_module_names})
_NON_USER_CLASSES = _NON_USER_MODULES | {"tensorflow_datasets"}
# TFDS reads these from the folder of a builder.
_TFDS_FILES = ("README.md", "CITATIONS.bib", "TAGS.txt", "checksums.tsv")
_MAX_STAGED_SIZE = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class UserCode:
    """What a worker needs in order to run a builder's code.

    Each file goes by its path in the package tree that the workers get.

    Attributes:
      files: the text of each user module.
      staged: the files that the user gave to `--stage`.
      tfds_files: those that TFDS reads beside a stock builder, such as its checksums.
      modules: the names of the user's modules.
      imports: the third-party top-level modules that they import.
      folders: the folders that hold the modules.
      roots: the folders from which they are imported.
      is_stock_builder: whether workers import the modules, and construct the builder again.
    """

    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    staged: dict[str, bytes] = dataclasses.field(default_factory=dict)
    tfds_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    modules: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()
    roots: frozenset[str] = frozenset()
    is_stock_builder: bool = False

    def for_workers(self) -> dict[str, bytes]:
        """Returns every file that the workers get. A script's own code travels in the pickle."""
        modules = {path: text for path, text in self.files.items() if path != "__main__.py"}
        return {**modules, **self.tfds_files, **self.staged}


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
    return UserCode(
        files=files,
        modules=frozenset(found),
        imports=frozenset(others),
        folders=frozenset(folders),
        roots=frozenset(str(_root_of(name, path)) for name, path in found.items()),
    )


def find_builder_code(builder: object) -> UserCode:
    """Returns the code of a stock TFDS builder, which Beam constructs again on each worker."""
    code, name = find_user_code(builder), type(builder).__module__
    path = _file_of(sys.modules.get(name))
    tfds_files = {}
    if path and name in code.modules:
        beside = (path.with_name(each) for each in _TFDS_FILES)
        tfds_files = {_beside(name, path, f): f.read_bytes() for f in beside if f.is_file()}
    return dataclasses.replace(code, tfds_files=tfds_files, is_stock_builder=True)


def with_staged(
    code: UserCode, builder: object, paths: Iterable[str | os.PathLike[str]]
) -> UserCode:
    """Adds the files that the user gave to `--stage`. Each lies beside the builder's module."""
    name = type(builder).__module__
    staged: dict[str, bytes] = {}
    module_path = _file_of(sys.modules.get(name))
    for given in paths:
        if not module_path or name == "__main__" or name not in code.modules:
            raise UsageError(
                f"--stage puts {given} beside the builder's module, so the builder must be in a "
                "module of your own, and not in a script or a notebook"
            )
        path = pathlib.Path(given).expanduser().absolute()
        if not path.is_file():
            raise UsageError(f"--stage takes a file on this machine, and {given} is not one")
        if path.stat().st_size > _MAX_STAGED_SIZE:
            raise UsageError(f"{given} is over 1 GB, which is too large to stage. Use a bucket")
        place, data = _beside(name, module_path, path), path.read_bytes()
        if {**code.files, **staged}.get(place, data) != data:
            raise UsageError(f"Two different files would be staged as {place}; rename {given}")
        staged[place] = data
    return dataclasses.replace(code, staged=staged)


def unstaged_neighbors(code: UserCode) -> list[str]:
    """Returns the files beside the modules that a string in them names, and that stay here."""
    trees = (ast.parse(text) for text in code.files.values())
    constants = (node for tree in trees for node in ast.walk(tree))
    strings = {node.value for node in constants if isinstance(node, ast.Constant)}
    names = {each.lstrip("/") for each in strings if isinstance(each, str) and each}
    sent = {os.path.basename(path) for path in (*code.files, *code.for_workers())}
    paths = (os.path.join(folder, name) for folder in code.folders for name in names)
    return sorted(p for p in paths if os.path.isfile(p) and os.path.basename(p) not in sent)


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


def _root_of(name: str, path: pathlib.Path) -> pathlib.Path:
    depth = _tree_path(name, path).count("/")
    return path.parents[min(depth, len(path.parents) - 1)]


def _beside(name: str, module_path: pathlib.Path, file: pathlib.Path) -> str:
    """Places a file under a module's folder as it is here, and any other directly in it."""
    folder, file = module_path.parent.resolve(), file.parent.resolve() / file.name
    inner = file.relative_to(folder) if file.is_relative_to(folder) else file.name
    return (pathlib.PurePath(_tree_path(name, module_path)).parent / inner).as_posix()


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
    for folder in (_root_of(importer, importer_path), *map(pathlib.Path, sys.path)):
        stem = folder.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return path.absolute()
    return None
