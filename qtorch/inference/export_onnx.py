"""A policy as an ONNX model."""

import io
import json
import logging
import warnings
from contextlib import redirect_stderr
from importlib.util import find_spec

import torch

from qtorch.errors import UsageError
from qtorch.inference.export_graph import PolicyGraph
from qtorch.inference.policy import Policy

_OPSET_VERSION = 18


def convert_to_onnx(policy: Policy) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UsageError("an .onnx file needs the `onnx` extra; install it, or pip install onnx onnxscript")
    graph, disabled_level = PolicyGraph(policy).eval(), logging.root.manager.disable
    try:  # the exporter warns about its own internals, and prints a partial graph when it fails
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), torch.no_grad():
            shapes = ({0: torch.export.Dim("B")},) * len(graph.examples)
            examples = tuple(graph.examples.values())
            program = torch.onnx.export(
                torch.export.export(graph, examples, dynamic_shapes=shapes, strict=False),
                dynamic_shapes=shapes,
                input_names=list(graph.examples),
                output_names=["action", "q_values", "next_state"][: len(graph.examples)],
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except Exception as error:  # a custom network or agent may raise anything while it is traced
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise UsageError(
            f"cannot convert this policy to ONNX ({cause}); its Q-function must use only torch operators, "
            "and must not branch on a tensor's values"
        ) from error
    finally:
        logging.disable(disabled_level)
    assert program is not None
    model, size = program.model_proto, policy.actions.size
    # An input that has an initializer is optional. This one has one row, which is broadcast.
    mask_type = model.graph.input[1].type.tensor_type
    mask_type.shape.dim[0].dim_param = "B_or_1"
    model.graph.initializer.add(
        name="action_mask", data_type=mask_type.elem_type, dims=[1, size], int32_data=[1] * size
    )
    for node in model.graph.node:  # stack traces, with this machine's paths
        del node.metadata_props[:]
    del model.graph.metadata_props[:]
    if policy.seen_states is None and policy.wrapper_state:
        graph.metadata["wrapper_state"] = {name: x[0].tolist() for name, x in policy.wrapper_state.items()}
    for key, value in graph.metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    return model.SerializeToString()
