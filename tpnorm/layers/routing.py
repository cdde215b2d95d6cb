"""`record_routing`: what the routers of a model have done, and their balancing loss."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.context.stripes import gather_context, sum_over_stripes
from tpnorm.ops.checks import check_flags
from tpnorm.parallel.group import Group
from tpnorm.torch_internals import running_backward


class RoutedCall:
    """What one call of a router gave, in one part or, when it is interleaved, in two."""

    def __init__(self, shape: list[int], seq_dim: int, cp: Group) -> None:
        self.shape, self.seq_dim = shape, seq_dim  # of all tokens: [s, b], [b, s] or [tokens]
        self.cp = cp  # with more ranks than one, those are the tokens of this rank's stripe
        self.totals_of_rows: Tensor | None = None  # the totals of all stripes
        self.had_grad_enabled = torch.is_grad_enabled()
        self.parts: list[tuple[Any, Tensor, Tensor]] = []
        self.row_length: int | None = None  # of the `input_ids`, if a decoder made the call
        self.earlier: RoutedCall | None = None  # the call before it in a `_Log`

    def places(self, device: torch.device) -> Tensor:
        """Number the tokens, so that a part that is cut from the numbers shows which it has."""
        return torch.arange(math.prod(self.shape), device=device).view(self.shape)

    def add(self, places: Tensor | None, totals: Tensor, chosen: Tensor) -> None:
        self.parts.append((places, totals, chosen))

    def totals(self) -> Tensor:
        """Return `[b, 2, experts]`: each sequence's summed shares, and its counts of tokens."""
        if self.totals_of_rows is not None:
            return self.totals_of_rows
        parts = [totals for _, totals, _ in self.parts]
        if len(parts) == 1:
            return parts[0]
        has_all_sequences = self.parts[0][0].shape[self.seq_dim] < self.shape[self.seq_dim]
        return torch.stack(parts).sum(0) if has_all_sequences else torch.cat(parts)

    def chosen(self) -> Tensor:
        first = self.parts[0][2]
        whole = first.new_empty((math.prod(self.shape), first.shape[1]))
        for places, _, chosen in self.parts:
            whole[places.flatten()] = chosen
        whole = gather_context(whole.unflatten(0, self.shape), self.cp, seq_dim=self.seq_dim)
        if self.row_length is None:
            return whole
        return whole.movedim(self.seq_dim, 1)[:, : self.row_length].contiguous()


def _sum_over_cp_group(calls: list[RoutedCall]) -> None:
    """Give the calls that routed a stripe the totals of the whole rows, in one all-reduce."""
    calls = [call for call in calls if call.cp.size > 1 and call.totals_of_rows is None]
    for name in dict.fromkeys([call.cp.name for call in calls]):
        of_group = [call for call in calls if call.cp.name == name]
        with torch.enable_grad():
            own = [call.totals() for call in of_group]
            summed = sum_over_stripes(torch.cat([each.flatten() for each in own]), of_group[0].cp)
            for index, piece in enumerate(summed.split([each.numel() for each in own])):
                of_group[index].totals_of_rows = piece.view_as(own[index])


class _Log:
    """The calls of one module in one block of `record_routing`.

    They form a chain, since code that appends to a list is compiled again for each of its lengths.
    """

    def __init__(self, backward_pass: int | None) -> None:
        # A checkpoint's recomputation belongs to a recording only if it has opened that itself.
        self.backward_pass = backward_pass
        self.latest: RoutedCall | None = None

    def add(self, call: RoutedCall) -> None:
        call.earlier, self.latest = self.latest, call

    def finished_calls(self) -> list[RoutedCall]:
        calls, call = [], self.latest
        while call is not None:
            calls.append(call)
            call = call.earlier
        return [call for call in reversed(calls) if call.parts]


class Recorded(nn.Module):
    """A module with a router, whose calls `record_routing` can collect."""

    _log: _Log | None = None  # of the innermost open recording
    _was_recorded = False
    _unrecorded: RoutedCall | None = None

    def _begin_record(self, shape: list[int], seq_dim: int, cp: Group) -> RoutedCall | None:
        """Return where this call is to put its results, or None if nothing wants them."""
        if not torch.compiler.is_compiling():
            if self._log is None or self._log.backward_pass != running_backward():
                return None
        elif not self._was_recorded:
            return None
        call = RoutedCall(shape, seq_dim, cp)
        if self._log is not None:
            self._log.add(call)
        else:
            # A checkpoint runs compiled code again after the recording has ended, and that code
            # must save the same tensors. So it must have the same outputs.
            self._unrecorded = call
        return call

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_log": None, "_unrecorded": None}


