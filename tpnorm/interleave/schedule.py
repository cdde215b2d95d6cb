"""Decides which blocks of a stack can run on two halves, and runs the others whole."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.interleave.halves import choose_cut
from tpnorm.interleave.turns import Step, take_turns
from tpnorm.layers.base import ParallelModule, is_plain
from tpnorm.layers.block import PostNorm, PreNorm
from tpnorm.layers.norm import AddNorm
from tpnorm.layers.sublayer import Sublayer, is_plain_column, is_plain_row
from tpnorm.ops import checks
from tpnorm.parallel.agreement import assert_ranks_agree
from tpnorm.parallel.guard import check_equal_shards
from tpnorm.parallel.layout import sharding_of
from tpnorm.parallel.pipelining import refuse_cut_sequences
from tpnorm.torch_internals import call_is_observed

_NO_COMPILING = (
    "interleaving cannot be compiled, because the compiler orders the collectives itself: use "
    "graph_step"
)


@torch.compiler.disable(reason=_NO_COMPILING)  # or the compiler would swallow the error
def _refuse_compiling() -> None:
    raise RuntimeError(_NO_COMPILING)


def _placement(module: Any) -> tuple[Any, ...]:
    return module._group.process_group, module.sequence_parallel, module.seq_dim


def _is_hooked(module: nn.Module) -> bool:
    """Tell whether a module has hooks, other than those through which `replicate` works."""
    sharding = sharding_of(module)
    return call_is_observed(module) and not (sharding is not None and sharding.adopted)


def _run_whole(steps: Sequence[Step], x: Tensor, residual: Any) -> tuple[Tensor, Any]:
    for block, options in steps:
        x, residual = block(x, residual, **options)
    return x, residual


class Schedule:
    """Runs blocks in two halves where it can, and elsewhere whole, with one warning.

    The blocks must be split over the ranks as the module `beside` is.
    """

    def __init__(self, beside: ParallelModule) -> None:
        if not beside.sequence_parallel:
            raise ValueError("interleaving needs sequence_parallel=True")
        self._group, self.sequence_parallel, self.seq_dim = beside._group, True, beside.seq_dim
        self._said: set[str] = set()

    def _say_once(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            warnings.warn(f"tpnorm runs without interleaving where {reason}", stacklevel=1)

    def _obstacle(self, block: Any) -> str | None:
        """Return why this block must see the whole batch, or None if it need not."""
        if isinstance(block, PostNorm):
            return "a norm follows the sublayer, as in Gemma 3 and OLMo 2"
        if reason := getattr(block.forward, "why_not_interleaved", None):
            return reason
        if not is_plain(block, PreNorm) or any(map(_is_hooked, block.modules())):
            return "a PreNorm, or a module in it, has a hook, a wrapper or another forward"
        if not is_plain(block.sublayer, Sublayer):
            kind = type(block.sublayer).__name__
            return f"the sublayer is a {kind}, which does not run the forward of tpnorm.Sublayer"
        column, row = block.sublayer.linears()
        if not (
            is_plain(block.add_norm, AddNorm)
            and is_plain_column(column)
            and is_plain_row(row)
            and not column.gather_output
        ):
            return "a PreNorm's norm, or one of its linears, is wrapped or replaced"
        if any(_placement(part) != _placement(self) for part in (block.add_norm, column, row)):
            return "a block has another tp_group, sequence_parallel or seq_dim than the first"
        return None

    def run(self, steps: Sequence[Step], x: Tensor, residual: Tensor | None) -> tuple[Tensor, Any]:
        """Run this rank's tokens through the steps, and return `(x, residual)`."""
        if self._group.size == 1 or not steps:
            return _run_whole(steps, x, residual)
        if torch.compiler.is_compiling():
            _refuse_compiling()
        self._check(x, residual)
        if mixers := [s.block for s in steps if getattr(s.block.sublayer, "mixes_tokens", False)]:
            refuse_cut_sequences(x, mixers[0])
        obstacles = [self._obstacle(step.block) for step in steps]
        cut = choose_cut(x, self._group, self.seq_dim)
        if cut is None:
            obstacles = ["each rank has fewer than two tokens"] * len(steps)
        assert_ranks_agree(
            (tuple(x.shape), [obstacle is None for obstacle in obstacles]),
            x,
            self._group,
            "the ranks of tp_group would interleave differently: give them inputs of one shape, "
            "and put any hook or wrapper on all of them",
        )

        pairs = zip(obstacles, steps, strict=True)
        for obstacle, alike in itertools.groupby(pairs, key=lambda pair: pair[0]):
            some = [step for _, step in alike]
            if obstacle is None:
                assert cut is not None
                x, residual = take_turns(some, cut, x, residual)
            else:
                self._say_once(obstacle)
                x, residual = _run_whole(some, x, residual)
        return x, residual

    def _check(self, x: Tensor, residual: Tensor | None) -> None:
        """Check the inputs before the cut, so that an error shows the caller's own shapes."""
        if isinstance(x, DTensor):
            raise TypeError("interleaving takes this rank's tokens as a plain tensor, no DTensor")
        shape = checks.check_input("x", x)
        if len(shape) < self.seq_dim + 2:
            raise ValueError(f"x of shape {tuple(shape)} has no sequence at seq_dim={self.seq_dim}")
        if residual is not None:
            checks.check_operand("residual", residual, shape, x)
        check_equal_shards("x", x, self._group)
