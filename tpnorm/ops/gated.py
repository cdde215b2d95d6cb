"""The public gated activations."""

from typing import Literal

import torch
from torch import Tensor

from tpnorm.kernels.spec import GateSpec
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, refuse_transforms, uses_triton
from tpnorm.ops.buffers import check_buffers, deliver, direct_target
from tpnorm.ops.gated_autograd import apply_gated, run_forward


def check_clamp(clamp: float | None) -> float | None:
    if clamp is None:
        return None
    checks.check_number("clamp", clamp, 0)
    return float(clamp)


def _gated(
    activation: str,
    gate: Tensor,
    up: Tensor | None,
    multiplier: Tensor | None,
    bias: Tensor | None,
    clamp: float | None,
    out: Tensor | None,
    backend: Backend,
) -> Tensor:
    shape: tuple[int, ...] = checks.check_input("gate", gate)
    if up is not None:
        checks.check_twin("up", up, shape, gate)
    elif shape[-1] % 2:
        raise ValueError(
            f"without up, gate is [gate | up] and needs an even width, got {shape[-1]}"
        )
    else:
        shape = (*shape[:-1], shape[-1] // 2)
    if multiplier is not None:
        checks.check_twin("multiplier", multiplier, shape, gate)
    if bias is not None:
        checks.check_operand("bias", bias, (2 * shape[-1],), gate)
        bias = bias.contiguous()
    spec = GateSpec(activation, check_clamp(clamp), False, uses_triton(gate, backend))
    inputs = (gate, up, multiplier, bias)
    needs_grad = torch.is_grad_enabled() and any(
        [t is not None and t.requires_grad for t in inputs]
    )
    if out is not None:
        check_buffers({"out": (out, gate.dtype)}, shape, gate, needs_grad)
    if torch.compiler.is_compiling():
        return deliver(run_forward(spec, inputs), out)
    if needs_grad:
        return apply_gated(*inputs, spec)
    refuse_transforms()
    return deliver(run_forward(spec, inputs, direct_target(out, inputs)), out)


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    clamp: float | None = None,
    multiplier: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """`silu(gate) * up`. A single tensor is `[gate | up]` along its last dimension.

    Args:
        bias: `[gate bias | up bias]`, added first.
        clamp: then limits gate to at most `clamp`, and up to `[-clamp, clamp]`.
        multiplier: a third operand, for `multiplier * silu(gate) * up`.
        out: a buffer for the result. Only where no gradient is recorded.
        backend: "triton" or "torch"; by default Triton on a GPU and PyTorch elsewhere.
    """
    return _gated("silu", gate, up, multiplier, bias, clamp, out, backend)


def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    approximate: Literal["none", "tanh"] = "none",
    bias: Tensor | None = None,
    clamp: float | None = None,
    multiplier: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """`gelu(gate, approximate) * up`, with the options of `swiglu`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    return _gated(activation, gate, up, multiplier, bias, clamp, out, backend)
