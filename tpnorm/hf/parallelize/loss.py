"""transformers' loss for causal language models, on logits that are split by vocabulary.

The model's own code has scaled or capped the logits by then, each rank its own columns.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.hf.parallelize.split_tensor import is_split, own_part
from tpnorm.kernels.spec import LossTerms
from tpnorm.ops import checks
from tpnorm.ops.backend import refuse_double_backward, uses_triton
from tpnorm.ops.cross_entropy.api import logit_grad_, logit_stats
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.guard import check_replicated


class _SummedCrossEntropy(torch.autograd.Function):
    """Takes this rank's columns of the logits, and labels that count from its first column."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, counted: Tensor, group: Group) -> Tensor:
        logits, ctx.triton = logits.contiguous(), uses_triton(logits, None)
        by_rank = comm.all_gather(logit_stats(logits, labels, ctx.triton)[None], group).wait()
        stats = torch.cat([by_rank[..., :1].logsumexp(0), by_rank[..., 1:].sum(0)], 1)
        ctx.save_for_backward(logits, labels, counted, stats)
        return (stats[:, 0] - stats[:, 1]).where(counted != 0, 0).sum()

    @staticmethod
    def backward(ctx: Any, dloss: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("the vocabulary-parallel loss")
        logits, labels, counted, stats = ctx.saved_tensors
        # In float16, small probabilities would vanish before the loss scale could save them.
        wide = torch.float32 if logits.dtype is torch.float16 else logits.dtype
        dlogits = logits.to(wide, copy=True)
        terms = LossTerms(label=1.0, uniform=0.0, z_loss=0.0)
        logit_grad_(dlogits, labels, counted, stats, terms, ctx.triton)
        return dlogits.mul_(dloss.reshape(1)), None, None, None


def causal_lm_loss(
    original: Callable[..., Tensor],
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Return what `original`, transformers' `ForCausalLMLoss`, does, but gather no logits."""
    split = logits.contents.split if is_split(logits) else None
    if split is None or split.dim != 1 or split.shape[1] != vocab_size:
        return original(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    labels, group = shift_labels.reshape(-1).to(logits.device), split.group
    checks.check_ids("labels", labels, logits.device)
    if len(labels) != split.shape[0]:
        raise ValueError(
            f"there are {len(labels)} labels for the logits of {split.shape[0]} tokens"
        )
    check_replicated("labels", labels, group)
    checks.check_id_range("labels", labels, vocab_size, ignore_index)
    counted, own_labels = (
        (labels != ignore_index).long(),
        labels.long() - sum(split.sizes[: group.rank]),
    )
    total = _SummedCrossEntropy.apply(own_part(logits, split), own_labels, counted, group)
    logits.contents.may_leave_model = total.requires_grad
    if num_items_in_batch is None:
        return total / counted.sum()
    return total / torch.as_tensor(num_items_in_batch).to(total.device)
