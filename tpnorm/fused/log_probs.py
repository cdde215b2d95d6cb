"""Each token's log-probability and entropy from a vocabulary-parallel head, without all the logits.

`linear_cross_entropy` runs its dgrad and wgrad in forward. Here each token has its own upstream
gradient, which only backward knows. So forward saves four statistics a token, and backward
recomputes the logits: four matmuls in all, or three if the weight is frozen.

Both passes take the logits in blocks, a range of the vocabulary at a time. The blocks' statistics
merge as the ranks' do, so one small all-gather serves them all. And the wgrad of a range is final
when it is written, so the weight's gradient needs no float32 accumulator.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.head import HeadOptions, check_head
from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.fused.matmul import add_matmul_, matmul_dtype
from tpnorm.fused.wire import Wire, choose_wire
from tpnorm.kernels.tiles import ceil_div
from tpnorm.ops import checks
from tpnorm.ops.backend import (
    Backend,
    cast,
    compute_dtype,
    refuse_double_backward,
    uses_triton,
    without_grads_after,
)
from tpnorm.ops.log_probs import api as log_probs
from tpnorm.ops.operators import opaque_to_compiler
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.guard import check_replicated
from tpnorm.parallel.parameters import as_gradient, describe, operand
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.torch_internals import unwrap

_BLOCK_LOGITS, _BLOCK_COLUMNS = 2**28, 2**14


def _ranges(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class _Blocks:
    """Computes `x @ weight.T` block by block, into one buffer."""

    def __init__(self, x: Tensor, vocabulary: int) -> None:
        # About a quarter of the columns at most. The width does not depend on the number of
        # tokens, so that a new one compiles no kernel.
        count = max(ceil_div(vocabulary, _BLOCK_COLUMNS), 4)
        width = max(ceil_div(vocabulary, count * 128), 1) * 128
        height = _BLOCK_LOGITS // width // 128 * 128
        self.x = x
        self.rows, self.columns = _ranges(len(x), height), _ranges(vocabulary, width)
        self.buffer = x.new_empty(min(height, len(x)) * min(width, vocabulary))

    def logits(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield `(rows, x[rows] @ matrix.T)` for each block. Each overwrites the one before."""
        for rows in self.rows:
            tokens = self.x[rows]
            out = self.buffer[: len(tokens) * len(matrix)].view(len(tokens), len(matrix))
            yield rows, torch.mm(tokens, matrix.t(), out=out)


class _LogProbSpec(NamedTuple):
    first_id: int  # of this rank's vocabulary
    used_rows: int  # of this rank's weight. Any rows after them are padding
    temperature: float
    triton: bool
    x_grad: bool
    weight_grad: bool


# Compiled code runs both passes as custom operators, so that it does not unroll the blocks.


