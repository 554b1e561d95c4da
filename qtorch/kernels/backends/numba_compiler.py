"""Compiling a kernel with Numba. This module is imported only when the cache has no entry.

`numba.njit` would optimize and link each function alone, which is slow and prevents vectorization, and its
cached code cannot be loaded without importing Numba. This module therefore drives Numba's compiler pipeline,
which is not a stable interface, and pyproject.toml bounds the versions of Numba and llvmlite.
"""

import inspect
import operator
import re
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir as llvm_ir
from numba import from_dtype, typeof, types
from numba.core import codegen, compiler, ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import get_definition, guard
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate
from numba.core.untyped_passes import IRProcessing
from numba.extending import infer_getattr, lower_builtin, models, register_model

from qtorch.errors import UsageError
from qtorch.kernels.backends.signature import (
    LITERAL_TYPES,
    Argument,
    Node,
    Record,
    find_user_code,
    iterate_nodes,
)
from qtorch.kernels.primitives import SCALAR_FORMS, accumulate_sum

_LIBRARIES = ("builtins", "math", "numpy", "_operator")  # Numba implements their functions
# These symbols exist only in a process that has imported Numba, or stand for an address in this one.
_PROCESS_SYMBOL = re.compile(r"numba[._]|NRT_|_?Py")


class _BufferType(types.CPointer):
    """A tensor's memory. Unlike a Numba array it has no reference count and no negative indices."""


register_model(_BufferType)(models.PointerModel)


@lower_builtin(operator.getitem, _BufferType, types.Integer)
def _load_element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = builder.gep(arguments[0], [arguments[1]], inbounds=True)
    return context.unpack_value(builder, signature.return_type, address)


@lower_builtin(operator.setitem, _BufferType, types.Integer, types.Any)
def _store_element(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    address = builder.gep(arguments[0], [arguments[1]], inbounds=True)
    context.pack_value(builder, signature.args[2], arguments[2], address)


def _translate_value(value: Any) -> Any:
    """Return what a constant or a global means inside a kernel. Refuse whatever `hash_code` cannot follow."""
    if isinstance(value, float):
        return np.float32(value)  # as in torch, where a Python float does not widen a float32 tensor
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_translate_value, value))
    if isinstance(value, LITERAL_TYPES | np.generic | np.ndarray):
        return value
    value = SCALAR_FORMS.get(value, value) if callable(value) else value
    if isinstance(value, FunctionType):
        _get_function_type(value)  # registers it with Numba
        return value
    if callable(value) and (hasattr(value, "_fields") or getattr(value, "__module__", "") in _LIBRARIES):
        return value
    raise TypeError(f"its {type(value).__name__} object is not a number, a tuple, a NumPy array or a kernel")


def _translate_block(block: Any, modules: dict[str, ModuleType]) -> None:
    """Translate each constant, global and `module.attribute`. `modules` is by variable name."""
    for assignment in block.find_insts(ir.Assign):
        source = assignment.value
        if getattr(source, "op", "") == "getattr" and source.value.name in modules:
            value = getattr(modules[source.value.name], source.attr)
            assignment.value = source = ir.Global(source.attr, value, source.loc)
        if isinstance(source, ir.Const | ir.Global | ir.FreeVar):
            if isinstance(source.value, ModuleType):  # any use but reading an attribute then fails to compile
                modules[assignment.target.name], source.value = source.value, None
            source.value = _translate_value(source.value)


def _infer_type(function_ir: Any, variable: Any, argument_types: Any) -> Any:
    """Return the type of an argument, of one of its fields, or of None. Anything else gives Python's None."""
    source = guard(get_definition, function_ir, variable)
    if isinstance(source, ir.Arg):
        return argument_types[source.index]
    if isinstance(source, ir.Expr) and source.op == "getattr":
        owner = _infer_type(function_ir, source.value, argument_types)
        return owner[owner.fields.index(source.attr)] if source.attr in getattr(owner, "fields", ()) else None
    return types.none if isinstance(source, ir.Const) and source.value is None else None


