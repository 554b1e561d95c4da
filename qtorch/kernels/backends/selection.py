"""Choosing the backend and the thread counts."""

__lazy_modules__ = ["qtorch.kernels.backends.fused"]

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.eager import CudaBackend, EagerBackend
from qtorch.kernels.backends.fused import FusedBackend
from qtorch.kernels.backends.interface import Backend


def count_threads(settings: Settings) -> int:
    # The affinity mask is what a batch scheduler grants; only Linux has one.
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return settings.threads or core_count or 1


def create_backend(settings: Settings) -> Backend:
    """Return the backend for kernels outside the training loop, and for those inside it by default."""
    device = torch.device(settings.device)
    if device.type != "cpu" or settings.backend == "eager":
        return EagerBackend(device)
    return FusedBackend(count_threads(settings))


def create_training_backend(settings: Settings) -> Backend:
    """Return the backend for kernels that run often enough to be worth a CUDA graph or torch.compile."""
    backend, device = create_backend(settings), torch.device(settings.device)
    if device.type == "cuda" and settings.backend == "auto":
        return CudaBackend(device, settings.compile)
    return EagerBackend(device, compile=True) if settings.compile and backend.name == "eager" else backend


def require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # each device type raises its own class
        cause = str(error).strip().splitlines()[0][:120]
        raise UsageError(f"the device {name!r} is not available ({cause}); use --device cpu") from None


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Small ops gain nothing from threads, and threads that spin on each other collapse on a busy machine."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
