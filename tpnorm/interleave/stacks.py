"""Stacks of blocks that run interleaved: a user's own, and the layers of a decoder."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tpnorm.interleave.schedule import Schedule
from tpnorm.interleave.turns import Step
from tpnorm.layers.base import is_plain
from tpnorm.layers.block import KeepsResidual, PreNorm
from tpnorm.layers.sublayer import LAYOUT_KEYWORDS, Sublayer, with_keywords_of
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.torch_internals import WRAPPED_NAMES, child_slots

# `PreNorm` would give these to its norm, and not to its sublayer.
_KEYWORDS_OF_NORMS = {"x_bias", "row_scale", "gate", "scale", "shift"}


def _options_for(sublayer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keywords that this sublayer takes."""
    if not options:
        return {}
    if is_plain(sublayer, Sublayer):
        of_layout = LAYOUT_KEYWORDS if sublayer.mixes_tokens else ()
        return {name: options[name] for name in options if name in of_layout} | with_keywords_of(
            sublayer, options
        )
    for name, wrapped in child_slots(sublayer).items():
        if name in WRAPPED_NAMES:  # such a wrapper takes any keyword, and passes it on
            return _options_for(wrapped, options)
    parameters = inspect.signature(sublayer.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}


class Interleaved(KeepsResidual, nn.Sequential):
    """`PreNorm`s in a row, `(x, residual) -> (x, residual)`, which run on two halves of the batch.

    The halves take turns, so that one communicates under the other's matmuls, forward and backward.
    The results are those of calling the blocks one after the other, up to rounding. It is indexed
    and sliced like `nn.Sequential`, and its parameters have the names that they would have there.
    """

    def __init__(self, *blocks: PreNorm | OrderedDict[str, PreNorm]) -> None:
        super().__init__(*blocks)  # type: ignore[arg-type]
        self._check_blocks()
        first: Any = self[0]
        self._schedule = Schedule(first)

    def _check_blocks(self) -> None:
        if not len(self):
            raise ValueError("Interleaved needs at least one PreNorm")
        for block in self:
            if not isinstance(block, PreNorm):
                raise TypeError(
                    f"Interleaved takes PreNorms, got {type(block).__name__}. To checkpoint or "
                    "shard a layer, wrap an Interleaved of its PreNorms"
                )

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor | None = None, **sublayer_options: Any
    ) -> tuple[Tensor, Tensor]:
        """Run the blocks. Each sublayer gets the keywords that it takes, such as `position_ids`."""
        self._check_blocks()
        if of_norms := sublayer_options.keys() & _KEYWORDS_OF_NORMS:
            raise TypeError(
                f"Interleaved gives its norms no {', '.join(sorted(of_norms))}: call the PreNorms "
                "one after the other"
            )
        steps = [Step(block, _options_for(block.sublayer, sublayer_options)) for block in self]
        if unused := sublayer_options.keys() - {name for step in steps for name in step.options}:
            raise TypeError(f"no sublayer of this Interleaved takes {', '.join(sorted(unused))}")
        return self._schedule.run(steps, x, residual)


class InterleavedLayer(KeepsResidual):
    """A base for a decoder layer, which runs its blocks `attention` and `mlp` as one stack."""

    schedule: Schedule
    keywords: Any  # the decoder layer's method

    def steps(self, tokens: TokenLayout | None, experts: Tensor | None = None) -> list[Step]:
        of_attention, of_mlp = self.keywords(tokens, experts)
        return [Step(self.attention, of_attention), Step(self.mlp, of_mlp)]

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        tokens: TokenLayout | None = None,
        experts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self.schedule.run(self.steps(tokens, experts), x, residual)


def run_interleaved(
    schedule: Schedule,
    call_layer: Any,
    layers: Sequence[tuple[Any, TokenLayout | None, Tensor | None]],
    x: Tensor,
    residual: Tensor | None,
) -> tuple[Tensor, Any]:
    """Run a decoder's layers, each with its layout and experts, in the longest possible stacks.

    A layer that is hooked, checkpointed or an FSDP2 unit goes through `call_layer`, and so is a
    stack of its own.
    """
    steps: list[Step] = []
    for layer, layout, experts in layers:
        if is_plain(layer, InterleavedLayer):
            steps += layer.steps(layout, experts)
        else:
            x, residual = call_layer(layer, *schedule.run(steps, x, residual), layout, experts)
            steps = []
    return schedule.run(steps, x, residual)
