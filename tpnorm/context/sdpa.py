"""Attention of one stripe to all stripes of a row with no mask, on the kernel that SDPA would use.

Under a causal mask, query i of one stripe attends to keys 0 to i of a stripe of the same or a lower
rank, and to keys 0 to i - 1 of any other. So each pair of stripes is plain causal attention, in the
second case with the queries shifted by one. The pairs' outputs merge by their log-sum-exps.

The kernel always gets one shape and one memory layout, so cuDNN makes one plan. Tensors here are
`[tokens, batch, heads, head_dim]`, and `keys_values` is `[rank, key or value, ...]` of those.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tpnorm.ops.backend import compute_dtype
from tpnorm.torch_internals import SdpaKernel

_LN_2 = math.log(2)


def as_tokens(heads: Tensor) -> Tensor:
    """Return `[batch, heads, tokens, ...]` as a contiguous `[tokens, batch, heads, ...]`."""
    tokens = heads.movedim(2, 0)
    return tokens.reshape(-1).view(tokens.shape)  # unlike `contiguous`, this resets every stride


def as_heads(tokens: Tensor) -> Tensor:
    """View `[tokens, batch, heads, ...]` as `[batch, heads, tokens, ...]`."""
    return tokens.movedim(0, 2)


def _shifted(tokens: Tensor) -> Tensor:
    """Drop the first token, and append one of zeros, which passes on no gradient."""
    return torch.cat([tokens[1:], torch.zeros_like(tokens[:1])])


class StripedSdpa(NamedTuple):
    """Forward and backward for the stripe of `rank`. The log-sum-exp is to base 2, as varlen's."""

    kernel: SdpaKernel
    rank: int
    causal: bool
    scale: float

    def _is_shifted(self, source: int) -> bool:
        return self.causal and source > self.rank

    def forward(self, q: Tensor, keys_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, both in float32 or wider."""
        out = torch.zeros_like(q, dtype=compute_dtype(q.dtype))
        lse = out.new_full(q.shape[:3], -math.inf)
        shifted_q = _shifted(q)
        for source, (k, v) in enumerate(keys_values):
            shift = int(self._is_shifted(source))
            queries, keys, values = map(as_heads, (shifted_q if shift else q, k, v))
            results = self.kernel.forward(queries, keys, values, self.causal, self.scale)
            part, part_lse = (x.movedim(2, 0)[: len(q) - shift] for x in results)
            share = torch.sigmoid(part_lse - lse[shift:])[..., None]
            out[shift:].mul_(1 - share).addcmul_(part, share)
            lse[shift:] = torch.logaddexp(lse[shift:], part_lse)
        return out, lse / _LN_2

    def backward(
        self, dout: Tensor, q: Tensor, keys_values: Tensor, out: Tensor, lse: Tensor
    ) -> Tensor:
        """Return dq, and overwrite `keys_values` with this rank's terms of their gradient."""
        dq = torch.zeros_like(q, dtype=compute_dtype(q.dtype))
        of_queries, shift = [dout, q, out, lse * _LN_2], 0
        for source, (k, v) in enumerate(keys_values):
            if self._is_shifted(source) and not shift:
                of_queries, shift = [_shifted(x) for x in of_queries], 1
            dout, q, out, lse = map(as_heads, of_queries)
            part, dk, dv = self.kernel.backward(
                dout, q, as_heads(k), as_heads(v), out, lse, self.causal, self.scale
            )
            dq[shift:] += part.movedim(2, 0)[: len(dq) - shift]
            as_heads(k).copy_(dk)
            as_heads(v).copy_(dv)
        return dq
