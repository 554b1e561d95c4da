"""A digest of data and of the user's code, which is equal in every process until one of them changes.

Code is identified by its syntax tree and by that of each global that it reads, so comments, docstrings,
unrelated code and mutation at run time do not count. Installed packages are identified by name.
"""

import ast
import hashlib
import inspect
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from qtorch.mdp.finite_mdp import FiniteMDP

_SCALAR_TYPES = (int, float, str, bytes, type(None))
_DEFINITION_NODES = (ast.ClassDef, ast.FunctionDef, ast.Lambda)


def compute_fingerprint(*values: Any) -> str:
    digest = hashlib.sha256()
    for token in _describe(values, {}):
        digest.update(repr(token).encode())
    return digest.hexdigest()[:16]


def is_same_fingerprint(stored: str, current: str) -> bool:
    """Compare digests that colons separate. An empty one is unknown, as is any before format 3: no colon."""
    pairs = zip(stored.split(":"), current.split(":"), strict=False)
    return ":" not in stored or all(first == second or "" in (first, second) for first, second in pairs)


def _describe(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """`visited` holds each object that is being described, and all code that has been."""
    if isinstance(value, _SCALAR_TYPES):
        yield value
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor) and value.dtype != object:
        array = value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
        yield array.shape, hashlib.sha256(array.tobytes()).digest()
    elif isinstance(value, set | frozenset):
        yield sorted(map(compute_fingerprint, value))
    elif id(value) not in visited:
        visited[id(value)] = value
        for part in _get_parts(value):
            yield from _describe(part, visited)
        yield "end"
        if not callable(value) and not isinstance(value, ModuleType):
            del visited[id(value)]


def _get_parts(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: compute_fingerprint(item[0]))
    if isinstance(value, FiniteMDP):
        return [value.get_arrays()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | FunctionType | ModuleType):
        return _get_code_parts(value) if _is_user_code(value) else [value.__name__]
    if isinstance(value, Path):
        return [value.name]  # the project may move
    if hasattr(value, "__array__"):  # such as a DataFrame
        return [array.tolist() if (array := np.asarray(value)).dtype == object else array]
    return type(value), getattr(value, "__dict__", None) if is_dataclass(value) else inspect.unwrap(value)


def _is_user_code(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    directories = Path(getattr(sys.modules.get(name), "__file__", None) or "").parts
    is_installed = "site-packages" in directories or "dist-packages" in directories
    return not is_installed and name.partition(".")[0] not in {"qtorch", *sys.stdlib_module_names}


def _get_code_parts(code: Any) -> Iterator[Any]:
    """Yield the source text of a module, class or function, and the code and the scalars that it reads."""
    namespace = getattr(code, "__globals__", None) or getattr(inspect.getmodule(code), "__dict__", {})
    if isinstance(code, type):
        members = [getattr(x, "__func__", getattr(x, "fget", x)) for x in vars(code).values()]
        methods = [member for member in members if isinstance(member, FunctionType)]
        yield code.__bases__, [method for method in methods if not method.__name__.startswith("__annotate")]
    elif isinstance(code, FunctionType):
        yield [default for default in code.__defaults__ or () if isinstance(default, _SCALAR_TYPES)]
        with suppress(ValueError):  # a variable of the closure is not assigned yet
            cells = [cell.cell_contents for cell in code.__closure__ or ()]
            namespace = namespace | dict(zip(code.__code__.co_freevars, cells, strict=True))
    try:
        lines, line_index = inspect.findsource(code)
        nodes, rebound_names = _index_source("".join(lines))
    except (OSError, TypeError, SyntaxError):  # an interactive session may keep no source
        return
    names: set[str] = set()
    texts = list(map(ast.unparse, nodes.get(0 if isinstance(code, ModuleType) else line_index + 1, ())))
    for text in texts:
        yield text
        for name in sorted(_find_global_names(text) - names):
            names.add(name)
            texts += map(ast.unparse, nodes.get(name, ()))
            value = namespace.get(name)
            if callable(value) or isinstance(value, (ModuleType, *_SCALAR_TYPES)):
                yield None if name in rebound_names or name.startswith("__") else value


@lru_cache(16)
def _index_source(source: str) -> tuple[dict[int | str, list[ast.AST]], set[str]]:
    """Return the nodes without docstrings, and the variables that a function rebinds, such as counters.

    The keys are 0 for the module, the first line for a definition, and the name for a global's assignment.
    """
    tree, rebound_names = ast.parse(source), set()
    nodes: dict[int | str, list[ast.AST]] = {0: [tree]}
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, _DEFINITION_NODES):
            first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault(first_line, []).append(node)
        if isinstance(node, ast.Global | ast.Nonlocal):
            rebound_names.update(node.names)
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}:
                nodes.setdefault(name, []).append(node)
    return nodes, rebound_names


def _find_global_names(source: str) -> set[str]:
    tables = []
    with suppress(SyntaxError):  # a nonlocal statement is invalid outside its function
        tables.append(symtable.symtable(source, "", "exec"))
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
