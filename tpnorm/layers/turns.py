"""Two halves of a batch take turns, so that one communicates under the other's matmuls.

A sublayer *opens* with its column-parallel linear and attention, and *closes* with its row-parallel
linear. A half *crosses* a boundary by waiting for its reduce-scatter, running the norm, and
starting its all-gather. Each half crosses in the middle of the other's sublayer:

    compute   open A   cross B   close A   open B   cross A   close B   open A ...
    wire      reduce B           gather B  reduce A           gather A  reduce B

`tpnorm.fused.deferred` explains why backward takes the same turns in reverse.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from tpnorm.fused.activation import Activation
from tpnorm.fused.deferred import DeferredWire, Reducing, finish_reduce, start_gather
from tpnorm.fused.halves import Cut, RecomputeHalf
from tpnorm.fused.relay import Relay, wgrad_ticket
from tpnorm.fused.wgrad_stream import WgradStream
from tpnorm.layers.attention import ParallelAttention
from tpnorm.layers.norm import AddNorm
from tpnorm.layers.schedule import Step
from tpnorm.ops.dropout import draw_seed
from tpnorm.ops.norm.arguments import SeedSource
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.torch_internals import parameter_slots, writable


class _Block(NamedTuple):
    """A step, with what the halves share of it."""

    norm: AddNorm
    sublayer: Any
    layout: TokenLayout | None
    seed: SeedSource
    relays: tuple[Relay, Relay]  # of the opening and the closing linear


def _prepare(step: Step, x: Tensor, wgrads: WgradStream) -> _Block:
    block: Any = step.block
    norm, sublayer, layout = block.add_norm, block.sublayer, None
    norm._check_width(x)
    if isinstance(sublayer, ParallelAttention):
        layout = sublayer._layout(Activation(x), **step.options)
    # One draw for both halves, when the first needs it, as in the plain schedule.
    seed = functools.cache(functools.partial(draw_seed, x))
    drops = norm.training and norm.dropout_p
    relays = Relay(wgrads), Relay(wgrads)
    return _Block(norm, sublayer, layout, seed if drops else None, relays)


def _weights_for_background(block: _Block) -> dict[Relay, Tensor]:
    """Stored ones only: a computed weight may be random, and must not be drawn before its turn."""
    weights = {}
    for relay, linear in zip(block.relays, block.sublayer._linears(), strict=True):
        if "weight" in parameter_slots(linear) and not linear.fp8:
            weights[relay] = linear.weight
    return weights


class _Half:
    """One half on its way through the blocks."""

    def __init__(self, cut: Cut, index: int, x: Tensor, residual: Tensor | None) -> None:
        self.cut, self.index = cut, index
        self.x: Any = x  # then an Activation after `cross`, and Reducing after `close`
        self.residual = residual
        self.wires: tuple[DeferredWire, ...] = ()  # of the opening and the closing linear
        self.wgrad_ticket: Tensor | None = None

    def _take(self) -> Any:
        """So that the value is freed as soon as the next phase has used it."""
        x, self.x = self.x, None
        return x

    def _arrive(self) -> tuple[Tensor, Tensor | None]:
        x = self._take()
        if isinstance(x, Reducing):
            return finish_reduce(x.placeholder, self.wgrad_ticket, *self.wires), x.bias
        return x, None

    def cross(self, block: _Block) -> None:
        x, x_bias = self._arrive()
        opening, closing = block.sublayer._linears()
        self.wires = opening._deferred_wire(), closing._deferred_wire()
        self.wires[0].relay, self.wires[1].relay = block.relays
        rows = self.cut.mask_rows[self.index]
        y, self.residual = block.norm._norm_half(
            x, self.residual, x_bias, rows, block.seed, to_fp8=opening._wire.carries_fp8
        )
        if self.index == 0:  # the first in forward, so the last in backward
            self.wgrad_ticket = wgrad_ticket(_weights_for_background(block), beside=x)
        payload = y.tensor.detach() if y.in_fp8 is None else y.in_fp8.rows.view(torch.uint8)
        self.x = y._replace(
            tensor=start_gather(y.tensor, payload, self.wires[0]), wire=self.wires[0]
        )

    def open(self, block: _Block) -> Any:
        return block.sublayer._open(self._take())

    def close(self, block: _Block, inner: Any) -> None:
        self.x = block.sublayer._close(inner, wire=self.wires[1])

    def finish(self) -> None:
        x, bias = self._arrive()
        self.x = x if bias is None else writable(x).add_(bias)


def _open_and_attend(half: _Half, block: _Block) -> Any:
    inner = half.open(block)
    if not isinstance(block.sublayer, ParallelAttention):
        return inner
    layout = None if block.layout is None else block.layout._of_rows(half.cut.span(half.index))
    return Activation(block.sublayer._mix(inner, layout))


def _go_on(half: _Half, block: _Block | None) -> None:
    if block is None:
        half.finish()
    else:
        half.cross(block)


def _apart(a: _Half, b: _Half, block: _Block, following: _Block | None) -> None:
    inner = _open_and_attend(a, block)
    b.cross(block)
    a.close(block, inner)
    del inner
    inner = _open_and_attend(b, block)
    _go_on(a, following)
    b.close(block, inner)


def _attending_together(a: _Half, b: _Half, block: _Block, following: _Block | None) -> None:
    """Halves of one sequence meet for attention, so only its linears hide any of the wire."""
    cut, packed = a.cut, [a.open(block)]
    b.cross(block)
    packed = [cut.join_gathered([*packed, b.open(block)])]
    attended = block.sublayer._mix(packed.pop(), block.layout)
    for_a, for_b = [
        Activation(half, RecomputeHalf(cut, index), sources=(attended,))
        for index, half in enumerate(cut.split_gathered(attended))
    ]
    a.close(block, for_a)
    _go_on(a, following)
    b.close(block, for_b)


@parametrize.cached()  # a computed weight may be random, and both halves must get the same one
def take_turns(
    steps: Sequence[Step], cut: Cut, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """This rank's tokens through `PreNorm`s of tpnorm's own, of which nobody watches any part."""
    wgrads = WgradStream()
    blocks = [_prepare(step, x, wgrads) for step in steps]
    residuals = [None, None] if residual is None else cut.split(residual)
    a, b = [_Half(cut, index, half, residuals[index]) for index, half in enumerate(cut.split(x))]
    del residuals
    try:
        a.cross(blocks[0])
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            if isinstance(block.sublayer, ParallelAttention) and not cut.keeps_sequences_whole:
                _attending_together(a, b, block, following)
            else:
                _apart(a, b, block, following)
        b.finish()
    finally:
        for wire in (*a.wires, *b.wires):
            wire.abandon()
    assert a.residual is not None and b.residual is not None
    return cut.join([a.x, b.x]), cut.join([a.residual, b.residual])
