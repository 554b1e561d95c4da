"""Splitting a kernel's state into a signature, which selects the machine code, and runtime arguments."""

import hashlib
import struct
from collections.abc import Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.kernels.primitives import SCALAR_FORMS, Static

LITERAL_TYPES = int | float | str | bytes | slice | None  # their `repr` identifies them


class Argument(NamedTuple):
    """A number, or the address of a tensor."""

    position: int
    dtype: str
    vector_size: int | None = None  # None for a number; D for a float [L, N, D] tensor; otherwise 0


class Record(NamedTuple):
    record_class: Any
    fields: tuple[Any, ...]  # a Node for each field


type Node = Record | Argument | FunctionType | int | None  # the last three are constants


@cache
def _find_static_fields(record_class: type) -> list[bool]:
    return [annotation is Static for annotation in record_class.__annotations__.values()]


def split_state(state: Any) -> tuple[Node, list[int]]:
    """Return the signature of a tree of NamedTuples, and its arguments as int64 values.

    Distinct tensors in the tree must not overlap: the compiler assumes that they do not.
    """
    arguments: list[int] = []
    positions: dict[int, int] = {}  # by address

    def add_argument(value: int) -> int:
        arguments.append(value)
        return len(arguments) - 1

    def visit(value: Any, is_static: bool) -> Node:
        if isinstance(value, Tensor):
            if not (value.is_contiguous() and value.is_cpu):
                raise ValueError("a fused kernel needs contiguous CPU tensors")
            address = value.data_ptr() or id(value)  # an empty tensor has no address
            if address not in positions:
                positions[address] = add_argument(address)
            vector_size = value.shape[2] if value.ndim == 3 else 0
            return Argument(positions[address], str(value.dtype).removeprefix("torch."), vector_size)
        if isinstance(value, tuple):
            # Numba omits `self` from a method call on an empty tuple, so such a record gets one field.
            fields = tuple(map(visit, value, _find_static_fields(type(value)))) or (None,)
            return Record(type(value), fields)
        if is_static or value is None or isinstance(value, bool | FunctionType):
            return value
        if isinstance(value, float):
            return Argument(add_argument(struct.unpack("<i", struct.pack("<f", value))[0]), "float32")
        return Argument(add_argument(value), "int64")

    return visit(state, False), arguments


def iterate_nodes(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Record):
        for field in node.fields:
            yield from iterate_nodes(field)


@cache
def find_user_code(signature: Node) -> tuple[Any, ...]:
    """Return the functions and classes of a signature that are defined outside qtorch."""
    heads = [node.record_class if isinstance(node, Record) else node for node in iterate_nodes(signature)]
    return tuple(head for head in heads if callable(head) and not head.__module__.startswith("qtorch."))


def hash_code(root: Any) -> str:
    """Hash a value with the code of every function in it, and everything that this code can call or read."""
    parts: list[Any] = []
    visit_order: dict[Any, int] = {}

    def describe(value: Any, names: tuple[str, ...]) -> None:
        """`names` are the attributes that may be read from a module."""
        if isinstance(value, np.ndarray | np.generic):
            parts.append((value.dtype.descr, value.shape, hashlib.sha256(value.tobytes()).digest()))
        elif isinstance(value, LITERAL_TYPES):
            parts.append(value)
        elif isinstance(value, tuple):
            parts.append(len(value))
            for item in (type(value), *value):
                describe(item, names)
        elif isinstance(value, FunctionType | type | ModuleType) and value is not torch:
            key = (value, names) if isinstance(value, ModuleType) else value
            is_new = key not in visit_order
            parts.append((value.__name__, visit_order.setdefault(key, len(visit_order))))
            if is_new:
                describe(*_find_dependencies(value, names))
        else:  # torch or a library's function; the compiler refuses any other object
            parts.append(str(getattr(value, "__name__", type(value).__name__)))

    describe(root, ())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _find_dependencies(value: Any, names: tuple[str, ...]) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Return what a function, class or module refers to, and the attribute names that apply to those."""
    value = SCALAR_FORMS.get(value, value)
    if isinstance(value, ModuleType):
        return tuple(getattr(value, name, None) for name in names), names
    if hasattr(value, "_fields"):
        methods = [each for each in vars(value).items() if isinstance(each[1], FunctionType)]
        methods = [each for each in methods if each[1].__module__ == value.__module__]
        return (value._fields, *value._field_defaults.values(), *methods), ()
    if not isinstance(value, FunctionType):
        return (value.__name__,), ()
    code = value.__code__
    global_values = [value.__globals__.get(name) for name in code.co_names]
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    body = (code.co_code, code.co_names, code.co_varnames, code.co_consts, value.__defaults__)
    return (*body, *global_values, *closure), code.co_names
