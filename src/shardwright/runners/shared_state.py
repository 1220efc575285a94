"""Looks in a user's `examples` or `load` for state that outlives one item.

Each process, and each resumed run, starts such state again, so the values that come from it repeat.
The search reads source text and runs nothing. It finds only the usual forms.
"""

import ast
import functools
import inspect
import random
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardwright.runners.user_code import UserCode, is_user_module
from shardwright.util.terminal import sample_names

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def warnings(source: Any, code: UserCode) -> list[str]:
    found = set(_state_used_by(getattr(source, "load", None), code, set()))
    if not found:
        return []
    return [
        f"The builder's examples depend on shared state ({sample_names(found)}). Its values repeat "
        "across processes and after a resume, so `examples` must be stateless. Derive ids and "
        "random seeds from item.key."
    ]


def _state_used_by(function: Any, code: UserCode, seen: set[Any]) -> Iterator[str]:
    owner = {}
    if type(function) is functools.partial:  # It binds `examples` to its `setup`.
        function = (
            function.args[0] if function.args and callable(function.args[0]) else function.func
        )
    if type(function) is types.MethodType:
        owner, function = {"self": function.__self__}, function.__func__
    if type(function) is not types.FunctionType or function in seen:
        return
    seen.add(function)
    if not (is_user_module(function.__module__, code) and (tree := _parse(function))):
        return
    scope = _shared_names(function) | owner
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign) and _root(node.target) in scope:
            yield ast.unparse(node.target)
        elif isinstance(node, ast.Name | ast.Attribute):
            value = _value(node, scope)
            if _is_stateful(value):
                yield ast.unparse(node)
            yield from _state_used_by(value, code, seen)


def _parse(function: types.FunctionType) -> ast.AST | None:
    """Returns None for code that has no text, or that is only a part of its lines."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None


def _shared_names(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals that no local hides, and the closure."""
    own = function.__code__
    nested = [each for each in own.co_consts if isinstance(each, types.CodeType)]
    hidden = {name for each in (own, *nested) for name in each.co_varnames + each.co_cellvars}
    names = {name: value for name, value in function.__globals__.items() if name not in hidden}
    for name, cell in zip(own.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            names[name] = cell.cell_contents
    return names


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _value(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """Looks up a dotted name without running a property or loading a lazy module."""
    if isinstance(node, ast.Attribute):
        value = inspect.getattr_static(_value(node.value, scope), node.attr, None)
        return value.__func__ if type(value) is staticmethod else value
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _is_stateful(value: Any) -> bool:
    """`random.random` and `np.random.rand` are methods of a hidden generator."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return _is_stateful(value.__self__)
    is_counter = issubclass(kind, Iterator) and not hasattr(kind, "write")
    return is_counter or issubclass(kind, _GENERATORS)
