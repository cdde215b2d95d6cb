"""The steps of the experts' forward and backward, which allocate their results and record no graph.

    inner = weight * act(gate) * up,   [gate | up] = x[token] @ gate_up[expert].T + bias
    out[token] = the sum over its rows of inner @ down[expert].T

They are separate so that a layer can put collectives between them. Each is a custom operator in
compiled code. `Dispatch` explains the rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.kernels.spec import EXPERT_ROWS, Dispatch, ExpertsSpec
from tpnorm.ops.backend import compute_dtype, kernel_module
from tpnorm.ops.experts import reference
from tpnorm.ops.operators import opaque_to_compiler

# The host does not know the load, whose bound is that of all tokens choosing the experts here.
# Forward saves gate and up for this many quarters of an even load. Backward recomputes the rest.
_SAVED_QUARTERS = 5
_MOST_ROWS = 2**31 - 1


class Activations(NamedTuple):
    """What the first step of forward gives."""

    inner: Tensor
    gate_up: Tensor | None  # the first rows only
    rows: Dispatch


class GateGrads(NamedTuple):
    """What the gated activation's backward gives."""

    dgate_up: Tensor
    dweights: Tensor
    inner: Tensor | None  # recomputed, for down's wgrad


def _matmuls(spec: ExpertsSpec) -> Any:
    return kernel_module("expert_matmuls") if spec.triton else reference


def _rows(spec: ExpertsSpec) -> Any:
    return kernel_module("expert_rows") if spec.triton else reference


def _has_values(buffer: Tensor) -> bool:
    """Tell whether a buffer of rows has any, and is not on the meta device."""
    return buffer.shape[0] > 0 and not buffer.is_meta


def _room_for(pairs: int, experts: int) -> int:
    """Return the most rows that `pairs` can take up, when each of `experts` pads its own."""
    padded = pairs + torch.sym_min(experts, pairs) * (EXPERT_ROWS - 1)
    return padded // EXPERT_ROWS * EXPERT_ROWS


def _most_pairs(spec: ExpertsSpec, chosen: Tensor, experts: int) -> int:
    tokens, top_k = chosen.shape
    return tokens * (torch.sym_min(top_k, experts) if spec.distinct else top_k)