@opaque_to_compiler("log_prob_stats", lambda spec, x, *_: log_probs.empty_stats(1, x)[0].clone())
def _local_stats(spec: _LogProbSpec, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Return each row's stats over this rank's vocabulary."""
    first_id, used_rows, temperature, triton, *_ = spec
    blocks = _Blocks(x, used_rows)
    by_range = log_probs.empty_stats(max(len(blocks.columns), 1), x)
    for stats, columns in zip(by_range, blocks.columns, strict=False):
        block_id = first_id + columns.start
        for rows, logits in blocks.logits(cast(weight[columns], x.dtype)):
            log_probs.write_stats(logits, labels[rows], block_id, temperature, stats[rows], triton)
    return log_probs.merge_stats(by_range, temperature)


def _allocate_grads(
    spec: _LogProbSpec, x: Tensor, weight: Tensor, main_grad: Tensor | None, *_: Tensor
) -> tuple[Tensor, Tensor]:
    dx = x.new_empty(x.shape if spec.x_grad else 0, dtype=compute_dtype(x.dtype))
    return dx, weight.new_empty(weight.shape if spec.weight_grad and main_grad is None else 0)


@opaque_to_compiler("log_prob_grads", _allocate_grads)
def _gradients(
    spec: _LogProbSpec,
    x: Tensor,
    weight: Tensor,
    main_grad: Tensor | None,
    labels: Tensor,
    stats: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return this rank's partial dx, and dweight, which is empty if it went to `main_grad`."""
    first_id, used_rows, temperature, triton, x_grad, weight_grad = spec
    dx, dweight = _allocate_grads(spec, x, weight, main_grad)
    if not len(x) or not used_rows:
        return dx.zero_(), dweight.zero_()
    dweight[used_rows:].zero_()
    blocks, wide = _Blocks(x, used_rows), compute_dtype(x.dtype)
    target = dweight if main_grad is None else main_grad
    rounds_once = target.dtype is wide or (target.dtype is x.dtype and len(blocks.rows) == 1)

    for columns in blocks.columns:
        matrix, block_id = cast(weight[columns], x.dtype), first_id + columns.start
        if weight_grad:
            total = target[columns] if rounds_once else matrix.new_empty(matrix.shape, dtype=wide)
        for rows, logits in blocks.logits(matrix):
            log_probs.logit_grad_(
                logits, labels[rows], block_id, temperature, stats[rows], upstream[rows], triton
            )
            if x_grad:
                add_matmul_(dx[rows], logits, matrix, beta=int(columns.start > 0))
            if weight_grad:
                adds = rows.start > 0 or main_grad is not None
                add_matmul_(total, logits.t(), x[rows], beta=int(adds))
        if weight_grad and not rounds_once:
            target[columns] = total
    return dx, dweight


class _LogProbCall(NamedTuple):
    spec: _LogProbSpec
    group: Group
    wire: Wire
    dtype: torch.dtype  # of the matmuls
    main_grad: Tensor | None


class _LinearLogProbs(torch.autograd.Function):
    """Saves only this rank's tokens, which backward gathers again. Ignored labels are -1."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, call: _LogProbCall
    ) -> tuple[Tensor, Tensor]:
        ctx.call, ctx.x, ctx.weight = call, describe(x), describe(weight)
        temperature = call.spec.temperature
        rows = call.wire.gather(cast(x, call.dtype)).wait().reshape(-1, x.shape[-1])
        stats = _local_stats(call.spec, rows, unwrap(weight), labels.view(-1))
        if call.group.size > 1:
            by_rank = comm.all_gather(stats[None], call.group).wait()
            stats = log_probs.merge_stats(by_rank, temperature)
        ctx.save_for_backward(x, weight, labels, stats)
        of_labels, entropy = log_probs.log_probs_and_entropy(
            stats.view(*labels.shape, 4), temperature
        )
        counted = labels >= 0
        return of_labels.where(counted, 0), entropy.where(counted, 0)

    @staticmethod
    def backward(ctx: Any, dlog_probs: Any, dentropy: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_log_probs")
        x, weight, labels, stats = ctx.saved_tensors
        call = ctx.call
        upstream = torch.stack([dlog_probs.reshape(-1), dentropy.reshape(-1)], 1)
        check_replicated("the gradient of log_probs and entropy", upstream, call.group)
        whole = call.wire.gather(cast(x, call.dtype)).wait()
        rows = whole.reshape(-1, x.shape[-1])
        partial_dx, own_dweight = _gradients(
            call.spec, rows, unwrap(weight), call.main_grad, labels.view(-1), stats, upstream
        )
        dx = dweight = None
        if call.spec.x_grad:
            partial_dx = cast(partial_dx, call.dtype).view(whole.shape)
            dx = as_gradient(call.wire.reduce(partial_dx).wait(), ctx.x)
        if call.spec.weight_grad and call.main_grad is None:
            dweight = as_gradient(own_dweight, ctx.weight)
        return without_grads_after((dx, dweight), ctx)


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    tp_group: TPGroup = None,
    sequence_parallel: bool = True,
    seq_dim: int = 0,
    vocab_size: int | None = None,
    unpadded_vocab_size: int | None = None,
    ignore_index: int = IGNORE_INDEX,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability and the entropy of `softmax(x @ weight.T / temperature)`.

    Both are float32, have the shape of `labels`, and are the same on every rank. Every rank must
    compute the same loss from them. Where a label is ignored, both are 0 and pass no gradient on.

    Rows of `weight` from the id `unpadded_vocab_size` on are padding, with no probability and a
    gradient of zero, and `vocab_size` counts them. `linear_cross_entropy` describes `x`, `weight`,
    `labels` and `vocab_size`.
    """
    checks.check_flags(sequence_parallel=sequence_parallel)
    group = as_group(tp_group)
    options = HeadOptions(group, sequence_parallel, seq_dim, vocab_size, ignore_index, backend)
    return log_probs_of_head(x, weight, labels, options, temperature, unpadded_vocab_size)


def check_temperature(temperature: float) -> None:
    checks.check_number("temperature", temperature, 0)
    if not temperature:
        raise ValueError("temperature must be above 0, got 0")


def log_probs_of_head(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    options: HeadOptions,
    temperature: float = 1.0,
    unpadded_vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `linear_log_probs`, with the further `options` that a model uses."""
    check_temperature(temperature)
    size, first_id = check_head(x, weight, labels, options)
    if unpadded_vocab_size is not None:
        checks.check_integer("unpadded_vocab_size", unpadded_vocab_size)
        if unpadded_vocab_size > size:
            raise ValueError(
                f"unpadded_vocab_size={unpadded_vocab_size} is more than the {size} rows of weight"
            )
        size = unpadded_vocab_size
    if not options.labels_are_checked:
        checks.check_id_range("labels", labels, size, options.ignore_index)

    weight = in_input_pass(operand(weight))
    spec = _LogProbSpec(
        first_id=first_id,
        used_rows=min(unwrap(weight).shape[0], max(size - first_id, 0)),
        temperature=float(temperature),
        triton=uses_triton(x, options.backend),
        x_grad=x.requires_grad,
        weight_grad=weight.requires_grad,
    )
    wire = choose_wire(options.group, options.sequence_parallel, options.seq_dim, overlap=False)
    call = _LogProbCall(spec, options.group, wire, matmul_dtype(x, weight), options.main_grad)
    labels = labels.long()
    labels = labels.masked_fill(labels == options.ignore_index, -1).contiguous()
    return _LinearLogProbs.apply(x, weight, labels, call)
