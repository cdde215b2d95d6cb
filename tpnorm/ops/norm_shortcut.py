"""The usual training call of a norm, with its checks and launch worked out once.

At real shard sizes the host needs longer for a norm than the GPU does. A call with only x, a
residual, a weight and a bias, all contiguous on the current GPU, is remembered by everything that
its checks and its launch depend on. The next such call only allocates and launches.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import NormSpec
from tpnorm.ops.backend import kernel_module
from tpnorm.ops.checks import PLAIN
from tpnorm.ops.dropout import step_generator
from tpnorm.ops.norm_autograd import empty_like, gradients

_MOST_KNOWN = 1024


class Shortcut:
    def __init__(self, spec: NormSpec, launch: Callable[..., None], *tensors: Any) -> None:
        x, residual, weight, bias = tensors
        self.spec, self.launch = spec, launch
        self.stats_size = x.numel() // x.shape[-1] * (2 if spec.centered else 1)
        self.generator = torch.cuda.default_generators[x.get_device()] if spec.threshold else None
        inputs = (x, None, residual, None, None, weight, bias, None, None)
        self.dtypes = [None if t is None else t.dtype for t in inputs]


_known: dict[Any, Shortcut] = {}


def signature(options: tuple[Any, ...], *tensors: Any) -> Any:
    """A key for `find`, or None if the call cannot take a shortcut."""
    x = tensors[0]
    if type(x) not in PLAIN or not x.is_cuda or not torch.is_grad_enabled():
        return None
    device = torch._C._cuda_getDevice()
    key = [options, device]
    for t in tensors:
        if t is None:
            key.append(None)
        elif type(t) in PLAIN and t.get_device() == device and t.is_contiguous():
            if t.data_ptr() & 15:
                return None
            key += t.shape, t.dtype
        else:
            return None
    return tuple(key)


def _needs_device_seed(spec: NormSpec) -> bool:
    return spec.threshold > 0 and torch.cuda.is_current_stream_capturing()


def find(key: Any) -> Shortcut | None:
    try:
        shortcut = _known.get(key)
    except TypeError:  # an option that cannot be hashed, which the checks will name
        return None
    return None if shortcut is None or _needs_device_seed(shortcut.spec) else shortcut


def remember(key: Any, spec: NormSpec, *tensors: Any) -> Shortcut | None:
    """Prepare a call whose arguments have passed their checks."""
    if not spec.triton or not tensors[0].numel() or _needs_device_seed(spec):
        return None
    launch = kernel_module("norm_forward").bind_plain(spec, *tensors)
    if launch is None:
        return None
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    shortcut = _known[key] = Shortcut(spec, launch, *tensors)
    return shortcut


class _KnownNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, call: Shortcut) -> Any:
        spec = call.spec
        y = empty_like(x, spec.out_dtype)
        h = None if spec.sum_dtype is None else empty_like(x, spec.sum_dtype)
        stats = x.new_empty(call.stats_size, dtype=torch.float32)
        seed = 0 if call.generator is None else step_generator(call.generator)
        call.launch(x, residual, weight, bias, y, h, stats, seed)
        ctx.save_for_backward(x if h is None else h, stats, weight)
        ctx.set_materialize_grads(False)
        ctx.call = call, seed
        return y, None, h

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        call, seed = ctx.call
        h, stats, weight = ctx.saved_tensors
        x, residual, w, b, _ = ctx.needs_input_grad
        needs = (x, False, residual, False, False, w, b, False, False)
        spec = call.spec._replace(seed=seed) if seed else call.spec
        grads = gradients(spec, call.dtypes, needs, (h, stats, None, weight, None, None), upstream)
        return grads[0], grads[2], grads[5], grads[6], None


take = super(torch.autograd.Function, _KnownNorm).apply
