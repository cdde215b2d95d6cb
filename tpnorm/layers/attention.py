"""Self-attention with its heads split over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from tpnorm.context.api import context_parallel
from tpnorm.context.attention import StripeCore
from tpnorm.context.replicas import Replicas
from tpnorm.kernels.spec import QKNormInputs, QKNormSpec
from tpnorm.layers.base import ParallelModule, check_options
from tpnorm.layers.linear import (
    ColumnParallelLinear,
    LinearOptions,
    RowParallelLinear,
    output_is_in_parts,
    placement_of,
)
from tpnorm.layers.norm import RMSNorm
from tpnorm.layers.qk_norm import AcrossHeadsNorm, can_fuse, local_weight
from tpnorm.layers.sublayer import Sublayer, check_sequences
from tpnorm.layers.uneven import UnevenColumnLinear, UnevenRowLinear, padded
from tpnorm.ops import checks
from tpnorm.ops.attention.api import attend
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.fp8.formats import check_fp8_width
from tpnorm.ops.qk_norm.api import split_normed_heads
from tpnorm.ops.rotary.api import split_heads
from tpnorm.ops.rotary.frequencies import Rope, rope_frequencies
from tpnorm.ops.token_layout import TokenLayout, check_window
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.group import Group, TPGroup
from tpnorm.parallel.heads import Heads
from tpnorm.parallel.layout import Packing
from tpnorm.parallel.routes import Route, Share
from tpnorm.torch_internals import NoticesConversion


@dataclass(frozen=True)
class _DotProductCore:
    """The default `core`: torch's SDPA, or the variable-length kernel where there is a mask."""

    backend: Backend

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: TokenLayout | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        return attend(q, k, v, layout, causal, uses_triton(v, self.backend), scale)


def check_group_size(name: str, num_heads: int, ranks: int) -> None:
    if ranks > num_heads:
        raise ValueError(
            f"{name}={num_heads} cannot be split over the {ranks} ranks of tp_group: each rank "
            "needs a query head"
        )


def _routes(heads: Heads, group: Group) -> tuple[Route, Route | None]:
    """Return the exchanges from `qkv` to attention, and from there to `out` if one is needed."""
    ranks = range(group.size)

    def of_linear(shard: range) -> Share:
        return Share([shard], padded(len(shard)))

    def of_attention(runs: list[range]) -> Share:
        return Share(runs, sum(map(len, runs)))

    projected = [of_linear(heads.qkv_shard(rank)) for rank in ranks]
    to_heads = Route(projected, [of_attention(heads.qkv_columns(rank)) for rank in ranks], group)
    attended = [of_attention([heads.output_columns(rank)]) for rank in ranks]
    taken = [of_linear(heads.output_shard(rank)) for rank in ranks]
    return to_heads, None if attended == taken else Route(attended, taken, group)