def _evaluate_condition(function_ir: Any, branch: Any, argument_types: Any) -> bool | None:
    """Return the value of `IS_FUSED`, or of `x is None` or `x is not None` if the types decide it."""
    call = guard(get_definition, function_ir, branch.cond)  # Numba wraps each condition in bool()
    test = guard(get_definition, function_ir, call.args[0]) if getattr(call, "op", "") == "call" else call
    if isinstance(test, ir.Global) and test.name == "IS_FUSED":
        return True
    if getattr(test, "op", "") != "binop" or test.fn not in (operator.is_, operator.is_not):
        return None
    left, right = (_infer_type(function_ir, operand, argument_types) for operand in (test.lhs, test.rhs))
    return None if left is None or right is None else test.fn(left, right)


@register_pass(mutates_CFG=True, analysis_only=False)
class _TranslateKernel(FunctionPass):
    """Removes the branches for tensor forms and for parts that are None, and translates the values."""

    _name = "translate_kernel"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function_ir = state.func_ir
        for block in function_ir.blocks.values():
            if isinstance(branch := block.terminator, ir.Branch):
                condition = _evaluate_condition(function_ir, branch, state.args)
                if condition is not None:
                    block.body[-1] = ir.Jump(branch.truebr if condition else branch.falsebr, branch.loc)
        for label in compute_cfg_from_blocks(function_ir.blocks).dead_nodes():
            del function_ir.blocks[label]
        modules: dict[str, ModuleType] = {}
        for block in function_ir.blocks.values():
            _translate_block(block, modules)
        return True


