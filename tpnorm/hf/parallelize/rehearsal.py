"""Plays each rank's share of a sublayer in turn, and compares it with the original.

It needs no other rank, so a cut that fails cannot hang. The last linear must get its share of the
input that it gets in the whole sublayer, and the ranks' input gradients must add up to the whole.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tpnorm.checkpointing.override import overridden
from tpnorm.hf.parallelize.cuts import SublayerCut, attribute
from tpnorm.hf.parallelize.trace import Call, Dataflow, Run, run
from tpnorm.hf.parallelize.twin import differs
from tpnorm.torch_internals import leaves_of


@contextmanager
def _as_rank(cut: SublayerCut, rank: int) -> Iterator[None]:
    """A block in which the sublayer has the attributes and inner parameters of `rank`."""
    with ExitStack() as stack:
        for (module, name), values in cut.attributes.items():
            stack.enter_context(overridden(module, name, attribute(module, name, values[rank])))
        for (module, name), its_cut in cut.inner.items():
            if its_cut is not None and module not in cut.split_norms:
                share = its_cut.take(getattr(module, name), rank)
                stack.enter_context(overridden(module, name, share))
        yield


def _play(call: Call, whole: Run, cut: SublayerCut, rank: int) -> Run:
    products: dict[Any, Tensor] = {}

    def column(linear: Any, forward: Any, x: Tensor) -> Tensor:
        products[linear] = forward(x)
        return cut.columns[linear].take(products[linear], rank, dim=-1)

    def split_norm(linear: Any, forward: Any, x: Tensor) -> Tensor:
        return cut.columns[linear].take(forward(products[linear]), rank, dim=-1)

    forwards: dict[Any, Any] = {m: partial(column, m, m.forward) for m in cut.columns}
    forwards |= {m: partial(split_norm, linear, m.forward) for m, linear in cut.split_norms.items()}
    forwards[cut.row] = lambda x: whole.steps[cut.row].output_values.clone()
    with _as_rank(cut, rank):
        if cut.kv_heads is None:
            return run(call, forwards, original=whole.observer)
        own_heads = partial(cut.kv_heads.take, rank=rank, dim=1)
        return run(call, forwards, own_heads, original=whole.observer)


def _has_same_results(played: Run, whole: Run, flow: Dataflow, cut: SublayerCut, rank: int) -> bool:
    """Compare all that leaves the sublayer. Only tensors of heads may come from the inner part."""
    returned = [leaves_of(each.output) for each in (played, whole)]
    for index, (own, expected) in enumerate(zip(*returned, strict=True)):
        if not isinstance(expected, Tensor):
            continue
        if flow.is_inner(expected):  # the attention weights
            if cut.heads is None or not index or expected.dim() != 4:
                return False
            expected = cut.heads.take(expected, rank, dim=1)
        if differs(own, expected):
            return False
    for own, expected in zip(played.left_in_mappings(), whole.left_in_mappings(), strict=True):
        if expected.requires_grad:
            if cut.kv_heads is None:
                return False
            expected = cut.kv_heads.take(expected, rank, dim=1)
        if differs(own, expected):
            return False
    return True


def _input_gradient(seen: Run, row: Any, upstream: Tensor) -> Tensor:
    features = seen.steps[row].input
    return torch.autograd.grad(features, seen.x, upstream, retain_graph=True)[0]


def is_exact(call: Call, whole: Run, flow: Dataflow, cut: SublayerCut) -> bool:
    """Whether the ranks together compute what the whole sublayer does."""
    expected = whole.steps[cut.row].input_values
    upstream, total = torch.randn_like(expected), torch.zeros_like(whole.x)
    for rank in range(len(cut.row_cut.runs)):
        try:
            played = _play(call, whole, cut, rank)
            own = played.steps[cut.row].input_values
            if differs(own, cut.row_cut.take(expected, rank, dim=-1)):
                return False
            if not _has_same_results(played, whole, flow, cut, rank):
                return False
            total += _input_gradient(played, cut.row, cut.row_cut.take(upstream, rank, dim=-1))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # its code expects all heads or features
            return False
    return not differs(total, _input_gradient(whole, cut.row, upstream))