class Routing:
    """The results of `record_routing`, which are the same on every rank of a group.

    `layers` counts the calls of a `MixtureOfExperts`, in the order of the model's modules.
    """

    def __init__(self) -> None:
        self._calls: list[RoutedCall] | None = None
        self._lacks_graph = False

    @staticmethod
    def joined(routings: "list[Routing]") -> "Routing | None":
        """Return all their calls as one recording, or None if they have none."""
        whole = Routing()
        whole._calls = [call for routing in routings for call in routing._calls or ()]
        whole._lacks_graph = any([routing._lacks_graph for routing in routings])
        return whole if whole._calls else None

    def set_row_length(self, length: int) -> None:
        """Have `chosen_experts` arrange these calls' tokens as a decoder's `input_ids` are."""
        for call in self._calls or ():
            call.row_length = length

    def require_graph(self, model: nn.Module) -> None:
        """Have `balancing_loss` raise if `model` trains, but one of these calls made no graph."""
        if not all([call.had_grad_enabled for call in self._calls or ()]):
            self._lacks_graph = any([parameter.requires_grad for parameter in model.parameters()])

    def _recorded(self) -> list[RoutedCall]:
        if self._calls is None:
            raise RuntimeError("read the routing after the block of record_routing, not inside it")
        if not self._calls:
            raise RuntimeError("no MixtureOfExperts of this model ran in record_routing's block")
        return self._calls

    def _totals(self, per_sequence: bool = False) -> Tensor:
        """Return `[layers, 2, experts]`, or with `per_sequence`, `[layers, b, 2, experts]`."""
        totals = [call.totals() for call in self._recorded()]
        if len({each.shape[-1] for each in totals}) > 1:
            raise ValueError("these layers differ in num_experts: record each kind by itself")
        if len({each.shape[0] for each in totals}) == 1:
            return torch.stack(totals) if per_sequence else torch.stack(totals).sum(1)
        if per_sequence:
            raise ValueError("per_sequence=True needs calls that all had the same batch")
        return torch.stack([each.sum(0) for each in totals])

    def _real_tokens(self, counts: Tensor) -> Tensor:
        """Return how many tokens each layer had, from its `[layers, ..., experts]` choices."""
        top_ks = [call.parts[0][2].shape[1] for call in self._recorded()]
        if len(set(top_ks)) > 1:
            raise ValueError("these layers differ in top_k: record each kind by itself")
        return counts.detach().sum(-1) / top_ks[0]

    def balancing_loss(self, *, per_sequence: bool = False) -> Tensor:
        """Return transformers' balancing loss, over the real tokens of all layers together.

        That is `experts * sum(f * p)`. For each expert, f is how many times it was chosen for a
        token, and p its mean share of the scores. An even load gives `top_k`, and no tokens give 0.

        Args:
            per_sequence: return `[b]`, with each sequence's own loss. Unlike the loss of a batch,
                these do not depend on which sequences share a micro-batch.
        """
        check_flags(per_sequence=per_sequence)
        totals = self._totals(per_sequence)
        if self._lacks_graph and torch.is_grad_enabled():
            raise ValueError(
                "a router that trains recorded no graph, so the balancing loss would not reach it: "
                "checkpoint its layer with use_reentrant=False"
            )
        tokens = self._real_tokens(totals[..., 1, :]).sum(0).clamp(min=1)[..., None]
        shares, counts = totals.sum(0).unbind(-2)
        return totals.shape[-1] * ((shares / tokens) * (counts.detach() / tokens)).sum(-1)

    def tokens_per_expert(self) -> Tensor:
        """Return `[layers, experts]`: how many real tokens went to each."""
        return self._totals().detach()[:, 1].long()

    def chosen_experts(self) -> list[Tensor]:
        """Return each layer's `[s, b, top_k]`, which it would take again as `experts`.

        From a `Llama` they are `[batch, length, top_k]`, and it takes the whole list as `experts`.
        All ranks of a `cp_group` must call this, since it gathers their stripes.
        """
        return [call.chosen() for call in self._recorded()]


def is_recorded(model: nn.Module) -> bool:
    """Whether `record_routing` is collecting the calls of any module in `model`."""
    return any([isinstance(m, Recorded) and m._log is not None for m in model.modules()])


@contextmanager
def record_routing(model: nn.Module) -> Iterator[Routing]:
    """Record every call of a `MixtureOfExperts` in `model`. Read the results after the block."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, Recorded)]
    backward_pass = None if torch.compiler.is_compiling() else running_backward()
    routing, records_graph = Routing(), torch.is_grad_enabled()
    logs = [(layer, _Log(backward_pass), layer._log) for layer in layers]
    for layer, log, _ in logs:
        layer._log, layer._was_recorded, layer._unrecorded = log, True, None
    try:
        yield routing
    finally:
        routing._calls = []
        for layer, log, outer in logs:
            layer._log = outer
            for call in log.finished_calls():
                routing._calls.append(call)
                if outer is not None and outer.backward_pass == backward_pass:
                    outer.add(call)
    if records_graph:
        routing.require_graph(model)
    _sum_over_cp_group(routing._calls)  # here, so that one rank can read the results alone
