"""Chooses between the Triton kernels and the PyTorch path."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

Backend = Literal["triton", "torch"] | None


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def check_backend(backend: Backend) -> Backend:
    if backend not in ("triton", "torch", None):
        raise ValueError(f"backend must be 'triton', 'torch' or None, got {backend!r}")
    return backend


def uses_triton(x: Tensor, backend: Backend = None) -> bool:
    """Whether a call on `x` runs the kernels. Asking for them where they cannot run is an error."""
    if backend == "torch":
        return False
    able = (x.is_cuda or (x.is_cpu and _interpreting())) and x.dtype is not torch.float64
    if backend is None:
        return able
    check_backend(backend)
    if not able:
        raise ValueError(
            "backend='triton' needs float32, float16 or bfloat16 tensors on a GPU (or on the CPU "
            f"with TRITON_INTERPRET=1), got {x.dtype} on {x.device}"
        )
    return True


@functools.cache
def kernel_module(name: str) -> ModuleType:
    """Import a kernel module on first use, so that the rest works without Triton."""
    try:
        return importlib.import_module(f"tpnorm.kernels.{name}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise RuntimeError(
            "tpnorm's GPU kernels need Triton: install triton>=3.6, or pass backend='torch'"
        ) from error


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def refuse_double_backward(name: str) -> None:
    """Call at the top of a backward whose results autograd cannot differentiate."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"{name} has no second derivative, so create_graph=True cannot work")


def refuse_transforms() -> None:
    """For eager calls. A kernel cannot read a batched tensor, and would drop a tangent."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise RuntimeError("tpnorm does not run under torch.func's transforms or forward-mode AD")


def fill_absent(tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """Empty tensors in place of None, which a custom operator cannot return."""
    return tuple(tensors[0].new_empty(0) if t is None else t for t in tensors)


def quick_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less the microseconds of Python that serve only functorch."""
    direct = super(torch.autograd.Function, function).apply

    def apply(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return function.apply(*args)
        refuse_transforms()
        return direct(*args)

    return apply
