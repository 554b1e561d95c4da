"""Splitting a kernel's state into a signature, which selects the machine code, and runtime arguments."""

import hashlib
import struct
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from qtorch.kernels.primitives import SCALAR_FORMS, Static


class Buffer(NamedTuple):
    argument: int  # the index of its address among the arguments
    dtype: str
    vector_size: int  # D for a float [L, N, D] tensor, otherwise 0


class Scalar(NamedTuple):
    argument: int
    dtype: str


class Constant(NamedTuple):
    value: int | FunctionType | None


class Record(NamedTuple):
    record_class: Any
    fields: tuple[Any, ...]  # a Node for each field


type Node = Buffer | Scalar | Constant | Record


@cache
def _find_static_fields(record_class: type) -> list[bool]:
    return [annotation is Static for annotation in record_class.__annotations__.values()]


def split_state(state: Any) -> tuple[Node, list[int]]:
    """Return the signature of a tree of NamedTuples, and its arguments as int64 values.

    Distinct tensors in the tree must not overlap: the compiler assumes that they do not.
    """
    arguments: list[int] = []
    indices: dict[int, int] = {}  # by address

    def add_argument(value: int) -> int:
        arguments.append(value)
        return len(arguments) - 1

    def visit(value: Any, static: bool) -> Node:
        if isinstance(value, Tensor):
            assert value.is_contiguous() and value.is_cpu, "a kernel needs contiguous CPU tensors"
            address = value.data_ptr() or id(value)  # an empty tensor has no address
            if address not in indices:
                indices[address] = add_argument(address)
            vector_size = value.shape[2] if value.ndim == 3 else 0
            return Buffer(indices[address], str(value.dtype).removeprefix("torch."), vector_size)
        if isinstance(value, tuple):
            return Record(type(value), tuple(map(visit, value, _find_static_fields(type(value)))))
        if static or value is None or isinstance(value, bool | FunctionType):
            return Constant(value)
        if isinstance(value, float):
            return Scalar(add_argument(struct.unpack("<i", struct.pack("<f", value))[0]), "float32")
        return Scalar(add_argument(value), "int64")

    return visit(state, False), arguments


def hash_signature(signature: Node) -> str:
    """Hash a signature with the code of everything that it can call, so an edit changes the hash."""
    return hashlib.sha256("\n".join(_describe(signature, set())).encode()).hexdigest()


def _describe(value: Any, visited: set[Any]) -> Iterator[str]:
    if isinstance(value, tuple):
        yield f"{type(value).__name__} {len(value)}"
        for item in value:
            yield from _describe(item, visited)
    elif isinstance(value, CodeType):
        yield f"{value.co_code.hex()} {value.co_names} {value.co_varnames}"
        yield from _describe(value.co_consts, visited)
    elif isinstance(value, FunctionType | type):
        yield value.__qualname__
        if value not in visited:
            visited.add(value)
            yield from _describe(_find_dependencies(value), visited)
    elif isinstance(value, int | float | str | None):
        yield repr(value)
    else:  # a module or a builtin
        yield getattr(value, "__name__", type(value).__name__)


def _find_dependencies(value: Any) -> tuple[Any, ...]:
    if isinstance(value, type):
        if not issubclass(value, tuple):
            return ()
        members = [member for name, member in vars(value).items() if isinstance(member, FunctionType)]
        return (value._fields, *(member for member in members if member.__module__ == value.__module__))  # type: ignore[attr-defined]
    function: Any = SCALAR_FORMS.get(value, value)
    if not isinstance(function, FunctionType):
        return (function,)
    code = function.__code__
    global_values = [function.__globals__[name] for name in code.co_names if name in function.__globals__]
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return (code, function.__defaults__, *global_values, *closure)
