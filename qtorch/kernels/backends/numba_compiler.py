"""Translating a kernel to LLVM IR with Numba. It is imported only when the cache has no entry."""

import inspect
import operator
from collections.abc import Iterator
from functools import cache
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir as llvm_ir
from numba import from_dtype, typeof
from numba.core import codegen, compiler, ir, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.core.untyped_passes import IRProcessing
from numba.extending import lower_builtin, models, register_model

from qtorch.kernels.backends.signature import Buffer, Constant, Node, Record, Scalar
from qtorch.kernels.backends.simd_intrinsics import INTRINSICS
from qtorch.kernels.primitives import SCALAR_FORMS

_INT64 = llvm_ir.IntType(64)


class _BufferType(types.CPointer):
    """A tensor's memory. Unlike a Numba array it has no reference count and no negative indices."""


class _EmptyRecordType(types.NamedTuple):
    """Numba omits `self` from a method call if its type is falsy, as that of an empty tuple is."""

    def __bool__(self) -> bool:
        return True


register_model(_BufferType)(models.PointerModel)
register_model(_EmptyRecordType)(models.TupleModel)


@lower_builtin(operator.getitem, _BufferType, types.Integer)
def _load_element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = builder.gep(arguments[0], [arguments[1]], inbounds=True)
    return context.unpack_value(builder, signature.return_type, address)


@lower_builtin(operator.setitem, _BufferType, types.Integer, types.Any)
def _store_element(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    address = builder.gep(arguments[0], [arguments[1]], inbounds=True)
    context.pack_value(builder, signature.args[2], arguments[2], address)


def _translate_value(value: Any) -> Any:
    """Return what a constant or a global means inside a kernel."""
    if type(value) is float:
        return np.float32(value)  # as in torch, where a Python float does not widen a float32 tensor
    if callable(value):
        value = SCALAR_FORMS.get(value, value)
    if isinstance(value, FunctionType) and value not in INTRINSICS:
        _get_function_type(value)
    return value


def _infer_type(function_ir: Any, variable: Any, argument_types: Any) -> Any:
    """Return the type of an argument, of one of its fields, or of None. Anything else gives Python's None."""
    source = guard(get_definition, function_ir, variable)
    if isinstance(source, ir.Arg):
        return argument_types[source.index]
    if isinstance(source, ir.Expr) and source.op == "getattr":
        owner = _infer_type(function_ir, source.value, argument_types)
        return owner[owner.fields.index(source.attr)] if source.attr in getattr(owner, "fields", ()) else None
    return types.none if isinstance(source, ir.Const) and source.value is None else None


def _evaluate_none_test(function_ir: Any, branch: Any, argument_types: Any) -> bool | None:
    """Return the value of a condition `x is None` or `x is not None`, if the types decide it."""
    call = guard(get_definition, function_ir, branch.cond)  # Numba wraps each condition in bool()
    test = guard(get_definition, function_ir, call.args[0]) if getattr(call, "op", "") == "call" else call
    if getattr(test, "op", "") != "binop" or test.fn not in (operator.is_, operator.is_not):
        return None
    left, right = (_infer_type(function_ir, operand, argument_types) for operand in (test.lhs, test.rhs))
    return None if left is None or right is None else test.fn(left, right)


@register_pass(mutates_CFG=True, analysis_only=False)
class _TranslateKernel(FunctionPass):
    """Substitutes scalar forms and float32 literals, and removes the branches for parts that are None."""

    _name = "translate_kernel"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function_ir = state.func_ir
        for block in function_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if isinstance(source := assignment.value, ir.Const | ir.Global | ir.FreeVar):
                    source.value = _translate_value(source.value)
            branch = block.terminator
            if isinstance(branch, ir.Branch):
                condition = _evaluate_none_test(function_ir, branch, state.args)
                if condition is not None:
                    block.body[-1] = ir.Jump(branch.truebr if condition else branch.falsebr, branch.loc)
        for label in compute_cfg_from_blocks(function_ir.blocks).dead_nodes():
            del function_ir.blocks[label]
        function_ir._definitions = build_definitions(function_ir.blocks)
        return True


class _UnoptimizedLibrary(codegen.JITCodeLibrary):
    """Collects IR only. Optimizing each function alone is slow, and prevents vectorization."""

    def _optimize_functions(self, module: Any) -> None: ...

    def _optimize_final_module(self) -> None: ...

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_TranslateKernel, IRProcessing)
        pipeline.finalize()
        return [pipeline]


