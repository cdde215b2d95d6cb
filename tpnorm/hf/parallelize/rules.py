"""The torch functions that work on the parts of a `SplitTensor`.

A rule gets the function and its arguments. If it returns NotImplemented, the function runs on the
gathered tensors, which gives the same result.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.hf.parallelize.linears import column
from tpnorm.hf.parallelize.parameters import for_own_tokens
from tpnorm.hf.parallelize.split_tensor import (
    RULES,
    Split,
    from_own_tokens,
    has_own_tokens,
    is_split,
    joined,
    own_part,
    own_tokens,
    whole,
)
from tpnorm.ops import checks
from tpnorm.parallel.collectives import collective, pad_end
from tpnorm.parallel.guard import check_replicated


def _rule(*functions: Any) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _named(*names: str) -> list[Any]:
    return [getattr(owner, n) for n in names for owner in (torch, Tensor, F) if hasattr(owner, n)]


def _is_split_weight(weight: Any) -> bool:
    return is_split(weight) and weight.contents.is_weight and weight.contents.split.dim == 0


@_rule(*_named("tanh", "sigmoid", "silu", "gelu", "relu", "square", "neg", "clamp", "div"))
@_rule(Tensor.__truediv__)
def _with_numbers(func: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    """An elementwise function of one tensor, such as the steps of a soft cap."""
    has_tensors = any([isinstance(value, Tensor) for value in (*args, *kwargs.values())])
    if not is_split(x) or has_tensors or kwargs.get("inplace"):
        return NotImplemented
    split = x.contents.split
    return joined(func(own_part(x, split), *args, **kwargs), split, x.shape)


@_rule(*_named("add", "sub", "mul"), Tensor.__add__, Tensor.__sub__, Tensor.__mul__)
def _of_two(func: Any, *operands: Any, **kwargs: Any) -> Any:
    """A residual add, a gate or a scale. A whole operand is cut to this rank's tokens."""
    x = next(filter(is_split, operands), None)
    if x is None or len(operands) != 2 or "out" in kwargs:
        return NotImplemented
    if not all([isinstance(operand, Tensor) for operand in operands]):
        split = x.contents.split
        local = [own_part(x, split) if operand is x else operand for operand in operands]
        return joined(func(*local, **kwargs), split, x.shape)
    shape = torch.broadcast_shapes(*[operand.shape for operand in operands])
    if not has_own_tokens(x) or shape[:-1] != x.shape[:-1]:
        return NotImplemented
    group, local = x.contents.split.group, []
    for operand in operands:
        if operand.dim() <= 1:
            local.append(for_own_tokens(whole(operand), group))
        elif operand.shape[:-1] == shape[:-1]:
            local.append(own_tokens(operand, group))
        else:
            local.append(own_tokens(operand.expand(*shape[:-1], -1), group))
    return from_own_tokens(func(*local, **kwargs), shape[:-1], group)


@_rule(F.dropout)
def _dropout(
    func: Any, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Draw the mask that the unsharded model would, and keep this rank's rows of it."""
    if not training or p == 0:
        return x
    if inplace or not x.contents.split.of_tokens:
        return NotImplemented
    split = x.contents.split
    mask = split.own_part(func(torch.ones(x.shape, dtype=x.dtype, device=x.device), p))
    return joined(own_part(x, split) * mask, split, x.shape)


@_rule(F.linear)
def _linear(func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    """The head gives logits that are split by vocabulary. A whole weight takes own tokens."""
    if _is_split_weight(weight) and input.dim() >= 2:
        group, (size, _), _, sizes, _ = weight.contents.split
        if bias is not None:
            bias = own_part(bias, Split(group, (size,), 0, sizes))
        logits = column(input, [own_part(weight, weight.contents.split)], [bias], group)
        split = Split(group, (math.prod(input.shape[:-1]), size), 1, sizes)
        return joined(logits.flatten(0, -2), split, (*input.shape[:-1], size))
    if not has_own_tokens(input) or weight.dim() != 2:
        return NotImplemented
    group = input.contents.split.group
    weights = [None if t is None else for_own_tokens(whole(t), group) for t in (weight, bias)]
    return from_own_tokens(func(own_tokens(input, group), *weights), input.shape[:-1], group)


@_rule(torch.addmm)
def _addmm(func: Any, bias: Any, x: Any, matrix: Any, **options: Any) -> Any:
    """The linear of GPT-2, whose weight is transposed."""
    if options or not has_own_tokens(x) or bias.dim() != 1:
        return NotImplemented
    group = x.contents.split.group
    bias, matrix = [for_own_tokens(whole(tensor), group) for tensor in (bias, matrix)]
    return from_own_tokens(func(bias, own_tokens(x, group), matrix), x.shape[:-1], group)


@_rule(F.embedding)
def _embedding(func: Any, ids: Any, weight: Any, padding_idx: Any = None, **options: Any) -> Any:
    """Each rank looks up the ids of its own rows, and the sum is scattered by tokens."""
    is_special = any([options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse")])
    if not _is_split_weight(weight) or is_special:
        return NotImplemented
    split = weight.contents.split
    group, size = split.group, split.shape[0]
    check_replicated("input_ids", ids, group)
    checks.check_id_range("input_ids", ids, size)
    start, rows = sum(split.sizes[: group.rank]), own_part(weight, split)
    own_ids = pad_end(ids.reshape(-1), 0, group.size, value=-1) - start
    elsewhere = (own_ids < 0) | (own_ids >= len(rows))
    padding = None if padding_idx is None else padding_idx % size - start
    if padding is not None and not 0 <= padding < len(rows):
        padding = None
    if not len(rows):  # a rank with no rows still takes part in backward
        rows = F.pad(rows, (0, 0, 0, 1))
    found = func(own_ids.masked_fill(elsewhere, 0), rows, padding)
    found = found.masked_fill_(elsewhere[:, None], 0)
    local = collective(found, group, 0, "reduce_scatter", "gather")
    result = from_own_tokens(local, ids.shape, group)
    return result if ids.dim() else whole(result)


@_rule(Tensor.__getitem__)
def _row(func: Any, weight: Any, index: Any) -> Any:
    """One row of an embedding, as Gemma 4 reads the padding's, without gathering the others."""
    row, *rest = index if isinstance(index, tuple) and index else (index,)
    if not _is_split_weight(weight) or weight.dim() != 2 or type(row) is not int or row < 0:
        return NotImplemented
    return _embedding(F.embedding, torch.tensor(row, device=weight.device), weight)[tuple(rest)]
