"""Machine code for a kernel signature: from memory, from the disk cache, or newly compiled.

A cached kernel is a self-contained object file, so loading it needs llvmlite but not Numba. It is linked by
MCJIT, with the same code model as Numba's own functions on Linux, macOS and Windows.
"""

import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from qtorch.errors import UsageError
from qtorch.kernels.backends.signature import Node, find_user_code, hash_code

_DIGEST_SIZE = 32


@cache
def _describe_processor() -> tuple[str, str]:
    """Return its name and its features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    with suppress(RuntimeError):  # LLVM cannot list the features on every platform
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), ""


def _create_target_machine() -> llvm.TargetMachine:
    processor, target = _describe_processor(), llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor, opt=3, jit=True)


def _get_object(function: FunctionType, signature: Node) -> bytes:
    toolchain = (sys.version, llvmlite.__version__, llvm.get_process_triple(), *_describe_processor())
    sources = [Path(__file__).with_name(f"{name}.py") for name in ("kernel_cache", "numba_compiler")]
    key = hash_code((function, signature, *toolchain, *(path.read_bytes() for path in sources)))
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qtorch", f"{key[:32]}.o")
    with suppress(OSError, RuntimeError):
        path = path.expanduser()
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_SIZE:]).digest() == content[:_DIGEST_SIZE]:
            return content[_DIGEST_SIZE:]
    compiler = import_module("qtorch.kernels.backends.numba_compiler")
    machine_code = compiler.compile_kernel(function, signature, _create_target_machine())
    with suppress(OSError):  # without a writable cache, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(machine_code).digest() + machine_code)  # readers check the digest
    return machine_code


def _check_status(status: int, function: Any, arguments: Any) -> Any:
    if status:
        raise UsageError("a fused kernel raised an exception; use --backend eager to see its traceback")


@cache
def _link_kernel(function: FunctionType, signature: Node, user_code_hash: str) -> Callable[[Any], None]:
    """`user_code_hash` is only part of the cache's key."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_get_object(function, signature)))
    engine.finalize_object()
    kernel: Any = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(engine.get_function_address("run_kernel"))
    kernel.engine, kernel.errcheck = engine, _check_status  # the engine owns the machine code
    return kernel


def load_kernel(function: Any, signature: Node) -> Callable[[Any], None]:
    """Return `function(state)` as machine code. It takes the array of arguments and releases the GIL."""
    # Unlike qtorch's own code, a user's code and its globals may change between two runs of one process.
    return _link_kernel(function, signature, hash_code(find_user_code(signature)))