@cache
def _compile_function(function: FunctionType, argument_types: tuple[Any, ...]) -> Any:
    flags: Any = compiler.Flags()
    context = cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.forceinline, flags.nrt, flags.error_model = True, False, "numpy"
    library = _UnoptimizedLibrary(context.codegen(), function.__qualname__)
    result = compiler.compile_extra(
        cpu_target.typing_context,
        context,
        function,
        argument_types,
        None,
        flags,
        {},
        library,
        _KernelCompiler,
    )
    context.insert_user_function(function, result.fndesc, [library])
    return result


@cache
def _create_template(function: FunctionType, owner: Any = None) -> Any:
    """`owner` is the type of `self`, for a method."""
    python_signature = inspect.signature(function)
    defaults = [parameter.default for parameter in python_signature.parameters.values()]

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            given = [owner] * (owner is not None) + [types.unliteral(argument) for argument in arguments]
            argument_types = (*given, *map(typeof, defaults[len(given) :]))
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
        return (
            types.BoundFunction(_create_template(method, owner), owner)
            if inspect.isfunction(method)
            else None
        )


def _get_type(node: Node) -> Any:
    if isinstance(node, Record):
        record_type = types.NamedTuple if node.fields else _EmptyRecordType
        return record_type([_get_type(field) for field in node.fields], node.record_class)
    if isinstance(node, Constant):
        value = _translate_value(node.value)
        return _get_function_type(value) if isinstance(value, FunctionType) else typeof(value)
    element = from_dtype(np.dtype(node.dtype))
    if isinstance(node, Scalar):
        return element
    return _BufferType(types.UniTuple(element, node.vector_size) if node.vector_size else element)


def _build_value(node: Node, builder: Any, arguments: Any) -> Any:
    context, node_type = cpu_target.target_context, _get_type(node)
    if isinstance(node, Record):
        fields = [_build_value(field, builder, arguments) for field in node.fields]
        return context.make_tuple(builder, node_type, fields)
    if isinstance(node, Constant):
        is_number = isinstance(node.value, int)
        return context.get_constant(node_type, node.value) if is_number else context.get_dummy_value()
    value = arguments[node.argument]
    if node.dtype == "float32" and isinstance(node, Scalar):
        value = builder.trunc(value, llvm_ir.IntType(32))
    return builder.bitcast(value, context.get_value_type(node_type))


def _iterate_leaves(node: Node) -> Iterator[Node]:
    if isinstance(node, Record):
        for field in node.fields:
            yield from _iterate_leaves(field)
    else:
        yield node


@global_compiler_lock
def translate_kernel(function: FunctionType, signature: Node, entry_point: str) -> llvm.ModuleRef:
    """Return a module whose `entry_point(int64* arguments)` calls `function(state)`."""
    context = cpu_target.target_context
    cpu_target.typing_context.refresh()
    context.refresh()
    result = _compile_function(function, (_get_type(signature),))
    leaves = {leaf.argument: leaf for leaf in _iterate_leaves(signature) if isinstance(leaf, Buffer | Scalar)}
    is_buffer = [isinstance(leaves[index], Buffer) for index in range(len(leaves))]
    parameter_types = [llvm_ir.IntType(8).as_pointer() if buffer else _INT64 for buffer in is_buffer]
    module = context.create_module(entry_point)

    # Each buffer becomes a `noalias` parameter, which lets LLVM vectorize the loops over lanes.
    body = llvm_ir.Function(module, llvm_ir.FunctionType(llvm_ir.VoidType(), parameter_types), "body")
    body.attributes.add("noinline")
    for parameter, buffer in zip(body.args, is_buffer, strict=True):
        if buffer:
            parameter.add_attribute("noalias")
    builder = llvm_ir.IRBuilder(body.append_basic_block())
    state = _build_value(signature, builder, body.args)
    context.call_internal_no_propagate(builder, result.fndesc, result.signature, [state])
    builder.ret_void()

    entry = llvm_ir.Function(
        module, llvm_ir.FunctionType(llvm_ir.VoidType(), [_INT64.as_pointer()]), entry_point
    )
    builder = llvm_ir.IRBuilder(entry.append_basic_block())
    words = [builder.load(builder.gep(entry.args[0], [_INT64(index)])) for index in range(len(leaves))]
    pairs = zip(words, parameter_types, strict=True)
    builder.call(body, [word if kind is _INT64 else builder.inttoptr(word, kind) for word, kind in pairs])
    builder.ret_void()

    linked = llvm.parse_assembly(str(module))
    linked.link_in(result.library._get_module_for_linking(), preserve=True)
    return linked
