"""QK norm: on each head, where attention fuses it with RoPE, or over all heads as in OLMo 2."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.split_norm import split_norm
from tpnorm.layers.base import is_plain
from tpnorm.layers.norm import RMSNorm
from tpnorm.ops.backend import Backend, compute_dtype
from tpnorm.parallel.reduction import stand_ins


def can_fuse(q_norm: Any, k_norm: Any, head_dim: int, backend: Backend) -> bool:
    """Whether both are RMSNorms with no hook, and with only the options that the kernel has."""
    for norm in (q_norm, k_norm):
        if not is_plain(norm, RMSNorm) or (norm.hidden_size, norm.backend) != (head_dim, backend):
            return False
        has_only_a_weight = norm.elementwise_affine and norm.bias is None
        if not has_only_a_weight or norm.shard_features or norm.round_before_weight:
            return False
    alike = (q_norm.eps, q_norm.zero_centered) == (k_norm.eps, k_norm.zero_centered)
    return alike and q_norm.out_dtype is None and k_norm.out_dtype is None


def local_weight(norm: Any) -> Tensor:
    """Return the weight to compute with, whose gradient backward sums over the ranks."""
    return stand_ins(norm._sharding, {"weight": norm.weight})["weight"]


class AcrossHeadsNorm(RMSNorm):
    """`[..., this rank's heads * head_dim]` in and out.

    It is `RMSNorm(shard_features=True)` for heads that no even cut describes, since several ranks
    may have the same KV head. So the weight is replicated, and backward sums its gradient.
    """

    def __init__(
        self, heads_by_rank: Sequence[Sequence[int]], head_dim: int, **options: Any
    ) -> None:
        copies = Counter(head for heads in heads_by_rank for head in heads)
        super().__init__(len(copies) * head_dim, reduce_grad=True, **options)
        self._heads, self._head_dim = list(heads_by_rank[self._group.rank]), head_dim
        self._copies = [copies[head] for head in self._heads]

    def _own_part(self, weight: Tensor) -> Tensor:
        heads, by_head = self._heads, weight.view(-1, self._head_dim)
        if heads[-1] - heads[0] + 1 == len(heads) == len(set(heads)):
            return by_head[heads[0] : heads[-1] + 1].flatten()
        return torch.cat([by_head[head] for head in heads])

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        weight = self._own_part(local_weight(self))
        share = None
        if max(self._copies) > 1:
            dtype, shape = compute_dtype(x.dtype), (self._head_dim,)
            share = torch.cat([x.new_full(shape, 1 / count, dtype=dtype) for count in self._copies])
        return split_norm(
            x, weight, None, self._options(), width=self.hidden_size, group=self._group, share=share
        )
