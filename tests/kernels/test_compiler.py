"""The fused backend computes what the Python code says, or refuses it, and never runs outdated code."""

import enum
import os
import subprocess
import sys
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from builders import CHILD_ENV, CPU

import qtorch
from qtorch.kernels.backends import kernel_cache
from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.backends.fused import FusedBackend
from qtorch.kernels.primitives import iterate_lanes, load, store, to_float, to_index
from qtorch.kernels.rows import gather_row, get_action_value

NUMBER, NUMPY_SCALAR, ARRAY, PAIR = 1.0, np.float32(1), np.ones(2, np.float32), (0.0, 1.0)
LARGE_ARRAY, Level = np.ones(10**6, np.float32), enum.IntEnum("Level", ["LOW"])
constants = ModuleType("constants")
constants.NUMBER = 1.0


class Mapper(NamedTuple):
    function: Any
    values: Any

    def run(self, batch):
        for lane in iterate_lanes(batch):
            store(self.values, lane, self.function(load(self.values, lane)))


def apply_function(function, backend=None):
    """Return `function(2)`, as a kernel computes it."""
    state = Mapper(function, torch.full((1, 1), 2.0))
    (backend or FusedBackend(1)).bind(Mapper.run, state, (1, 1)).step()
    return state.values.item()


def add(value, amount=1, factor=0.5):
    return value + amount * factor


def add_keyword_only(value, *, amount=1):
    return value + amount


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: add(x), 2.5),
        (lambda x: add(x, amount=2.5), 3.25),
        (lambda x: add(factor=3, value=x), 5),
        (lambda x: add(x, factor=4, amount=0.25), 3),
    ],
)
def test_keyword_and_default_arguments_keep_their_values(function, expected):
    assert apply_function(function) == apply_function(function, EagerBackend(CPU)) == expected


def test_integers_wrap_around_as_in_torch():
    def detect_overflow(value):
        return to_float(to_index(value) + (2**63 - 1) < to_index(value))

    assert apply_function(detect_overflow) == apply_function(detect_overflow, EagerBackend(CPU)) == 1


def read_attribute(module):
    return module.NUMBER


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: add_keyword_only(x, amount=2), "keyword-only"),
        (lambda x: add(x, size=2), "unexpected keyword argument 'size'"),
        (lambda x: x.clamp(max=1), "clamp"),
        (lambda x: x + Level.LOW, "not a number"),
        (lambda x: x + read_attribute(constants), "NUMBER"),
        (lambda x: (lambda: NUMBER)(), "code object"),
        (lambda x: LARGE_ARRAY[to_index(x)], "Numba's runtime"),
    ],
)
def test_unsupported_code_is_an_error(function, cause):
    with pytest.raises(qtorch.UsageError, match=f"cannot compile.*{cause}.*--backend eager"):
        apply_function(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ARRAY[to_index(x)],
        lambda x: PAIR[to_index(x)],
        lambda x: get_action_value(gather_row(PAIR, 0, 1), to_index(x) - 1),
    ],
)
def test_an_index_out_of_range_is_an_error(function):
    with pytest.raises(qtorch.UsageError, match="raised an exception"):
        apply_function(function)


def get_number():
    return NUMBER


@pytest.mark.parametrize(
    ("function", "edit"),
    [
        (lambda x: x * get_number(), lambda patch: patch.setitem(globals(), "NUMBER", 3.0)),
        (lambda x: x * get_number(), lambda patch: patch.setitem(globals(), "get_number", lambda: 3.0)),
        (lambda x: x * NUMPY_SCALAR, lambda patch: patch.setitem(globals(), "NUMPY_SCALAR", np.float32(3))),
        (lambda x: x * ARRAY[1], lambda patch: patch.setitem(globals(), "ARRAY", 3 * ARRAY)),
        (lambda x: x * constants.NUMBER, lambda patch: patch.setattr(constants, "NUMBER", 3.0)),
    ],
    ids=["number", "function", "NumPy scalar", "array", "module attribute"],
)
def test_a_changed_global_is_compiled_again(function, edit, scratch, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(scratch))
    assert apply_function(function) == 2
    edit(monkeypatch)
    assert apply_function(function) == 6
    kernel_cache._link_kernel.cache_clear()  # so that the code comes from the disk, as in a new process
    assert apply_function(function) == 6 and len(list(scratch.glob("qtorch/*.o"))) == 2


def test_a_cached_kernel_loads_without_numba(scratch, monkeypatch):
    code = "import sys, test_compiler as t; print(t.apply_function(t.add), 'numba' in sys.modules)"
    paths = [CHILD_ENV["PYTHONPATH"], os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))]
    environment = CHILD_ENV | {"PYTHONPATH": os.pathsep.join(paths), "XDG_CACHE_HOME": str(scratch)}
    outputs = [subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(2)]
    assert [output.split() for output in outputs] == [[b"2.5", b"True"], [b"2.5", b"False"]]


def test_a_corrupt_or_unwritable_cache_does_not_stop_a_run(scratch, monkeypatch):
    def apply_from_directory(directory):
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
        kernel_cache._link_kernel.cache_clear()
        return apply_function(add)

    assert apply_from_directory(scratch) == 2.5
    (path,) = scratch.glob("qtorch/*.o")
    path.write_bytes(path.read_bytes()[:-50])
    assert apply_from_directory(scratch) == 2.5
    assert apply_from_directory(path) == 2.5  # a file, so no directory can be created in it
