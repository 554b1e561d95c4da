"""Machine code for a kernel signature: from memory, from the disk cache, or newly compiled.

A cached kernel is a self-contained object file, so loading it needs llvmlite but not Numba.
"""

import ctypes
import hashlib
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from qtorch.kernels.backends.signature import Constant, Node, hash_signature

_ENTRY_POINT = "run_kernel"
_DIGEST_SIZE = 32
_loaded_kernels: dict[str, tuple[Any, Callable[[Any], None]]] = {}


@cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), features, 3, "pic", "small", jit=True)


@cache
def _get_linker() -> Any:
    _get_target_machine()
    # JITLink keeps a kernel's sections together. The default linker aborts if they are over 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _describe_toolchain() -> bytes:
    versions = [sys.version, llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name()]
    sources = [Path(__file__), *map(Path(__file__).with_name, ("numba_compiler.py", "simd_intrinsics.py"))]
    text = " ".join([*versions, llvm.get_host_cpu_features().flatten()])
    return text.encode() + b"".join(path.read_bytes() for path in sources)


def _compile_object(function: FunctionType, signature: Node) -> bytes:
    from qtorch.kernels.backends.numba_compiler import translate_kernel

    machine = _get_target_machine()
    module = translate_kernel(function, signature, _ENTRY_POINT)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_interleaving = False  # doubles the code size and gains nothing measurable
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def _get_object(function: FunctionType, signature: Node, key: str) -> bytes:
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qtorch", f"{key}.o")
    with suppress(OSError, RuntimeError):
        path = path.expanduser()
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_SIZE:]).digest() == content[:_DIGEST_SIZE]:
            return content[_DIGEST_SIZE:]
    machine_code = _compile_object(function, signature)
    with suppress(OSError):  # without a writable cache, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(machine_code).digest() + machine_code)  # readers check the digest
    return machine_code


@cache
def load_kernel(function: Any, signature: Node) -> Callable[[Any], None]:
    """Return `function(state)` as machine code. It takes the array of arguments and releases the GIL."""
    source_hash = hash_signature(Constant(function)) + hash_signature(signature)
    key = hashlib.sha256(source_hash.encode() + _describe_toolchain()).hexdigest()[:32]
    if key not in _loaded_kernels:
        builder = llvm.JITLibraryBuilder().add_object_img(_get_object(function, signature, key))
        builder = builder.add_current_process().export_symbol(_ENTRY_POINT)
        library = builder.link(_get_linker(), uuid.uuid4().hex)
        _loaded_kernels[key] = library, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library[_ENTRY_POINT])
    return _loaded_kernels[key][1]
