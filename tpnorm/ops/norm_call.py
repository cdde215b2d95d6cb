"""The one call behind every norm function and module: checks, then dispatch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import NormSpec
from tpnorm.ops import checks, norm_shortcut
from tpnorm.ops.backend import Backend, refuse_transforms, uses_triton
from tpnorm.ops.buffers import check_buffers, deliver, direct_target
from tpnorm.ops.dropout import Seed, draw_seed, drop_threshold, split_seed
from tpnorm.ops.norm_autograd import apply_compiled, apply_eager, run_forward

_VECTOR_NAMES = ("x_bias", "weight", "bias", "weight1", "bias1")
_BUFFER_NAMES = ("out", "out1", "residual_out")
NO_BUFFERS = (None, None, None)


def _per_row(row_scale: Tensor, x: Tensor) -> Tensor:
    """`row_scale` with one contiguous value for each row of `x`."""
    checks.check_tensor("row_scale", row_scale)
    checks.check_operand("row_scale", row_scale, row_scale.shape, x)
    leading = x.shape[:-1]
    if row_scale.dim() == 1 and row_scale.numel() == leading.numel():
        return row_scale.reshape(leading).contiguous()
    pairs = zip(reversed(row_scale.shape), reversed(leading), strict=False)
    if row_scale.dim() > len(leading) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(
            f"row_scale must broadcast to the rows of x, {tuple(leading)}, "
            f"got shape {tuple(row_scale.shape)}"
        )
    return row_scale.expand(leading).contiguous()


def fused_norm(
    centered: bool,
    outputs: int,
    x: Tensor,
    vectors: tuple[Tensor | None, ...],
    eps: float,
    zero_centered: bool,
    round_before_weight: bool,
    out_dtype: torch.dtype | None,
    backend: Backend,
    buffers: tuple[Tensor | None, ...] = NO_BUFFERS,
    residual: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    row_scale: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Seed = None,
    row_offset: int = 0,
    seq_dim: int = 0,
    x1: Tensor | None = None,
    dropout1_p: float = 0.0,
    mask_source: Callable[[], Seed] | None = None,
) -> tuple[Tensor, Any, Any]:
    """y, y1 and h. `outputs` is 1 for y alone, 2 with h, and 3 with y1 too.

    `vectors` are x_bias, weight, bias, weight1 and bias1, and `buffers` are out, out1 and
    residual_out. `mask_source` gives the seed once the arguments have passed, as it may
    communicate.
    """
    buffered = buffers[0] is not None or buffers[1] is not None or buffers[2] is not None
    compiling = torch.compiler.is_compiling()
    if not compiling:
        refuse_transforms()
    key, plain = None, (x, residual, vectors[1], vectors[2])
    simple = outputs < 3 and row_scale is seed is mask_source is vectors[0] is None
    if simple and not (compiling or buffered):
        options = (
            centered, outputs, eps, zero_centered, round_before_weight, out_dtype, backend,
            residual_dtype, dropout_p, row_offset, seq_dim,
        )  # fmt: skip
        key = norm_shortcut.signature(options, *plain)
        if shortcut := norm_shortcut.find(key):
            return norm_shortcut.take(*plain, shortcut)

    shape = checks.check_input("x", x)
    dtype = x.dtype
    checks.check_number("eps", eps, 0)
    needs_grad = x.requires_grad
    inputs: list[Any] = [x, x1, residual, row_scale, *vectors, None]
    for index, vector in enumerate(vectors):
        if vector is not None:
            checks.check_operand(_VECTOR_NAMES[index], vector, (shape[-1],), x)
            needs_grad = needs_grad or vector.requires_grad
            inputs[4 + index] = vector.contiguous()
    if out_dtype is not None:
        checks.check_result_dtype("out_dtype", out_dtype, x)

    sum_dtype = dtype if outputs > 1 else None
    if residual is not None:
        checks.check_operand("residual", residual, shape, x)
        needs_grad = needs_grad or residual.requires_grad
        if residual.dtype is not dtype:
            sum_dtype = torch.promote_types(dtype, residual.dtype)
    if residual_dtype is not None:
        checks.check_result_dtype("residual_dtype", residual_dtype, x)
        sum_dtype = residual_dtype
    if row_scale is not None:
        inputs[3] = _per_row(row_scale, x)
        needs_grad = needs_grad or row_scale.requires_grad
    threshold, threshold1 = drop_threshold("dropout_p", dropout_p) if outputs > 1 else 0, 0
    if x1 is not None:
        checks.check_twin("x1", x1, shape, x)
        needs_grad = needs_grad or x1.requires_grad
        threshold1 = drop_threshold("dropout1_p", dropout1_p)
    elif outputs > 2:
        drop_threshold("dropout1_p", dropout1_p)
    if seq_dim != 0:
        checks.check_seq_dim(seq_dim, len(shape))
    if type(row_offset) is not int or not 0 <= row_offset < checks.ROW_LIMIT:
        checks.check_row_offset(row_offset)
    triton = uses_triton(x, backend)
    needs_grad = needs_grad and torch.is_grad_enabled()
    if buffered:
        dtypes = (out_dtype or dtype, out_dtype or dtype, sum_dtype)
        named = {name: (buffers[i], dtypes[i]) for i, name in enumerate(_BUFFER_NAMES)}
        check_buffers(named, shape, x, needs_grad)

    if mask_source is not None and (threshold or threshold1):
        seed = mask_source()
    number, inputs[9] = (0, None) if seed is None else split_seed(seed, x)
    spec = NormSpec(
        centered, float(eps), zero_centered, dtype if round_before_weight else None,
        out_dtype or dtype, sum_dtype, outputs > 2, threshold, threshold1, number, row_offset,
        seq_dim, triton,
    )  # fmt: skip
    if key and needs_grad and (shortcut := norm_shortcut.remember(key, spec, *plain)):
        return norm_shortcut.take(*plain, shortcut)
    if seed is None and (threshold or threshold1):
        drawn = draw_seed(x)
        if isinstance(drawn, int):
            spec = spec._replace(seed=drawn)
        else:
            inputs[9] = drawn

    if compiling:
        y, y1, h = apply_compiled(spec, inputs)
    elif needs_grad:
        return apply_eager(*inputs, spec)
    else:
        targets = [direct_target(buffer, inputs) for buffer in buffers] if buffered else buffers
        y, y1, h, _ = run_forward(spec, inputs, False, targets)
    if buffered:
        return deliver(y, buffers[0]), deliver(y1, buffers[1]), deliver(h, buffers[2])
    return y, y1, h
