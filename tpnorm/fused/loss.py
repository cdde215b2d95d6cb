"""A vocabulary-parallel linear layer and cross-entropy that never holds all the logits.

Forward takes the tokens in chunks. It overwrites each chunk's logits with their gradient, and runs
the dgrad and wgrad at once, so nothing is computed twice and backward only scales the results.

The exception is a short micro-batch whose wgrad goes to `weight.main_grad`. Its logits' gradient is
smaller than the weight's, so forward saves that instead, and backward runs the wgrad.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.head import HeadOptions, check_head
from tpnorm.fused.matmul import add_matmul_, matmul_dtype
from tpnorm.fused.wire import Wire, choose_wire
from tpnorm.kernels.spec import LossTerms
from tpnorm.ops import checks
from tpnorm.ops.backend import (
    Backend,
    compute_dtype,
    refuse_double_backward,
    uses_triton,
    without_grads_after,
)
from tpnorm.ops.cross_entropy.api import logit_grad_, logit_stats
from tpnorm.ops.operators import opaque_to_compiler
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.parameters import as_gradient, describe, operand
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.torch_internals import group_named, hidden_from_selective_checkpointing, unwrap

IGNORE_INDEX = -100
_CHUNK_LOGITS = 2**28


def _chunk_rows(rows: int, columns: int) -> int:
    """Return the rows in a chunk: about a quarter at most, but enough for an efficient matmul."""
    limit = min(max(_CHUNK_LOGITS // columns // 128 * 128, 128), max(rows // 4, 128))
    return -(-limit // 128) * 128


class _LossSpec(NamedTuple):
    x_grad: bool
    weight_grad: bool  # forward runs the wgrad
    keeps_dlogits: bool  # forward returns dlogits, so that backward can run the wgrad
    vocab_size: int
    smoothing: float
    z_loss: float
    group_name: str
    triton: bool


def _allocate(spec: _LossSpec, x: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    wide = compute_dtype(x.dtype)
    dweight = weight.new_empty(weight.shape if spec.weight_grad else 0, dtype=wide)
    return x.new_empty((), dtype=wide), x.new_empty(x.shape if spec.x_grad else 0), dweight


@opaque_to_compiler("summed_loss", _allocate)
def _summed_loss(
    spec: _LossSpec, x: Tensor, weight: Tensor, labels: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, this rank's partial dx, and dweight (dlogits if `keeps_dlogits`)."""
    x_grad, weight_grad, keeps_dlogits, vocab_size, smoothing, z_loss, group_name, triton = spec
    group = Group(group_named(group_name) if group_name else None)
    loss, dx, dweight = _allocate(spec, x, weight)
    if not len(x):
        return loss.zero_(), dx, dweight.zero_()
    terms = LossTerms(label=1 - smoothing, uniform=smoothing / vocab_size, z_loss=z_loss)
    step = len(x) if keeps_dlogits else _chunk_rows(len(x), -(-vocab_size // group.size))
    buffer = x.new_empty((min(step, len(x)), len(weight)))
    all_stats = []
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        chunk = x[rows]
        with hidden_from_selective_checkpointing():  # it would miss the in-place gradient
            logits = torch.mm(chunk, weight.t(), out=buffer[: len(chunk)])
        stats = logit_stats(logits, labels[rows], triton)
        if group.size > 1:
            by_rank = comm.all_gather(stats[None], group).wait()
            stats = torch.cat([by_rank[..., :1].logsumexp(0), by_rank[..., 1:].sum(0)], 1)
        all_stats.append(stats)
        if x_grad or weight_grad or keeps_dlogits:
            logit_grad_(logits, labels[rows], counted[rows], stats, terms, triton)
        if x_grad:
            torch.mm(logits, weight, out=dx[rows])
        if weight_grad:
            add_matmul_(dweight, logits.t(), chunk, beta=int(start > 0))
    lse, label_logit, total = torch.cat(all_stats).unbind(1)
    losses = lse - terms.label * label_logit
    if smoothing:
        losses -= terms.uniform * total
    if z_loss:
        losses += z_loss * lse * lse
    return losses.where(counted != 0, 0).sum(), dx, buffer if keeps_dlogits else dweight


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        counted: Tensor,
        divisor: Tensor | None,
        wire: Wire,
        dtype: torch.dtype,
        spec: _LossSpec,
        main_grad: Tensor | None,
    ) -> Tensor:
        ctx.x, ctx.weight, ctx.main_grad = describe(x), describe(weight), main_grad
        whole = wire.gather(x.to(dtype)).wait()
        rows = whole.reshape(-1, x.shape[-1])
        loss, dx, dweight = _summed_loss(spec, rows, unwrap(weight).to(dtype), labels, counted)
        if spec.x_grad:
            dx = wire.reduce(dx.view(whole.shape)).wait()
        ctx.save_for_backward(dx, dweight, divisor, *([rows] if spec.keeps_dlogits else []))
        return loss if divisor is None else loss / divisor

    @staticmethod
    def backward(ctx: Any, dloss: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy")
        needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        unscaled_dx, unscaled_dweight, divisor, *rows = ctx.saved_tensors
        scale = dloss if divisor is None else dloss / divisor
        dx = dweight = None
        if needs_dx:
            dx = as_gradient(_scaled(unscaled_dx, scale, ctx.x.dtype), ctx.x)
        if rows:
            dlogits = unscaled_dweight
            add_matmul_(ctx.main_grad, dlogits.t(), _scaled(rows[0], scale, dlogits.dtype))
        elif needs_dweight and ctx.main_grad is not None:
            ctx.main_grad.addcmul_(unscaled_dweight, scale)
        elif needs_dweight:
            dweight = as_gradient(_scaled(unscaled_dweight, scale, ctx.weight.dtype), ctx.weight)
        return without_grads_after((dx, dweight), ctx)


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad * scale` in `dtype`, multiplied in float32 so a loss scale cannot overflow."""
    scale = scale.reshape(1)  # unlike a scalar, this takes part in type promotion
    if torch.compiler.is_compiling():
        return (grad * scale).to(dtype)
    return torch.mul(grad, scale, out=torch.empty_like(grad, dtype=dtype))


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    tp_group: TPGroup = None,
    sequence_parallel: bool = True,
    seq_dim: int = 0,
    vocab_size: int | None = None,
    ignore_index: int = IGNORE_INDEX,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Literal["mean", "sum"] = "mean",
    backend: Backend = None,
) -> Tensor:
    """Return the cross-entropy of `x @ weight.T`, a float32 scalar that is the same on every rank.

    Args:
        x: this rank's tokens, `[s / tp, b, hidden]`; all of them without sequence parallelism.
        weight: this rank's rows of `[vocabulary, hidden]`, or a `Shard(0)` DTensor.
        labels: the whole `[s, b]`, each the target of the same place in x. Checking them waits for
            the device.
        vocab_size: says that plain shards are cut as by `torch.chunk`, which saves asking the
            other ranks for their sizes.
        z_loss: adds `z_loss * logsumexp(logits)^2` for each token.
        reduction: "mean" is over the labels that count, and 0 if there are none.
    """
    group = as_group(tp_group)
    options = HeadOptions(group, sequence_parallel, seq_dim, vocab_size, ignore_index, backend)
    return loss_of_head(x, weight, labels, options, reduction, label_smoothing, z_loss)


def loss_of_head(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    options: HeadOptions,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Return `linear_cross_entropy`, with the further `options` that a model uses."""
    checks.check_number("label_smoothing", label_smoothing, 0, 1)
    checks.check_number("z_loss", z_loss, 0)
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    vocabulary = check_head(x, weight, labels, options)
    if not options.labels_are_checked:
        checks.check_id_range("labels", labels, vocabulary.size, options.ignore_index)

    labels = labels.reshape(-1).long()
    counted = (labels != options.ignore_index).long()
    divisor = counted.sum().clamp(min=1) if reduction == "mean" else None
    recording = torch.is_grad_enabled()
    trains_weight, dtype = recording and weight.requires_grad, matmul_dtype(x, weight)
    main_grad = options.main_grad
    keeps_dlogits = (
        trains_weight
        and main_grad is not None
        and 0 < len(labels) * dtype.itemsize <= x.shape[-1] * main_grad.itemsize
    )
    spec = _LossSpec(
        x_grad=recording and x.requires_grad,
        weight_grad=trains_weight and not keeps_dlogits,
        keeps_dlogits=keeps_dlogits,
        vocab_size=vocabulary.size,
        smoothing=float(label_smoothing),
        z_loss=float(z_loss),
        group_name=options.group.name,
        triton=uses_triton(x, options.backend),
    )
    wire = choose_wire(options.group, options.sequence_parallel, options.seq_dim, overlap=False)
    own_labels, weight = labels - vocabulary.first_own_id, in_input_pass(operand(weight))
    return _LinearCrossEntropy.apply(
        x, weight, own_labels, counted, divisor, wire, dtype, spec, main_grad
    )
