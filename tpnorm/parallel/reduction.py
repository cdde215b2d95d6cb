"""Sums the gradients of replicated parameters inside backward.

A module computes with stand-ins for its replicated parameters, which come out of one autograd
node. Its backward gets their local float32 gradients, all-reduces them as one vector, and rounds
once. All this happens before autograd accumulates, so it holds under gradient accumulation,
`autograd.grad`, DDP and FSDP2.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.parallel import comm, debug
from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import Sharding
from tpnorm.parallel.parameters import as_gradient, describe, operand, to_local, unwrap

_HALF = (torch.float16, torch.bfloat16)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """One new vector, in float32 at least."""
    flat = torch.cat([t if t.dim() == 1 else t.reshape(-1) for t in tensors])
    return flat.float() if flat.dtype in _HALF else flat


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group | None, widen: Sequence[bool], *parameters: Tensor) -> Any:
        ctx.group, ctx.descriptions = group, [describe(p) for p in parameters]
        ctx.late = None
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        local = [unwrap(p) for p in parameters]
        narrow = [i for i, t in enumerate(local) if widen[i] and t.dtype in _HALF]
        if len(narrow) < 3 or torch.compiler.is_compiling():
            wide = {i: local[i].float() for i in narrow}
        else:
            pieces = _flat([local[i] for i in narrow]).split([len(local[i]) for i in narrow])
            wide = dict(zip(narrow, pieces, strict=True))
        if torch.compiler.is_compiling():
            return tuple([wide[i] if i in wide else t.clone() for i, t in enumerate(local)])
        return tuple([wide[i] if i in wide else t.detach() for i, t in enumerate(local)])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        grads = list(upstream)
        if ctx.late is not None:
            for index, leaf in ctx.late:
                if leaf.grad is not None:
                    grads[index] = leaf.grad if grads[index] is None else grads[index] + leaf.grad
            ctx.late, ctx.finished_task = [], torch._C._current_graph_task_id()
        used = [i for i, grad in enumerate(grads) if grad is not None]
        if used and ctx.group is not None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                raise RuntimeError("summed gradients have no second derivative: drop create_graph")
            total = comm.all_reduce(_flat([grads[i] for i in used]), ctx.group).wait()
            dtype = ctx.descriptions[used[0]][1]
            if all([ctx.descriptions[i][1] is dtype for i in used]):
                total = total.to(dtype)
            for i, piece in zip(used, total.split([grads[i].numel() for i in used]), strict=True):
                grads[i] = piece
        for i in used:
            grads[i] = as_gradient(grads[i].contiguous(), ctx.descriptions[i])
        return None, None, *grads


def sums_gradients(sharding: Sharding) -> bool:
    return sharding.reduce_grad and sharding.group.size > 1


def trainable(module: nn.Module, sharding: Sharding) -> dict[str, Any]:
    """The module's replicated parameters that need gradients."""
    found = {name: module._parameters[name] for name in sharding.replicated}
    return {name: p for name, p in found.items() if p is not None and p.requires_grad}


def coalesce(members: Sequence[tuple[nn.Module, Sharding]]) -> None:
    """Give modules of one group their stand-ins from a single node, until `coalesced` is reset."""
    wanted = [(sharding, trainable(module, sharding)) for module, sharding in members]
    parameters = [operand(p) for _, found in wanted for p in found.values()]
    if not parameters:
        return
    widen = [sharding.takes_float32 for sharding, found in wanted for _ in found]
    stand_ins = _StandIns.apply(members[0][1].group, widen, *parameters)
    node = None if torch.compiler.is_compiling() else stand_ins[0].grad_fn
    if node is not None:
        node.late, node.finished_task = [], None
    start = 0
    for sharding, found in wanted:
        sharding.coalesced = {name: stand_ins[start + i] for i, name in enumerate(found)}
        if node is not None:
            alive = [entry for entry in sharding.nodes if entry[0]() is not None]
            sharding.nodes = [*alive, (weakref.ref(node), start)]
        start += len(found)


def _join_late(sharding: Sharding, found: dict[str, Any]) -> dict[str, Tensor] | None:
    """Stand-ins for a forward that runs inside backward, as reentrant checkpointing's does.

    Their gradients are left for a coalescing node that is still to run. Reducing here as well
    would reach each parameter twice, which DDP refuses.
    """
    task = torch._C._current_graph_task_id()
    for reference, start in sharding.nodes if task != -1 else ():
        node = reference()
        if (
            node is None
            or node.finished_task == task
            or not torch._C._will_engine_execute_node(node)
        ):
            continue
        routed = {}
        for index, (name, parameter) in enumerate(found.items(), start):
            local = unwrap(parameter).detach()
            widen = sharding.takes_float32 and local.dtype in _HALF
            leaf = (local.float() if widen else local).requires_grad_()
            node.late.append((index, leaf))
            routed[name] = leaf.view_as(leaf)  # only parameters may look like leaves
        return routed
    return None


def _through_node(sharding: Sharding, found: dict[str, Any]) -> dict[str, Tensor]:
    sums = sums_gradients(sharding)
    if not found or not (sums or sharding.group.mesh is not None):
        return found
    widen = [sums and sharding.takes_float32] * len(found)
    parameters = [operand(p) for p in found.values()]
    stand_ins = _StandIns.apply(sharding.group if sums else None, widen, *parameters)
    return {name: stand_ins[i] for i, name in enumerate(found)}


def stand_ins(module: Any) -> dict[str, Tensor]:
    """Local tensors to compute with in place of the module's replicated parameters."""
    sharding = module._sharding
    if sharding.group.process_group is None:
        return module._parameters
    tensors = {name: unwrap(operand(module._parameters[name])) for name in sharding.replicated}
    if debug.enabled(sharding.group):
        for name, tensor in tensors.items():
            debug.check_replicated(f"{type(module).__name__}.{name}", tensor, sharding.group)
    if torch.is_grad_enabled():
        routed = sharding.coalesced
        if routed is None:
            found = trainable(module, sharding)
            if not torch.compiler.is_compiling() and sharding.nodes:
                routed = _join_late(sharding, found)
            routed = routed or _through_node(sharding, found)
        tensors.update(routed)
    return tensors


def stand_in(vector: Tensor, sharding: Sharding) -> Tensor:
    """The same for a parameter that a caller passes in.

    A computed vector keeps its local gradient: `replicate` sums that of the parameters behind it.
    """
    if not (vector.requires_grad and torch.is_grad_enabled()):
        return unwrap(operand(vector))
    if not vector.is_leaf:
        return to_local(vector)
    return _through_node(sharding, {"vector": vector})["vector"]
