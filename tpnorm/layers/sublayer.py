"""The protocol of a sublayer: a column-parallel linear, some work, and a row-parallel linear."""

import sys
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from tpnorm.context.layout import StripeLayout
from tpnorm.fused.activation import Activation, as_activation, call_with
from tpnorm.layers.base import ParallelModule, is_plain
from tpnorm.layers.expert_weights import ExpertsDown, ExpertsGateUp
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.ops import checks
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group
from tpnorm.parallel.pipelining import refuse_cut_sequences
from tpnorm.torch_internals import PIPELINING


class TokenOptions(TypedDict, total=False):
    """The keywords that describe a batch to attention. `TokenLayout` explains each."""

    attention_mask: Tensor | None
    position_ids: Tensor | None
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None
    max_length_q: int | None
    max_length_k: int | None


LAYOUT_KEYWORDS = frozenset(("length", "token_layout", *TokenOptions.__annotations__))


class Sublayer(nn.Module):
    """The base of attention, the MLPs and sublayers of your own: `row(inner(column(x)))`.

    A subclass defines `linears` and `inner`, and leaves `forward` as it is. Since the three steps
    are then known, the norm before it can write FP8 for its first linear, and `Interleaved` can
    run other work between them.

    Attributes:
        mixes_tokens: whether `inner` lets the tokens of a sequence see each other. If not, it may
            be given any of the tokens, and no layout.
        causal, sliding_window: what the layout that `inner` gets is built for.
        token_keywords: the keywords of a call that `token_inputs` takes.
    """

    mixes_tokens = True
    causal = True
    sliding_window: int | None = None
    token_keywords: tuple[str, ...] = ()

    def linears(self) -> tuple[Any, Any]:
        """Return the column-parallel linear that comes first and the row-parallel one."""
        raise NotImplementedError(f"{type(self).__name__} must define linears()")

    def inner(self, features: Any, layout: TokenLayout | None) -> Tensor | Activation:
        """Compute the second linear's input from the first one's output.

        Both have all tokens of some sequences, and this rank's features. It must treat each
        sequence by itself, because interleaving calls it once for each half of the batch.
        `layout` says where their documents and padding lie, and is None if they have neither.
        """
        raise NotImplementedError(f"{type(self).__name__} must define inner()")

    def token_inputs(self, x: Tensor) -> dict[str, Any]:
        """Turn the `token_keywords` of a call on this rank's tokens into those of `run_column`.

        A tensor among the results has something for each token of the whole group, so that
        interleaving can cut it as it cuts the batch.
        """
        return {}

    def run_column(self, x: Activation) -> Any:
        """Run the first linear, and return what `inner` takes.

        Only tpnorm's MLPs override this, to fuse the linear with their activation. The norm may
        have written `x` in FP8 or started its gather, so nothing but the linear can read it.
        """
        column, _ = self.linears()
        return column(x) if is_plain(column, ColumnParallelLinear) else call_with(column, x)

    def forward(
        self,
        x: Tensor | Activation,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        length: int | None = None,
        token_layout: TokenLayout | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Map this rank's tokens, `[s / tp, b, hidden]`, to this rank's tokens.

        `attention_mask` (0 for padding) and `position_ids` are `[b, s]`, whole on every rank.
        Positions that restart mark packed documents, which do not attend to each other. `length`
        is s before `scatter_sequence(..., pad=True)`: no token attends to what lies beyond it.
        `cu_seq_lens_q` and its companions give the documents as transformers' flattening collator
        does. A `token_layout` stands for all these, and several layers can share it.
        """
        if not isinstance(x, Activation):
            x = as_activation(x)
        layout = None
        if self.mixes_tokens:
            if not torch.compiler.is_compiling() and PIPELINING in sys.modules:
                refuse_cut_sequences(x.tensor, _placed(self))
            layout = layout_for(
                self,
                x.tensor,
                length,
                token_layout,
                attention_mask=attention_mask,
                position_ids=position_ids,
                cu_seq_lens_q=cu_seq_lens_q,
                cu_seq_lens_k=cu_seq_lens_k,
                max_length_q=max_length_q,
                max_length_k=max_length_k,
            )
        if unknown := inputs and [name for name in inputs if name not in self.token_keywords]:
            raise TypeError(f"{type(self).__name__} takes no keyword {unknown[0]!r}")
        if self.token_keywords:
            of_batch = {"attention_mask": attention_mask, "length": length}
            options = {**of_batch, "token_layout": token_layout, **inputs}
            inputs = self.token_inputs(x.tensor, **with_keywords_of(self, options))
        if layout is None:
            inner = self.inner(self.run_column(x, **inputs), None)
        else:
            inner = run_inner(self, self.run_column(x, **inputs), layout)
        _, row = self.linears()
        if not isinstance(inner, Activation) or is_plain_row(row):
            return row(inner)
        return call_with(row, inner)


def with_keywords_of(sublayer: Sublayer, options: dict[str, Any]) -> dict[str, Any]:
    """Return those of a call's keywords that the sublayer's `token_inputs` takes."""
    return {name: value for name, value in options.items() if name in sublayer.token_keywords}


def is_plain_column(module: Any) -> bool:
    """Tell whether `module` gathers an `Activation` and multiplies it, unseen by other code."""
    return is_plain(module, ColumnParallelLinear) or is_plain(module, ExpertsGateUp)


def is_plain_row(module: Any) -> bool:
    """Tell whether `module` multiplies an `Activation` and reduces it, unseen by other code."""
    # The experts' `down` can take nothing else, and `MixtureOfExperts` refuses hooks on it.
    return is_plain(module, RowParallelLinear) or isinstance(module, ExpertsDown)


def _column_in(sublayer: Sublayer) -> ColumnParallelLinear:
    """Return the first linear from inside any wrapper. It knows how the tokens are split."""
    for module in sublayer.linears()[0].modules():
        if isinstance(module, ColumnParallelLinear):
            return module
    raise TypeError(f"{type(sublayer).__name__}.linears() must begin with a ColumnParallelLinear")


def _placed(sublayer: Sublayer) -> ParallelModule:
    """Return the module that knows how the sublayer's tokens are split."""
    return sublayer if isinstance(sublayer, ParallelModule) else _column_in(sublayer)


def run_inner(sublayer: Sublayer, features: Any, layout: TokenLayout | None) -> Any:
    """Run `inner` without the tokens that only fill the ranks' shards, and give those zeros."""
    if layout is None:
        return sublayer.inner(features, None)
    seq_dim = _placed(sublayer).seq_dim
    whole = features.shape[seq_dim]
    if whole == layout.length:
        return sublayer.inner(features, layout)
    mixed: Any = sublayer.inner(features.narrow(seq_dim, 0, layout.length), layout)
    return pad_end(mixed, seq_dim, whole)


def layout_for(
    sublayer: Sublayer,
    x: Tensor,
    length: int | None = None,
    token_layout: TokenLayout | None = None,
    **tokens: Unpack[TokenOptions],
) -> TokenLayout | None:
    """Return the layout for a call of `sublayer` on this rank's tokens `x`, if it needs one.

    That is `token_layout` once it is seen to fit, or else one made from the other arguments. With
    a `cp_group`, those describe whole rows, and the result is the layout of this rank's stripe.
    """
    described = length is not None or any([value is not None for value in tokens.values()])
    needs_none = token_layout is None and not described and sublayer.sliding_window is None
    cp = _group_to_stripe_for(sublayer, token_layout)
    needs_none = needs_none and cp is None
    if needs_none and getattr(x, "ndim", None) == 3:
        return None
    placed = _placed(sublayer)
    shape, seq_dim = check_sequences(x, placed.seq_dim), placed.seq_dim
    if needs_none:
        return None
    whole = shape[seq_dim] * (placed._group.size if placed.sequence_parallel else 1)
    whole *= 1 if cp is None else cp.size
    batch = shape[1 - seq_dim] if len(shape) == 3 else 1

    layout = token_layout
    if layout is None:
        layout = TokenLayout(
            batch,
            whole if length is None else length,
            causal=sublayer.causal,
            sliding_window=sublayer.sliding_window,
            device=x.device,
            **tokens,
        )
    elif described:
        raise ValueError(
            "give token_layout, or attention_mask, position_ids, cu_seq_lens_q and length"
        )
    elif not isinstance(layout, TokenLayout):
        raise TypeError(f"token_layout must be a TokenLayout, got {type(layout).__name__}")
    elif (layout.batch, layout.causal) != (batch, sublayer.causal):
        raise ValueError(
            f"token_layout is for batch={layout.batch} and causal={layout.causal}, but this "
            f"call has batch={batch} and causal={sublayer.causal}"
        )
    elif layout.device not in (None, x.device):
        raise ValueError(f"token_layout is on {layout.device}, but the input is on {x.device}")
    if layout.length > whole:
        raise ValueError(f"length is {layout.length}, but the whole sequence has {whole} tokens")
    layout = layout.with_window(sublayer.sliding_window, x.device)
    return layout if cp is None else StripeLayout(layout, cp, x.device)


def _group_to_stripe_for(sublayer: Sublayer, token_layout: TokenLayout | None) -> Group | None:
    """Return the sublayer's `cp_group`, unless it has none or the layout is already a stripe's."""
    cp = sublayer._sharding.cp if isinstance(sublayer, ParallelModule) else None
    is_split = cp is not None and cp.size > 1
    if not isinstance(token_layout, StripeLayout):
        return cp if is_split else None
    if not is_split and sublayer.mixes_tokens:
        raise ValueError(
            f"this {type(sublayer).__name__} has no cp_group, but gets one rank's tokens of a "
            "model that has: call tpnorm.context_parallel on the model after you change its layers"
        )
    return None


def check_sequences(x: Tensor, seq_dim: int) -> torch.Size:
    """Return the shape of `x`, which must be a batch of sequences, or one sequence."""
    shape = checks.check_input("x", x)
    if len(shape) != 3 and (len(shape) != 2 or seq_dim):
        wanted = "[b, s, hidden]" if seq_dim else "[s, b, hidden] or [tokens, hidden]"
        raise ValueError(f"x must be {wanted}, got shape {tuple(shape)}")
    return shape
