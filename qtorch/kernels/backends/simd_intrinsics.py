"""The LLVM instructions for the primitives of functional/simd.py."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from qtorch.kernels import simd

_LLVM_FLOAT = ir.FloatType()
_LLVM_VECTOR = ir.VectorType(_LLVM_FLOAT, simd.VECTOR_WIDTH)
INTRINSICS: set[Callable[..., Any]] = set()  # the functions whose Python bodies must not be compiled


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("simd_vector")
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR)
)


def _implement(function: Any, result_type: Any, *argument_classes: Any) -> Callable[[Any], None]:
    """Register the decorated `generate(builder, *arguments)` as `function` for these argument types."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            matches = len(arguments) == len(argument_classes) and all(
                map(isinstance, arguments, argument_classes)
            )
            return result_type(*arguments) if matches else None

    def register(generate: Any) -> None:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = generate(builder, *arguments)
            return context.get_dummy_value() if result_type is types.none else result

        INTRINSICS.add(function)
        infer_global(function)(Template)
        lower_builtin(function, *argument_classes)(lower)

    return register


def _get_address(builder: Any, buffer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(buffer, [index], inbounds=True), _LLVM_VECTOR.as_pointer())


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _LLVM_VECTOR:
        return value
    zeros = ir.VectorType(ir.IntType(32), simd.VECTOR_WIDTH)(None)
    vector = builder.insert_element(_LLVM_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, zeros)


@_implement(simd.load_vector, _VECTOR, types.CPointer, types.Integer)
def _(builder: Any, buffer: Any, index: Any) -> Any:
    return builder.load(_get_address(builder, buffer, index), align=4)


@_implement(simd.store_vector, types.none, types.CPointer, types.Integer, _VectorType)
def _(builder: Any, buffer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _get_address(builder, buffer, index), align=4)


@_implement(simd.sum_vector, types.float32, _VectorType)
def _(builder: Any, vector: Any) -> Any:
    function_type = ir.FunctionType(_LLVM_FLOAT, [_LLVM_FLOAT, _LLVM_VECTOR])
    name = f"llvm.vector.reduce.fadd.v{simd.VECTOR_WIDTH}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [_LLVM_FLOAT(-0.0), vector], fastmath=("reassoc",))


@_implement(simd.select_positive, _VECTOR, _VectorType, _VectorType)
def _(builder: Any, condition: Any, vector: Any) -> Any:
    zeros = _LLVM_VECTOR(None)
    return builder.select(builder.fcmp_ordered("<=", condition, zeros), zeros, vector)


def _implement_arithmetic(function: Any, instruction: str) -> None:
    def generate(builder: Any, left: Any, right: Any) -> Any:
        # "contract" lets a product and a sum become one fused multiply-add.
        return getattr(builder, instruction)(left, _broadcast(builder, right), flags=("contract",))

    for right_class in (_VectorType, types.Float):
        _implement(function, _VECTOR, _VectorType, right_class)(generate)


_implement(simd.fill_vector, _VECTOR, types.Float)(_broadcast)
_implement_arithmetic(operator.add, "fadd")
_implement_arithmetic(operator.sub, "fsub")
_implement_arithmetic(operator.mul, "fmul")
