"""Self-attention with its heads split over the ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.layers.base import ParallelModule, check_options
from tpnorm.layers.linear import (
    ColumnParallelLinear,
    LinearOptions,
    RowParallelLinear,
    placement_of,
)
from tpnorm.layers.masks import TokenLayout, check_tokens
from tpnorm.layers.norm import RMSNorm
from tpnorm.layers.recipe import Recipe
from tpnorm.layers.rope import rope_frequencies
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.rotary import split_heads
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.layout import Packing


def group_sizes(num_heads: int, num_kv_heads: int, head_dim: int) -> list[int]:
    """The group sizes that can split these heads."""
    return [
        size
        for size in range(1, num_heads + 1)
        if num_kv_heads % size == 0
        or (
            size % num_kv_heads == 0
            and num_heads % size == 0
            and num_kv_heads * head_dim % size == 0
        )
    ]


class ParallelAttention(ParallelModule):
    """Grouped-query attention through torch's SDPA, with packed QKV and RoPE.

    `[s / tp, b, hidden]` in and out (`[tokens, hidden]` is one sequence), with the collectives of
    `SwiGLUMLP`. Ranks that share a KV head each hold a part of its weights, and exchange their
    columns of QKV.

    Args:
        head_dim: by default `hidden_size / num_heads`.
        qkv_bias, out_bias: biases on the two projections.
        qk_norm: an RMSNorm with `qk_norm_eps` on each query and key head, before RoPE.
        rope_theta: RoPE's base, or None for no RoPE. `rope_scaling` is as in Hugging Face configs.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        qk_norm_eps: float = 1e-6,
        rope_theta: float | None = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        causal: bool = True,
        backend: Backend = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(*placement_of(options))
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        checks.check_flags(qkv_bias=qkv_bias, out_bias=out_bias, qk_norm=qk_norm, causal=causal)
        if rope_theta is None and rope_scaling is not None:
            raise ValueError("rope_scaling needs RoPE, which rope_theta=None turns off")
        checks.check_integer("hidden_size", hidden_size)
        checks.check_integer("num_heads", num_heads)
        checks.check_integer("num_kv_heads", num_kv_heads)
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"hidden_size={hidden_size} is not divisible by num_heads={num_heads}")
        head_dim = hidden_size // num_heads if head_dim is None else head_dim
        checks.check_integer("head_dim", head_dim)
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, got {head_dim}")
        if num_heads % num_kv_heads:
            raise ValueError(
                f"num_heads={num_heads} is not divisible by num_kv_heads={num_kv_heads}"
            )
        ranks, sizes = self._group.size, group_sizes(num_heads, num_kv_heads, head_dim)
        if ranks not in sizes:
            raise ValueError(
                f"num_heads={num_heads} with num_kv_heads={num_kv_heads} cannot be split over the "
                f"{ranks} ranks of tp_group; the group sizes that work are {sizes}"
            )
        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, num_kv_heads
        self.head_dim, self.causal, self.backend = head_dim, causal, check_backend(backend)
        self._sharers = max(1, ranks // num_kv_heads)  # ranks to a KV head
        self._counts = (num_heads // ranks, *[max(1, num_kv_heads // ranks)] * 2)
        # No buffer: `to(bfloat16)` would round it, and `to_empty` would lose it.
        self._frequencies = (
            None if rope_theta is None else rope_frequencies(head_dim, rope_theta, rope_scaling)
        )

        parts = (num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim)
        self.qkv = ColumnParallelLinear(
            hidden_size, sum(parts), qkv_bias, parts=Packing(parts, num_kv_heads), **options
        )
        self.q_norm = self.k_norm = None
        if qk_norm:
            placement = self._placement(options.get("device"), options.get("dtype"))
            self.q_norm, self.k_norm = (
                RMSNorm(head_dim, qk_norm_eps, reduce_grad=True, backend=backend, **placement)
                for _ in range(2)
            )
        self.out = RowParallelLinear(parts[0], hidden_size, out_bias, **options)
        self._move_frequencies(self.qkv.weight)

    def _move_frequencies(self, beside: Tensor) -> None:
        frequencies = self._frequencies
        if frequencies is not None and frequencies.device != beside.device and not beside.is_meta:
            with torch.inference_mode(False):
                self._frequencies = frequencies.to(beside.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._move_frequencies(self.qkv.weight)
        return self

    def _own_heads(self, columns: Tensor) -> Tensor:
        """This rank's query heads and their KV head, from the ranks that share that head."""
        sharers = self._sharers
        pieces = collective(
            columns.expand(sharers, *columns.shape), self._group, 0, *["exchange"] * 2
        )
        whole = torch.cat(pieces.unbind(), -1)
        *queries, kv = whole.split(
            [self._counts[0] * self.head_dim] * sharers + [2 * self.head_dim], -1
        )
        return torch.cat([queries[self._group.rank % sharers], kv], -1)

    def _as_tokens(self, heads: Tensor) -> Tensor:
        """`[b, heads, s, d]` -> `[s, b, heads, d]`, or batch first."""
        return heads.transpose(1, 2) if self.seq_dim else heads.permute(2, 0, 1, 3)

    def _heads(self, packed: Tensor, positions: Tensor | None) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            self._move_frequencies(packed)  # FSDP2 moves weights without telling their module
        frequencies = None if self._frequencies is None else self._frequencies.to(packed.device)
        how = (self.seq_dim, uses_triton(packed, self.backend))
        if self.q_norm is None or self.k_norm is None:
            return split_heads(packed, frequencies, positions, self._counts, *how)
        q, k, v = split_heads(packed, None, None, self._counts, *how)
        q, k = (
            split_heads(
                norm(self._as_tokens(x)).flatten(2), frequencies, positions, (x.shape[1],), *how
            )[0]
            for norm, x in ((self.q_norm, q), (self.k_norm, k))
        )
        return q, k, v

    def _token_layout(
        self, x: Tensor, mask: Tensor | None, positions: Tensor | None
    ) -> TokenLayout:
        length = x.shape[self.seq_dim] * (self._group.size if self.sequence_parallel else 1)
        batch = x.shape[1 - self.seq_dim]
        tokens = TokenLayout(*check_tokens(mask, positions, batch, length, x.device))
        tokens.drop_idle_masks()
        tokens.build_bias(self.causal, x.dtype)
        return tokens

    def forward(
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        _tokens: TokenLayout | None = None,
        _recipe: Recipe | None = None,
    ) -> Tensor:
        """`attention_mask` (0 for padding) and `position_ids` are `[b, s]`, whole on every rank.

        Positions that restart mark packed documents, which do not attend to each other.
        """
        ndim = len(checks.check_input("x", x))
        if ndim != 3 and (ndim != 2 or self.seq_dim):
            layout = "[b, s, hidden]" if self.seq_dim else "[s, b, hidden] or [tokens, hidden]"
            raise ValueError(f"x must be {layout}, got shape {tuple(x.shape)}")
        if attention_mask is not None or position_ids is not None:
            _tokens = self._token_layout(
                x if ndim == 3 else x[:, None], attention_mask, position_ids
            )
        positions, bias = (None, None) if _tokens is None else (_tokens.positions, _tokens.bias)

        packed = self.qkv(x, _recipe=_recipe)
        if self._sharers > 1:
            packed = self._own_heads(packed)
        q, k, v = self._heads(packed if ndim == 3 else packed[:, None], positions)
        repeats = self._counts[0] // self._counts[1]
        if repeats > 1 and q.is_cuda and (bias is not None or q.dtype is torch.float32):
            # The kernel for these cases has no grouped queries, and SDPA would form all scores.
            k, v, repeats = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1), 1
        attended = F.scaled_dot_product_attention(
            q, k, v, None if bias is None else bias.to(q.dtype),
            is_causal=self.causal and bias is None, enable_gqa=repeats > 1,
        )  # fmt: skip
        return self.out(self._as_tokens(attended).flatten(ndim - 1))
