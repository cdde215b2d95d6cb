"""The split into normed heads that the attention layer calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpnorm.kernels.spec import QKNormInputs, QKNormSpec
from tpnorm.ops import checks
from tpnorm.ops.backend import refuse_transforms
from tpnorm.ops.qk_norm import autograd


def split_normed_heads(spec: QKNormSpec, packed: Tensor, inputs: QKNormInputs) -> Sequence[Tensor]:
    """Do what `split_heads` does, with an RMSNorm on each query and key head before RoPE."""
    refuse_transforms()
    q_weight, k_weight, frequencies, positions = inputs
    head_dim = packed.shape[-1] // sum(spec.counts)
    checks.check_operand("q_norm.weight", q_weight, (head_dim,), packed)
    checks.check_operand("k_norm.weight", k_weight, (head_dim,), packed)
    inputs = QKNormInputs(q_weight.contiguous(), k_weight.contiguous(), frequencies, positions)
    if torch.compiler.is_compiling():
        return autograd.apply_compiled(spec, packed, inputs)[:3]
    if checks.records_grad(packed, q_weight, k_weight):
        return autograd.apply_eager(packed, *inputs, spec)
    return autograd.forward(spec, packed, inputs, saves=False)[:3]
