"""The order in which two halves of a batch, A and B, go through a stack of `PreNorm`s.

A half goes through a block in three phases:

    norm     wait for the last sublayer's reduce-scatter, run the norm, and start the all-gather
    column   wait for that gather, and run the column-parallel linear and the sublayer's `inner`
    row      run the row-parallel linear, and start its reduce-scatter

Each half runs its norm in the middle of the other's sublayer:

    compute   column A   norm B   row A      column B   norm A   row B      column A ...
    wire      reduce B            gather B   reduce A            gather A   reduce B

`tpnorm.interleave.deferred` explains why backward takes the same turns in reverse.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils import parametrize

from tpnorm.fused.activation import Activation
from tpnorm.interleave.deferred import DeferredLinear, finish_reduce, start_gather
from tpnorm.interleave.halves import Cut, RecomputeHalf
from tpnorm.interleave.shared import SharedByHalves, link_wgrads
from tpnorm.interleave.wgrad_stream import WgradStream
from tpnorm.kernels.spec import Fp8Tensor, NormInputs
from tpnorm.layers.norm import AddNorm
from tpnorm.layers.sublayer import (
    LAYOUT_KEYWORDS,
    Sublayer,
    layout_for,
    run_inner,
    with_keywords_of,
)
from tpnorm.ops.dropout import draw_seed
from tpnorm.ops.norm.arguments import SeedSource
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.torch_internals import writable


class Step(NamedTuple):
    """One call in a stack: `x, residual = block(x, residual, **options)`."""

    block: Any
    options: dict[str, Any]


class _Block(NamedTuple):
    """The modules of one step, and the layout, seed and wgrads that its two halves share."""

    norm: AddNorm
    sublayer: Sublayer
    layout: TokenLayout | None
    inputs: dict[str, Any]  # from the sublayer's `token_inputs`
    seed: SeedSource
    shared: tuple[SharedByHalves, SharedByHalves]  # for the column- and the row-parallel linear


def _prepare(step: Step, x: Tensor, wgrads: WgradStream) -> _Block:
    norm, sublayer = step.block.add_norm, step.block.sublayer
    norm.check_width(x)  # before the cut, so that an error shows the caller's own shape
    own = with_keywords_of(sublayer, step.options)
    inputs, layout = sublayer.token_inputs(x, **own), None
    if sublayer.mixes_tokens:
        of_layout = {name: step.options[name] for name in step.options.keys() & LAYOUT_KEYWORDS}
        layout = layout_for(sublayer, x, **of_layout)
    # Both halves take one seed, which is drawn when the first needs it, as without interleaving.
    seed = functools.cache(functools.partial(draw_seed, x))
    drops = norm.training and norm.dropout_p
    shared = SharedByHalves(wgrads), SharedByHalves(wgrads)
    return _Block(norm, sublayer, layout, inputs, seed if drops else None, shared)


class _Half:
    """One half on its way through the blocks."""

    def __init__(self, cut: Cut, index: int, x: Tensor, residual: Tensor | None) -> None:
        self.cut, self.index, self.residual = cut, index, residual
        self.x: Any = x  # the result of the latest phase
        self.linears: tuple[DeferredLinear, ...] = ()  # of the latest sublayer
        self.wgrad_link: Tensor | None = None

    def _take(self) -> Any:
        """Give up `x`, so that it is freed as soon as the next phase has used it."""
        x, self.x = self.x, None
        return x

    def _finish_sublayer(self) -> tuple[Tensor, Tensor | None]:
        """Return the latest sublayer's output, and the bias that is still to be added to it."""
        if not self.linears:
            return self._take(), None
        row = self.linears[1]
        bias, row.bias = row.bias, None
        return finish_reduce(self._take(), self.wgrad_link, *self.linears), bias

    def norm(self, block: _Block | None) -> None:
        """Run the first phase. After the last block, there is only the reduce to wait for."""
        x, x_bias = self._finish_sublayer()
        if block is None:
            self.x = x if x_bias is None else writable(x).add_(x_bias)
            return
        column, row = block.sublayer.linears()
        self.linears = (
            DeferredLinear(column, block.shared[0], is_row=False),
            DeferredLinear(row, block.shared[1], is_row=True),
        )
        rows = self.cut.mask_rows[self.index]._replace(seed=block.seed)
        y, self.residual = block.norm.for_linear(
            NormInputs(x, self.residual, x_bias=x_bias), column, rows
        )
        if self.index == 0:  # which is the first in forward, and so the last in backward
            self.wgrad_link = link_wgrads(block.shared, (column, row), beside=x)
        in_fp8 = y.in_fp8
        operand = (
            y.tensor.detach() if in_fp8 is None else Fp8Tensor(in_fp8.rows, None, in_fp8.scale)
        )
        started = start_gather(y.tensor, operand, self.linears[0].wire)
        self.x = y._replace(tensor=started, around=self.linears[0])

    def run_column(self, block: _Block) -> Any:
        inputs = {
            name: self.cut.half_of_all(value, self.index) if isinstance(value, Tensor) else value
            for name, value in block.inputs.items()
        }
        return block.sublayer.run_column(self._take(), **inputs)

    def column(self, block: _Block) -> None:
        layout = None if block.layout is None else block.layout.of_rows(self.cut.span(self.index))
        self.x = run_inner(block.sublayer, self.run_column(block), layout)

    def row(self, block: _Block) -> None:
        inner = self._take()
        inner = inner if isinstance(inner, Activation) else Activation(inner)
        self.x = block.sublayer.linears()[1](inner._replace(around=self.linears[1]))


def _apart(a: _Half, b: _Half, block: _Block, following: _Block | None) -> None:
    """Run one block on halves that need nothing of each other, as the module's diagram shows."""
    a.column(block)
    b.norm(block)
    a.row(block)
    b.column(block)
    a.norm(following)
    b.row(block)


def _meeting(a: _Half, b: _Half, block: _Block, following: _Block | None) -> None:
    """Run one block whose `inner` needs both halves, so that only the linears hide the wire."""
    cut, features = a.cut, [a.run_column(block)]
    b.norm(block)
    features = [cut.join_gathered([*features, b.run_column(block)])]  # which frees the two halves
    mixed = run_inner(block.sublayer, features.pop(), block.layout)
    a.x, b.x = [
        Activation(half, RecomputeHalf(cut, index), sources=(mixed,))
        for index, half in enumerate(cut.split_gathered(mixed))
    ]
    a.row(block)
    a.norm(following)
    b.row(block)


@parametrize.cached()  # a computed weight may be random, and both halves must get the same one
def take_turns(
    steps: Sequence[Step], cut: Cut, x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run this rank's tokens through blocks in which `Schedule` has found no obstacle."""
    wgrads = WgradStream()
    blocks = [_prepare(step, x, wgrads) for step in steps]
    residuals = [None, None] if residual is None else cut.split(residual)
    a, b = [_Half(cut, index, half, residuals[index]) for index, half in enumerate(cut.split(x))]
    del residuals
    try:
        a.norm(blocks[0])
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            must_meet = block.sublayer.mixes_tokens and not cut.keeps_sequences_whole
            (_meeting if must_meet else _apart)(a, b, block, following)
        b.norm(None)
    finally:
        for linear in (*a.linears, *b.linears):
            linear.wire.abandon()
    assert a.residual is not None and b.residual is not None
    return cut.join([a.x, b.x]), cut.join([a.residual, b.residual])
