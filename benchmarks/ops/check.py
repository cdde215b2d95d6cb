"""Compare an op's outputs and gradients with float32 PyTorch."""

import math

import torch
from torch import Tensor

from benchmarks.ops.cases import DROPOUT_P, OPS, Case, Operands
from benchmarks.ops.impls import Function, torch_ops

# Of |got - want| / |want| for each tensor. A chain of bf16 roundings comes to about 5e-3.
TOLERANCE = 2e-2


def forward_backward(function: Function, operands: Operands) -> list[Tensor]:
    """The outputs, then the gradient of each input."""
    outputs = function(*operands.inputs)
    grads = torch.autograd.grad(outputs, operands.inputs, operands.grads)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [tensor.detach() for tensor in (*outputs, *grads)]


def _reference_with_mask_of(got: list[Tensor], operands: Operands) -> dict[str, Function]:
    """Libraries draw different masks, so read this one off the result, and check its rate.

    A dropped element leaves the residual as it was and gets no gradient. If forward and backward
    disagree about the mask, one of them will differ from the reference.
    """
    _, h, grad_x, *_ = got
    keep = (h != operands.inputs[1]) | (grad_x != 0)
    rate = 1 - keep.float().mean().item()
    if abs(rate - DROPOUT_P) > 1e-3 + 5 * math.sqrt(DROPOUT_P / keep.numel()):
        raise ValueError(f"drops {rate:.4f} of the elements, not {DROPOUT_P}")
    return torch_ops(lambda x, p: x * keep / (1 - p))


def check(case: Case, function: Function, operands: Operands) -> float:
    """Return the largest relative error, or raise if it is more than rounding."""
    got = forward_backward(function, operands.clone())
    reference = _reference_with_mask_of(got, operands) if OPS[case.op].dropout else torch_ops()
    want = forward_backward(reference[case.op], operands.clone(torch.float32))
    errors = [((g - w).norm() / w.norm()).item() for g, w in zip(got, want, strict=True)]
    if not all(error <= TOLERANCE for error in errors):
        listed = ", ".join(f"{error:.1e}" for error in errors)
        raise ValueError(f"wrong result: the outputs and gradients are off by {listed}")
    return max(errors)
