"""Imports point down, late ones too."""

import ast
import collections
import graphlib
import pathlib

ROOT = pathlib.Path(__file__).parents[2]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{start}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "shardwright" and name[1:])


def test_no_parts_of_the_library_import_each_other_or_what_is_built_on_it():
    needs = collections.defaultdict(set)
    for path in (ROOT / "shardwright").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        needs[part] |= set(imported_parts(path)) - {part}
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("storage") < order.index("readers") < order.index("tfds_bridge")
    assert not {"builders", "pipelines"} & set(order)
