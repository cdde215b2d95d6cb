"""Finds the stand-in that a layer computes with in place of a replicated parameter.

A stand-in has the parameter's values, and sums its gradient: see `tpnorm.parallel.summation`. A
layer starts from what `module.weight` gives just now, and takes the first of these that applies:

1. A scope, such as `coalesce_grad_reduce` opens, has a stand-in for that very tensor.
2. The forward runs inside backward, and a scope's node for that tensor is still to run. The
   gradient is left for that node, since DDP refuses a second gradient for one parameter.
3. The layer makes a node of its own.

All three give the same values and the same gradients. Only the number of all-reduces differs.
"""

import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import Sharding
from tpnorm.parallel.parameters import operand, to_local
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.parallel.scopes import Scope
from tpnorm.parallel.summation import (
    LateUse,
    Summation,
    is_summed_later,
    keep_in_graph,
    new_stand_ins,
    widened,
)
from tpnorm.torch_internals import (
    PIPELINING,
    backward_will_run,
    hidden_from_selective_checkpointing,
    is_fsdp1_view,
    running_backward,
    unwrap,
    version_of,
)


class Request(NamedTuple):
    """A replicated tensor of a module, which needs a gradient."""

    sharding: Sharding
    name: str
    tensor: Tensor


class _Offer(NamedTuple):
    """A stand-in that an open scope holds ready. It serves `tensor` until `_state` changes."""

    tensor: Tensor
    state: tuple[int, int] | None
    stand_in: Tensor


def _state(tensor: Tensor) -> tuple[int, int]:
    """A key that changes with the values, whether in place or by an assignment to `data`."""
    return version_of(tensor), unwrap(tensor).data_ptr()


def shared_stand_ins(requests: Sequence[Request], identity: Tensor | None = None) -> list[Tensor]:
    """Return a stand-in for each request, from one node a group. A rank may leave some unused."""
    by_group: dict[tuple[str, bool], list[int]] = {}
    for index, (sharding, _, _) in enumerate(requests):
        by_group.setdefault((sharding.group.name, sharding.sums_gradients), []).append(index)
    found: list[Any] = [None] * len(requests)
    for (_, sums), indices in by_group.items():
        chosen = [requests[index] for index in indices]
        summation = Summation(
            group=chosen[0].sharding.group if sums else None,
            widen=[sums and request.sharding.is_layer for request in chosen],
            is_shared=True,
            identity=identity,
        )
        made = new_stand_ins(summation, [request.tensor for request in chosen])
        for place, index in enumerate(indices):
            found[index] = made[place]
        if not torch.compiler.is_compiling():
            _register_node(made[0].grad_fn, chosen)
    return found


def _register_node(node: Any, requests: Sequence[Request]) -> None:
    """Let a recomputation inside backward find this node, and its parameters' places in it."""
    # The node's edges keep a parameter, and so its id, alive. A computed tensor has no second use.
    node.index_by_id = {id(r.tensor): i for i, r in enumerate(requests) if r.tensor.is_leaf}
    reference = weakref.ref(node)
    for sharding, _, _ in requests:
        others = [old for old in sharding.nodes if old is not reference and old() is not None]
        sharding.nodes = [*others, reference]


class SharedSum(Scope):
    """A scope in which some modules' gradients share a node."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.traced = torch.compiler.is_compiling()
        self.stand_ins: list[Tensor] = []

    def open(self) -> None:
        self.stand_ins = stand_ins = shared_stand_ins(self.requests)
        for index, (sharding, name, tensor) in enumerate(self.requests):
            if self.traced:
                offer = _Offer(tensor, None, stand_ins[index])
                sharding.traced_offers = {**sharding.traced_offers, name: offer}
            else:
                offer = _Offer(tensor, _state(tensor), stand_ins[index])
                sharding.offers = {**sharding.offers, name: offer}

    def finish(self, output: Any) -> Any:
        # Every rank runs the same layers of tpnorm's, but a user's module may skip its children.
        has_own_modules = any([request.sharding.adopted for request in self.requests])
        return keep_in_graph(output, self.stand_ins) if has_own_modules else output

    def close(self) -> None:
        for sharding, _, _ in self.requests:
            if self.traced:
                sharding.traced_offers = {}
            else:
                sharding.offers = {}


def has_offers(sharding: Sharding) -> bool:
    """Whether an open scope holds stand-ins for this module.

    Compiled code ignores a scope that eager code opened, because activation checkpointing runs it
    again after that scope has closed, and must find the same graph.
    """
    return bool(sharding.traced_offers if torch.compiler.is_compiling() else sharding.offers)


def _awaited_node(sharding: Sharding) -> tuple[Any, int] | None:
    """Inside backward, find a scope's node that is still to run, and the pass that will run it."""
    running = running_backward()
    if running is None:
        sharding.awaited = None
        return None
    for reference in sharding.nodes:
        node = reference()
        if node is not None and node.finished_in != running and backward_will_run(node):
            sharding.awaited = reference, running
            return node, running
    # A checkpoint inside a reentrant checkpoint recomputes in a nested pass, which cannot see the
    # outer pass's nodes. But the outer checkpoint has just run this layer, without gradients.
    if sharding.awaited is not None:
        reference, outer = sharding.awaited
        node = reference()
        if node is not None and node.finished_in != outer:
            return node, outer
    return None


