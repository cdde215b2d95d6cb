"""Some or all of a layer's experts, under any router."""

import torch
from torch import Tensor

from tpnorm.kernels.spec import ExpertsSpec
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, uses_triton
from tpnorm.ops.experts import autograd
from tpnorm.ops.gated.api import check_clamp
from tpnorm.torch_internals import assert_on_device

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss")


def check_chosen(name: str, chosen: Tensor, num_experts: int) -> None:
    """Require experts that exist. On a GPU the device checks, so that the host need not wait."""
    message = f"{name} must be from 0 to {num_experts - 1}"
    wrong = (chosen < 0) | (chosen >= num_experts)
    if not chosen.is_cpu or torch.compiler.is_compiling():
        assert_on_device(~wrong.any(), message)
    elif wrong.any():
        raise ValueError(f"{message}, got {int(chosen[wrong][0])}")


def experts_swiglu(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    first_expert: int = 0,
    num_experts: int | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    interleaved: bool = False,
    backend: Backend = None,
) -> Tensor:
    """Return each token's weighted sum of the outputs of those chosen experts that are here.

    The matmuls run in the dtype of `x`, to which the parameters are cast.

    Args:
        x: `[tokens, hidden]`.
        chosen, weights: `[tokens, top_k]`, the numbers of each token's experts and their weights.
        gate_up, down: `[experts here, 2 * ffn, hidden]` and `[experts here, hidden, ffn]`. Either
            may be a transposed view.
        first_expert, num_experts: the number of the first expert here, and how many there are in
            all. By default all are here.
        gate_up_bias, down_bias: `[experts here, 2 * ffn]` and `[experts here, hidden]`.
        activation: "silu", "gelu", "gelu_tanh", or "gpt_oss" for
            `gate * sigmoid(1.702 * gate) * (up + 1)`.
        clamp: as in `swiglu`.
        interleaved: the features of `gate_up` are gate 0, up 0, gate 1 and so on, not [gate | up].
    """
    if len(checks.check_input("x", x)) != 2:
        raise ValueError(f"x must be [tokens, hidden], got shape {tuple(x.shape)}")
    if len(checks.check_input("down", down)) != 3:
        raise ValueError(f"down must be [experts, hidden, ffn], got shape {tuple(down.shape)}")
    (tokens, hidden), (here, _, ffn) = x.shape, down.shape
    checks.check_ids("chosen", chosen, x.device)
    if chosen.dim() != 2 or chosen.shape[0] != tokens or not chosen.shape[1]:
        raise ValueError(f"chosen must be [{tokens}, top_k], got shape {tuple(chosen.shape)}")
    checks.check_operand("weights", weights, chosen.shape, x)
    checks.check_operand("gate_up", gate_up, (here, 2 * ffn, hidden), x)
    checks.check_operand("down", down, (here, hidden, ffn), x)
    if gate_up_bias is not None:
        checks.check_operand("gate_up_bias", gate_up_bias, (here, 2 * ffn), x)
    if down_bias is not None:
        checks.check_operand("down_bias", down_bias, (here, hidden), x)
    checks.check_integer("first_expert", first_expert, 0)
    num_experts = here if num_experts is None else num_experts
    checks.check_integer("num_experts", num_experts, max(first_expert + here, 1))
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    checks.check_flags(interleaved=interleaved)
    check_chosen("chosen", chosen, num_experts)

    triton, clamp = uses_triton(x, backend), check_clamp(clamp)
    spec = ExpertsSpec(activation, triton, clamp, interleaved, first_expert, num_experts, False)
    tensors = (x, weights, gate_up, gate_up_bias, down, down_bias)
    return autograd.apply(*tensors, chosen, spec, checks.records_grad(*tensors))
