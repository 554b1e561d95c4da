"""How the CUDA backend calls torch. A recorder stands in for `torch.cuda`, so this runs without a GPU."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from qtorch.config.schema import Settings
from qtorch.kernels.backends import eager, selection


@pytest.fixture
def captures(monkeypatch):
    """For each capture: its graph, its stream's device, and whether the cycle collector was enabled."""
    records, devices = [], []

    @contextmanager
    def capture_graph(graph, stream=None, **options):
        records.append((graph, stream, gc.isenabled()))
        yield

    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(devices.append(device)))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: devices[-1])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    return records


def create_runner(device):
    return eager.CudaBackend(torch.device(device), False).capture(lambda: None, torch.Generator())


def test_each_device_captures_on_its_own_stream_with_no_collection(captures):
    for device in ("cuda:0", "cuda:1"):
        create_runner(device).run(4)
    assert [(str(stream), collects) for _, stream, collects in captures] == [
        ("cuda:0", False),
        ("cuda:1", False),
    ]
    assert gc.isenabled()


@pytest.mark.parametrize(("version", "call_count"), [("2.11.0", 1), ("2.16.0", 0)])
def test_the_generator_is_registered_only_where_torch_needs_it(captures, monkeypatch, version, call_count):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    create_runner("cuda").run(4)
    assert captures[0][0].register_generator_state.call_count == call_count


def test_a_runner_is_freed_without_the_cycle_collector():
    reference = weakref.ref(create_runner("cuda"))
    assert reference() is None


@pytest.mark.parametrize("compiled", [False, True])
def test_even_a_large_run_is_compiled_only_on_request(compiled, monkeypatch):
    monkeypatch.setattr(selection, "CudaBackend", lambda device, compile: compile)
    settings = Settings(device="cuda", steps=10**10, compile=compiled)
    assert selection.create_training_backend(settings) is compiled