class _UnlinkedLibrary(codegen.JITCodeLibrary):
    """Collects the LLVM assembly of a function and of those that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.sources: dict[str, None] = {}  # an ordered set

    def add_ir_module(self, module: Any) -> None:
        self.sources[str(module).replace(" nsw ", " ")] = None  # signed integers then wrap, as in torch

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _UnlinkedLibrary):
            self.sources |= library.sources
        else:  # one of Numba's own functions; the base class finalizes it
            super().add_linking_library(library)
            self.sources[library.get_llvm_str()] = None


class _KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_TranslateKernel, IRProcessing)
        pipeline.finalize()
        return [pipeline]


@cache
def _compile_function(function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline, flags.boundscheck, flags.nrt, flags.error_model = True, True, False, "numpy"
    if function is accumulate_sum:
        flags.fastmath = {"reassoc"}  # so that LLVM can vectorize a sum
    contexts, library = (cpu_target.typing_context, cpu_target.target_context), _UnlinkedLibrary("kernel")
    try:
        code = function.__code__
        if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise TypeError("it has keyword-only or variadic parameters")
        pipeline = _KernelCompiler(*contexts, library, argument_types, None, flags, {})
        result = pipeline.compile_extra(function)
    except UsageError:  # from a function that this one calls
        raise
    except Exception as error:
        lines = re.sub(r"\x1b\[\d+m|Failed in .* pipeline.*", "", str(error)).strip().splitlines()
        raise _create_error(function.__qualname__, "".join(lines[:1])[:100]) from error
    cpu_target.target_context.insert_user_function(function, result.fndesc, [library])
    return result


def _create_error(name: str, cause: str) -> UsageError:
    return UsageError(
        f"the fused backend cannot compile {name} ({cause}); "
        "use only operators and the functions of qtorch.kernels in it, or use --backend eager"
    )


@cache
def _create_template(function: FunctionType, owner: Any = None) -> Any:
    """`owner` is the type of `self`, for a method."""
    python_signature = inspect.signature(function)

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            try:
                bound = python_signature.bind(*[owner] * (owner is not None), *arguments, **keywords)
            except TypeError as error:
                raise _create_error(f"a call of {function.__qualname__}", str(error)) from None
            bound.apply_defaults()
            argument_types = tuple(
                types.unliteral(each) if isinstance(each, types.Type) else _get_type(each)
                for each in bound.arguments.values()
            )
            signature = _compile_function(function, argument_types).signature.replace(pysig=python_signature)
            return signature if owner is None else signature.as_method()

    return Template


@cache
def _get_function_type(function: FunctionType) -> Any:
    function_type = types.Function(_create_template(function))
    cpu_target.typing_context.insert_global(function, function_type)
    return function_type


@infer_getattr
class _MethodResolver(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, owner: Any, name: str) -> Any:  # type: ignore[override]
        method = vars(owner.instance_class).get(name)
        is_method = isinstance(method, FunctionType)
        return types.BoundFunction(_create_template(method, owner), owner) if is_method else None


def _get_type(node: Node) -> Any:
    if isinstance(node, Record):
        return types.NamedTuple([_get_type(field) for field in node.fields], node.record_class)
    if not isinstance(node, Argument):
        value = _translate_value(node)
        return _get_function_type(value) if isinstance(value, FunctionType) else typeof(value)
    element = from_dtype(np.dtype(node.dtype))
    if node.vector_size is None:
        return element
    return _BufferType(types.UniTuple(element, node.vector_size) if node.vector_size else element)


def _build_value(node: Node, builder: Any, arguments: Any) -> Any:
    context, node_type = cpu_target.target_context, _get_type(node)
    if isinstance(node, Record):
        fields = [_build_value(field, builder, arguments) for field in node.fields]
        return context.make_tuple(builder, node_type, fields)
    if not isinstance(node, Argument):
        return context.get_constant(node_type, node) if isinstance(node, int) else context.get_dummy_value()
    value = arguments[node.position]
    if node.vector_size is None:
        value = builder.ptrtoint(value, llvm_ir.IntType(node_type.bitwidth))
    return builder.bitcast(value, context.get_value_type(node_type))


def _create_entry_module(result: Any, signature: Node) -> llvm.ModuleRef:
    """Return a module whose `run_kernel(void** arguments)` returns whether `result(state)` raised."""
    context, int32, pointer = cpu_target.target_context, llvm_ir.IntType(32), llvm_ir.IntType(8).as_pointer()
    count = len({node.position for node in iterate_nodes(signature) if isinstance(node, Argument)})
    module = context.create_module("entry")

    # Each argument becomes a `noalias` parameter, which lets LLVM vectorize the loops over lanes.
    body = llvm_ir.Function(module, llvm_ir.FunctionType(int32, [pointer] * count), "body")
    body.attributes.add("noinline")
    for parameter in body.args:
        parameter.add_attribute("noalias")
    builder = llvm_ir.IRBuilder(body.append_basic_block())
    state = _build_value(signature, builder, body.args)
    status, _ = context.call_internal_no_propagate(builder, result.fndesc, result.signature, [state])
    builder.ret(builder.zext(status.is_error, int32))

    entry = llvm_ir.Function(module, llvm_ir.FunctionType(int32, [pointer.as_pointer()]), "run_kernel")
    builder = llvm_ir.IRBuilder(entry.append_basic_block())
    arguments = [builder.load(builder.gep(entry.args[0], [int32(index)])) for index in range(count)]
    builder.ret(builder.call(body, arguments))
    return llvm.parse_assembly(str(module))


@global_compiler_lock
def compile_kernel(function: FunctionType, signature: Node, machine: llvm.TargetMachine) -> bytes:
    """Return an object file whose `run_kernel` calls `function(state)`."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    if find_user_code(signature):  # it may have changed, and its callers contain it
        _compile_function.cache_clear()
    result = _compile_function(function, (_get_type(signature),))
    module = _create_entry_module(result, signature)
    for source in result.library.sources:
        module.link_in(llvm.parse_assembly(source))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(("run_kernel", "numba.dynamic")):
            symbol.linkage = "internal"  # so that it is removed once it is inlined
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_interleaving = False  # doubles the code size and gains nothing measurable
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    for symbol in (*module.functions, *module.global_variables):
        if _PROCESS_SYMBOL.match(symbol.name):
            raise _create_error("a kernel", f"it needs {symbol.name} from Numba's runtime")
    return machine.emit_object(module)