def _saved_rows(spec: ExpertsSpec, chosen: Tensor, experts: int) -> int:
    pairs = -(-chosen.numel() * experts * _SAVED_QUARTERS // (4 * spec.experts))
    return _room_for(torch.sym_min(pairs, _most_pairs(spec, chosen, experts)), experts)


def _allocate_activations(
    spec: ExpertsSpec,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saves: bool,
) -> Activations:
    experts, columns, _ = weight.shape
    rows = _room_for(_most_pairs(spec, chosen, experts), experts)
    integers = [experts + 1, experts, rows // EXPERT_ROWS, rows, rows]
    dispatch = Dispatch(  # type: ignore[misc]
        *[x.new_empty((size,), dtype=torch.int32) for size in integers],
        row_weight=x.new_empty((rows,), dtype=compute_dtype(x.dtype)),
        pair_row=x.new_empty(chosen.shape, dtype=torch.int32),
    )
    return Activations(
        inner=x.new_empty((rows, columns // 2)),
        gate_up=x.new_empty((_saved_rows(spec, chosen, experts), columns)) if saves else None,
        rows=dispatch,
    )


@opaque_to_compiler("experts_up", _allocate_activations)
def up(
    spec: ExpertsSpec,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saves: bool,
) -> Activations:
    """Sort the pairs by expert, and compute `inner`. With `saves`, keep gate and up as well."""
    if chosen.numel() + len(weight) * EXPERT_ROWS > _MOST_ROWS:
        raise ValueError(f"tokens * top_k must stay below 2**31, got {chosen.numel()}")
    out = _allocate_activations(spec, x, chosen, weights, weight, bias, saves)
    out.rows.pair_row.fill_(-1)
    if not _has_values(out.inner):
        return out
    # A radix sort makes one pass for each byte of its keys.
    narrow = torch.uint8 if spec.experts < 256 else torch.int32
    keys, order = chosen.reshape(-1).to(narrow).sort(stable=True)
    here = torch.arange(spec.first, spec.first + len(weight) + 1, dtype=narrow, device=x.device)
    bounds = torch.searchsorted(keys, here, out_int32=True)
    _rows(spec).dispatch(order, bounds, weights.contiguous(), out.rows)
    operands = x.contiguous(), weight, _contiguous(bias)
    _matmuls(spec).gate_up(spec, out.rows, *operands, out.gate_up, out.inner)
    return out


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _allocate_tokens(spec: ExpertsSpec, rows: Dispatch, values: Tensor, weight: Tensor) -> Tensor:
    return values.new_empty((rows.pair_row.shape[0], weight.shape[1]))


@opaque_to_compiler("experts_to_tokens", _allocate_tokens)
def to_tokens(spec: ExpertsSpec, rows: Dispatch, values: Tensor, weight: Tensor) -> Tensor:
    """Return each token's sum of `values[row] @ weight[expert].T`: down, or gate_up's dgrad."""
    out = _allocate_tokens(spec, rows, values, weight)
    if not _has_values(values):
        return out.zero_()
    products = values.new_empty((values.shape[0], weight.shape[1]))
    _matmuls(spec).matmul(rows, values, weight, products, gather=False)
    _rows(spec).sum_rows(rows, products, out)
    return out


def _allocate_rows(spec: ExpertsSpec, rows: Dispatch, tokens: Tensor, weight: Tensor) -> Tensor:
    return tokens.new_empty((rows.row_token.shape[0], weight.shape[1]))


@opaque_to_compiler("experts_to_rows", _allocate_rows)
def to_rows(spec: ExpertsSpec, rows: Dispatch, tokens: Tensor, weight: Tensor) -> Tensor:
    """Return each row's `tokens[token] @ weight[expert].T`, which is down's dgrad."""
    out = _allocate_rows(spec, rows, tokens, weight)
    if _has_values(out):
        _matmuls(spec).matmul(rows, tokens.contiguous(), weight, out, gather=True)
    return out


def _allocate_gate_grads(
    spec: ExpertsSpec, rows: Dispatch, dinner: Tensor, with_inner: bool, *_: Any
) -> GateGrads:
    return GateGrads(
        dgate_up=dinner.new_empty((dinner.shape[0], 2 * dinner.shape[1])),
        dweights=rows.row_weight.new_empty(rows.pair_row.shape),
        inner=dinner.new_empty(dinner.shape) if with_inner else None,
    )


@opaque_to_compiler("experts_gate_backward", _allocate_gate_grads)
def gate_backward(
    spec: ExpertsSpec,
    rows: Dispatch,
    dinner: Tensor,
    with_inner: bool,
    gate_up: Tensor,
    x: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
) -> GateGrads:
    """Differentiate the activation. It needs the last three if `gate_up` lacks any rows."""
    grads = _allocate_gate_grads(spec, rows, dinner, with_inner)
    grads.dweights.zero_()
    if not _has_values(dinner):
        return grads
    if len(gate_up) < len(dinner):
        operands = _contiguous(x), weight, _contiguous(bias)
        _matmuls(spec).gate_up(spec, rows, *operands, grads.dgate_up, None, first_row=len(gate_up))
    _rows(spec).gate_backward(
        spec, rows, gate_up, dinner, grads.dgate_up, grads.inner, grads.dweights
    )
    return grads


def _allocate_wgrad(
    spec: ExpertsSpec,
    rows: Dispatch,
    tokens: Tensor,
    values: Tensor,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    sizes = (tokens.shape[1], values.shape[1])
    return tokens.new_empty((rows.counts.shape[0], *sizes[:: -1 if transposed else 1]), dtype=dtype)


@opaque_to_compiler("experts_wgrad", _allocate_wgrad)
def wgrad(
    spec: ExpertsSpec,
    rows: Dispatch,
    tokens: Tensor,
    values: Tensor,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    """Return each expert's `tokens[its tokens].T @ values[its rows]`, or the transpose of that."""
    out = _allocate_wgrad(spec, rows, tokens, values, dtype, transposed)
    if not _has_values(values):
        return out.zero_()
    target = out.mT if transposed else out
    _matmuls(spec).wgrad(rows, tokens.contiguous(), values, target, accumulate=False)
    return out


def add_wgrad_(
    spec: ExpertsSpec, rows: Dispatch, tokens: Tensor, values: Tensor, total: Tensor
) -> None:
    """Add what `wgrad` gives to `total`, which may be a transposed view, in eager code."""
    if _has_values(values):
        _matmuls(spec).wgrad(rows, tokens.contiguous(), values, total, accumulate=True)


def gate_up_bias_grad(spec: ExpertsSpec, rows: Dispatch, dgate_up: Tensor) -> Tensor:
    """Return the sum of each expert's rows, as the wgrad of an input that is always 1."""
    ones = dgate_up.new_ones((rows.pair_row.shape[0], 1))
    return wgrad(spec, rows, ones, dgate_up, compute_dtype(dgate_up.dtype), False)[:, 0]


def own_choices(spec: ExpertsSpec, chosen: Tensor, experts: int) -> Tensor:
    """Return `[tokens, top_k, experts here]`, true where a pair has that expert.

    Down's bias needs no rows: a token gets each chosen expert's bias times that one's weight.
    """
    return chosen[..., None] == torch.arange(experts, device=chosen.device) + spec.first