def _late_stand_in(request: Request, node: Any, backward_pass: int) -> Tensor | None:
    """Return a stand-in whose gradient `node` will fetch, or None if it lacks this parameter."""
    index = node.index_by_id.get(id(request.tensor))
    if index is None:
        return None
    with hidden_from_selective_checkpointing():
        leaf = widened(unwrap(request.tensor).detach(), node.summation.widen[index])
        node.late_uses.append(LateUse(backward_pass, index, leaf.requires_grad_()))
        return leaf.view_as(leaf)  # as an x_bias, a leaf would be taken for a parameter


def _unsummed(tensor: Tensor | None) -> Tensor | None:
    """Return what to compute with in place of a plain parameter whose gradient needs no sum."""
    may_be_split = not torch.compiler.is_compiling() and PIPELINING in sys.modules
    return in_input_pass(tensor) if may_be_split else tensor


def existing_stand_ins(
    sharding: Sharding, tensors: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Request]]:
    """Return local tensors for the `tensors` that need no new node, and requests for the rest."""
    compiling, recording = torch.compiler.is_compiling(), torch.is_grad_enabled()
    awaited = None if compiling or not sharding.nodes else _awaited_node(sharding)
    offers = sharding.traced_offers if compiling else sharding.offers
    found: dict[str, Any] = {}
    requests = []
    for name, tensor in tensors.items():
        if tensor is None:
            found[name] = None
            continue
        offer = offers.get(name)
        if not (recording and tensor.requires_grad):
            local = unwrap(operand(tensor))
            # Autograd would miss a change of a frozen DTensor before backward, so it gets a copy.
            found[name] = local.clone() if recording and local is not tensor else local
        elif (
            offer is not None
            and offer.tensor is tensor
            and (compiling or offer.state == _state(tensor))
        ):
            found[name] = offer.stand_in
        elif sharding.group.mesh is None and not (sharding.reduce_grad and sharding.group.size > 1):
            found[name] = _unsummed(tensor)
        else:
            request = Request(sharding, name, tensor)
            late = None if awaited is None else _late_stand_in(request, *awaited)
            if late is None:
                requests.append(request)
            else:
                found[name] = late
    return found, requests


def route_of_replicas(group: Group, summed: bool, owner: str) -> Sharding:
    """Return a `Sharding` with which `stand_ins` can take vectors that no layer of tpnorm owns."""
    sharding = Sharding(group, owner)
    sharding.reduce_grad = summed
    return sharding


def stand_ins(sharding: Sharding, tensors: dict[str, Any]) -> dict[str, Any]:
    """Return the local tensors to compute with in place of a layer's replicated `tensors`."""
    if sharding.group.process_group is None:
        if torch.compiler.is_compiling() or PIPELINING not in sys.modules:
            return tensors
        return {name: in_input_pass(tensor) for name, tensor in tensors.items()}
    found, requests = existing_stand_ins(sharding, tensors)
    if not requests:
        return found
    sums, parameters = sharding.reduce_grad and sharding.group.size > 1, []
    for _, name, tensor in requests:
        parameters.append(tensor)
        is_computed = not (torch.compiler.is_compiling() or tensor.is_leaf)
        if sums and is_computed and is_summed_later(tensor):
            raise ValueError(
                f"{sharding.owner}.{name} is computed from a replicated module, so its gradient "
                "would be summed twice: replicate that module with reduce_grad=False"
            )
    summation = Summation(sharding.group if sums else None, widen=[sums] * len(requests))
    for index, stand_in in enumerate(new_stand_ins(summation, parameters)):
        found[requests[index].name] = stand_in
    return found


def _is_parameter(vector: Tensor, sharding: Sharding) -> bool:
    """Whether a caller's vector is a parameter, and not computed from one.

    A reentrant checkpoint detaches its arguments before it recomputes, so that all of them look
    like parameters. The layer therefore notes the answer in forward, under the vector's memory.
    """
    if torch.compiler.is_compiling():
        if vector.is_leaf and not isinstance(vector, nn.Parameter) and _traced_inside_backward():
            raise ValueError(_UNKNOWN_X_BIAS)
        return vector.is_leaf
    if sharding.x_bias_is_parameter is None:
        sharding.x_bias_is_parameter = weakref.WeakKeyDictionary()
    memory = unwrap(vector).untyped_storage()
    if vector.is_leaf and not isinstance(vector, nn.Parameter) and running_backward() is not None:
        if memory not in sharding.x_bias_is_parameter:
            raise ValueError(_UNKNOWN_X_BIAS)
        return sharding.x_bias_is_parameter[memory]
    from_fsdp1 = is_fsdp1_view(vector) and not isinstance(vector.grad_fn, BackwardCFunction)
    sharding.x_bias_is_parameter[memory] = answer = vector.is_leaf or from_fsdp1
    return answer


_UNKNOWN_X_BIAS = (
    "x_bias is an argument of a reentrant checkpoint that is compiled or offloads its inputs, "
    "which hides whether its gradient is still to be summed: checkpoint with use_reentrant=False"
)


@torch.compiler.assume_constant_result
def _traced_inside_backward() -> bool:
    return running_backward() is not None


def x_bias_stand_in(x_bias: Tensor, sharding: Sharding) -> Tensor:
    """The local tensor to compute with in place of a caller's `x_bias`.

    A computed vector keeps its local gradient: `replicate` sums that of the parameters behind it.
    """
    summed = x_bias.requires_grad and sharding.sums_gradients and _is_parameter(x_bias, sharding)
    if not (x_bias.requires_grad and torch.is_grad_enabled()):
        return unwrap(operand(x_bias))
    if not summed:
        return to_local(_unsummed(x_bias))
    return new_stand_ins(Summation(sharding.group, widen=[True]), [x_bias])[0]