def _make_rope(
    head_dim: int, rotary_dim: int | None, theta: float | None, scaling: Mapping[str, Any] | None
) -> Rope | None:
    if theta is None:
        for name, value in (("rope_scaling", scaling), ("rotary_dim", rotary_dim)):
            if value is not None:
                raise ValueError(f"{name} needs RoPE, which rope_theta=None turns off")
        return None
    rotary_dim = head_dim if rotary_dim is None else rotary_dim
    checks.check_integer("rotary_dim", rotary_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ValueError(
            f"rotary_dim must be even and at most head_dim={head_dim}, got {rotary_dim}"
        )
    return rope_frequencies(rotary_dim, theta, scaling)


class ParallelAttention(NoticesConversion, Sublayer, ParallelModule):
    """Grouped-query attention with packed QKV and RoPE.

    `[s / tp, b, hidden]` in and out (`[tokens, hidden]` is one sequence), with the collectives of
    `SwiGLUMLP`. The group may have any size up to `num_heads`. If it does not divide the KV heads,
    the ranks also exchange columns of QKV, and of attention's output if they must.

    The children `qkv` and `out` may be hooked, or replaced by any module with their shapes. The
    output of `qkv` has, for each KV head in turn, its query heads, its key and its value.

    The attribute `core` computes attention from the rotated heads, and may be replaced by any
    function or module that is called as `core(q, k, v, *, layout, causal, scale)`. Its arguments
    and its result are `[b, this rank's heads, s, head_dim]`, and `scale` is None by default.

    Args:
        head_dim: by default `hidden_size / num_heads`.
        qkv_bias, out_bias: biases on the two projections.
        qk_norm: an RMSNorm with `qk_norm_eps` on each query and key head, before RoPE.
        qk_norm_across_heads: those norms take all heads as one vector, as in OLMo 2.
        qk_norm_zero_centered: those norms multiply by `1 + weight`, as in Gemma 3.
        rope_theta: RoPE's base, or None for no RoPE.
        rope_scaling: as in Hugging Face configs: linear, llama3, yarn or longrope. It must hold
            what transformers takes from elsewhere in the config, which `settle_scaling` fills in.
            LongRoPE switches on the batch's largest position: if you pad the sequences to fill the
            shards, pass `length`, or a `TokenLayout` with `unpadded_length`.
        rotary_dim: RoPE turns this many leading features of each head; by default all.
        scale: multiplies the scores; by default `head_dim ** -0.5`.
        sliding_window: how many tokens each one attends to, itself included. It needs `causal`. If
            a `token_layout` has a window too, the narrower one holds.
        cp_group: the ranks that split each row's tokens too. x is then this rank's part of the
            stripe that `scatter_context` gives, and masks and positions are still whole.
    """

    qkv: nn.Module
    out: nn.Module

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
        qk_norm_across_heads: bool = False,
        qk_norm_zero_centered: bool = False,
        rope_theta: float | None = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rotary_dim: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        sliding_window: int | None = None,
        backend: Backend = None,
        cp_group: TPGroup = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(*placement_of(options))
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        checks.check_flags(qkv_bias=qkv_bias, out_bias=out_bias, qk_norm=qk_norm, causal=causal)
        for name, flag in (
            ("qk_norm_across_heads", qk_norm_across_heads),
            ("qk_norm_zero_centered", qk_norm_zero_centered),
        ):
            checks.check_flags(**{name: flag})
            if flag and not qk_norm:
                raise ValueError(f"{name}=True needs qk_norm=True")
        if scale is not None:
            checks.check_number("scale", scale, 1e-30)
        check_window(sliding_window, causal)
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
        check_group_size("num_heads", num_heads, self._group.size)
        self.hidden_size, self.num_heads, self.num_kv_heads = hidden_size, num_heads, num_kv_heads
        self.head_dim, self.causal, self.backend = head_dim, causal, check_backend(backend)
        self.scale, self.sliding_window = None if scale is None else float(scale), sliding_window
        self.qk_norm_across_heads = qk_norm_across_heads
        # No buffer: `to(bfloat16)` would round it, and `to_empty` would lose it.
        self._rope = _make_rope(head_dim, rotary_dim, rope_theta, rope_scaling)

        heads, rank = Heads(num_heads, num_kv_heads, head_dim, self._group.size), self._group.rank
        own_kv = len(heads.kv(rank))
        self._counts = (len(heads.queries(rank)), own_kv, own_kv)  # this rank's q, k and v heads
        self._ranks_per_kv_head = 1
        self._to_heads: Route | None = None
        self._from_heads: Route | None = None
        if heads.split_evenly:
            self._ranks_per_kv_head = max(1, heads.ranks // num_kv_heads)
        else:
            self._to_heads, self._from_heads = _routes(heads, self._group)
        self.qkv, out = self._projections(heads, qkv_bias, out_bias, backend=backend, **options)
        self.core: Callable[..., Tensor] = _DotProductCore(self.backend)
        self.q_norm: Any = None
        self.k_norm: Any = None
        if qk_norm:
            of_norms = self._placement(options.get("device"), options.get("dtype"))
            of_norms.update(eps=qk_norm_eps, zero_centered=qk_norm_zero_centered, backend=backend)
            self.q_norm, self.k_norm = self._qk_norms(heads, of_norms)
        self.out = out  # last, so that the parameters are in the order in which they are used
        self._converted()
        context_parallel(self, cp_group)

    def _attend_across(self, weights: Replicas, is_first: bool) -> None:
        """For `context_parallel`: take the core that gathers its group's keys and values."""
        self._check_core((_DotProductCore, StripeCore))
        self.core = StripeCore(weights, is_first, self.backend)

    def _check_core(self, known: type | tuple[type, ...]) -> None:
        if not isinstance(self.core, known):
            raise ValueError(
                "with a cp_group, core cannot be replaced: another would see only this rank's keys"
            )

    def _projections(
        self, heads: Heads, qkv_bias: bool, out_bias: bool, **options: Any
    ) -> tuple[nn.Module, nn.Module]:
        hidden, rank = self.hidden_size, self._group.rank
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        if options.get("fp8"):
            ranks = heads.ranks if heads.split_evenly else 1
            check_fp8_width("hidden_size", hidden, 1)
            check_fp8_width("num_heads * head_dim", queries, ranks)
            check_fp8_width("(num_heads + 2 * num_kv_heads) * head_dim", queries + 2 * keys, ranks)
        packing = Packing((queries, keys, keys), self.num_kv_heads)
        qkv, out = (hidden, queries + 2 * keys, qkv_bias), (queries, hidden, out_bias)
        if heads.split_evenly:
            return (
                ColumnParallelLinear(*qkv, parts=packing, **options),
                RowParallelLinear(*out, **options),
            )
        qkv_width, out_width = len(heads.qkv_shard(rank)), len(heads.output_shard(rank))
        return (
            UnevenColumnLinear(*qkv, parts=packing, width=padded(qkv_width), **options),
            UnevenRowLinear(*out, width=padded(out_width), **options),
        )

    def _qk_norms(self, heads: Heads, options: dict[str, Any]) -> list[nn.Module]:
        if not self.qk_norm_across_heads:
            return [RMSNorm(self.head_dim, reduce_grad=True, **options) for _ in range(2)]
        return [
            AcrossHeadsNorm([own(rank) for rank in range(heads.ranks)], self.head_dim, **options)
            for own in (heads.queries, heads.kv)
        ]

    def _move_frequencies(self, beside: Tensor) -> None:
        rope = self._rope
        if rope is not None and rope.frequencies.device != beside.device and not beside.is_meta:
            with torch.inference_mode(False):
                self._rope = rope.to(beside.device)

    def _converted(self) -> None:
        if (parameter := next(self.qkv.parameters(), None)) is not None:
            self._move_frequencies(parameter)

    def _in_stored_order(self, packed: Tensor) -> Tensor:
        """Reorder `[q | k | v]`, from a user's linear with `parts`, to KV head after KV head."""
        if self.num_kv_heads % self._group.size:
            raise ValueError(
                "with fewer KV heads than ranks, or a count that the ranks do not divide, qkv "
                "cannot be replaced by a linear with `parts`: wrap the original one"
            )
        parts = tuple([count * self.head_dim for count in self._counts])
        return Packing(parts, self._counts[1]).interleave(packed, packed.dim() - 1)

    def _own_heads(self, columns: Tensor) -> Tensor:
        """Collect this rank's query heads and their KV head from the ranks that share it."""
        sharers = self._ranks_per_kv_head
        copies = columns.expand(sharers, *columns.shape)
        pieces = collective(copies, self._group, 0, there="exchange", back="exchange")
        whole = torch.cat(pieces.unbind(), -1)
        *queries, kv = whole.split(
            [self._counts[0] * self.head_dim] * sharers + [2 * self.head_dim], -1
        )
        return torch.cat([queries[self._group.rank % sharers], kv], -1)

    def _as_tokens(self, heads: Tensor) -> Tensor:
        """View `[b, heads, s, d]` as `[s, b, heads, d]`, or batch first with `seq_dim=1`."""
        return heads.transpose(1, 2) if self.seq_dim else heads.permute(2, 0, 1, 3)

    def _rope_for(self, packed: Tensor, layout: TokenLayout | None) -> Rope | None:
        """Return RoPE with the frequencies that this batch takes, on its device."""
        rope = self._rope
        if rope is None:
            return None
        if rope.frequencies.device != packed.device:
            if not torch.compiler.is_compiling():
                self._move_frequencies(packed)  # FSDP2 moves weights without telling their module
            rope = rope.to(packed.device)
        frequencies, factor, long_frequencies, long_from = rope
        if long_frequencies is None:
            return rope
        largest = packed.shape[self.seq_dim] - 1 if layout is None else layout.largest_position()
        if isinstance(largest, Tensor):
            return Rope(torch.where(largest >= long_from, long_frequencies, frequencies), factor)
        return Rope(long_frequencies if largest >= long_from else frequencies, factor)

    def _fuses_qk_norm(self) -> bool:
        # Another core may leave q or k unused, and that one's norm must then get no gradient.
        if self.qk_norm_across_heads or not isinstance(self.core, (_DotProductCore, StripeCore)):
            return False
        return can_fuse(self.q_norm, self.k_norm, self.head_dim, self.backend)

    def _heads(self, packed: Tensor, layout: TokenLayout | None) -> Sequence[Tensor]:
        """Split packed QKV into q, k and v, with any QK norm and RoPE applied."""
        rope, triton = self._rope_for(packed, layout), uses_triton(packed, self.backend)
        frequencies, factor = (None, 1.0) if rope is None else rope[:2]
        positions, seq_dim = None if layout is None else layout.positions, self.seq_dim
        q_norm, k_norm, counts = self.q_norm, self.k_norm, self._counts
        if q_norm is None or k_norm is None:
            return split_heads(packed, frequencies, positions, counts, seq_dim, triton, factor)
        if self._fuses_qk_norm():
            spec = QKNormSpec(counts, seq_dim, triton, factor, q_norm.eps, q_norm.zero_centered)
            weights = local_weight(q_norm), local_weight(k_norm)
            return split_normed_heads(spec, packed, QKNormInputs(*weights, frequencies, positions))

        def normed_and_rotated(heads: Tensor, norm: nn.Module) -> Tensor:
            tokens, lone = self._as_tokens(heads), (heads.shape[1],)
            normed = norm(tokens.flatten(2) if self.qk_norm_across_heads else tokens).flatten(2)
            return split_heads(normed, frequencies, positions, lone, seq_dim, triton, factor)[0]

        q, k, v = split_heads(packed, None, None, counts, seq_dim, triton, 1.0)
        return normed_and_rotated(q, q_norm), normed_and_rotated(k, k_norm), v

    def _packed_heads(self, features: Tensor) -> Tensor:
        """Turn the output of `qkv` into the packed QKV of the heads that this rank computes."""
        width, route = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim, self._to_heads
        own = width // self._group.size if route is None else route.start.width
        if check_sequences(features, self.seq_dim)[-1] != own:
            raise ValueError(
                f"qkv must give {own} features on this rank, got {tuple(features.shape)}"
            )
        if output_is_in_parts("qkv", self.qkv, width):
            features = self._in_stored_order(features)
        if route is not None:
            return route(features)
        return self._own_heads(features) if self._ranks_per_kv_head > 1 else features

    def linears(self) -> tuple[Any, Any]:
        return self.qkv, self.out

    def inner(self, features: Tensor, layout: TokenLayout | None) -> Tensor:
        """Attend, from the output of `qkv` to the input of `out`."""
        if self._sharding.cp.size > 1:
            self._check_core(StripeCore)
        packed = self._packed_heads(features)
        ndim = packed.dim()
        q, k, v = self._heads(packed if ndim == 3 else packed[:, None], layout)
        attended = self.core(q, k, v, layout=layout, causal=self.causal, scale=self.scale)
        if attended.shape != q.shape:
            raise ValueError(
                f"core must return [b, heads, s, head_dim] = {tuple(q.shape)}, "
                f"got {tuple(attended.shape)}"
            )
        attended = self._as_tokens(attended).flatten(ndim - 1)
        return attended if self._from_heads is None else self._from_heads(attended)
