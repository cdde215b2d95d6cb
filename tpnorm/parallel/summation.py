"""The autograd node that sums the gradients of replicated parameters over the group.

A module does not compute with such a parameter itself, but with its *stand-in*: an output of this
node that has the parameter's values. The node's backward therefore receives the local gradients. It
all-reduces them as one float32 vector, and rounds once. That is Megatron's `f` operator, applied to
parameters. It runs before autograd accumulates, so it holds under gradient accumulation,
`autograd.grad`, DDP and FSDP2.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tpnorm.host_reads import can_read
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.parameters import as_gradient, describe, operand
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.torch_internals import (
    PIPELINING,
    assert_on_device,
    creation_order,
    hidden_from_selective_checkpointing,
    leaves_of,
    map_tensors,
    running_backward,
    unwrap,
)

_HALF = (torch.float16, torch.bfloat16)


class Summation(NamedTuple):
    """The settings of one `SumGradients` node."""

    group: Group | None  # None if the node only unwraps and widens
    widen: Sequence[bool]  # for each parameter: a 16-bit one gets a float32 stand-in and gradient
    is_shared: bool = False  # by several modules, of which each rank may use other ones
    identity: Tensor | None = None  # bits that tell this module from the others, and then a 1


class LateUse(NamedTuple):
    """A use of a node's parameter by a reentrant checkpoint's recomputation.

    That has a graph of its own, so its gradient ends in `leaf`, from where the node fetches it.
    """

    backward_pass: int
    position: int  # among the node's parameters
    leaf: Tensor


def widened(local: Tensor, widen: bool) -> Tensor:
    return local.float() if widen and local.dtype in _HALF else local


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors' elements into one new vector, in float32 or a wider dtype."""
    vector = torch.cat(list(map(torch.flatten, tensors)))
    return vector.float() if vector.dtype in _HALF else vector


class SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summation: Summation, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.summation, ctx.parameters = summation, []
        values, narrow = [], []
        for index, parameter in enumerate(parameters):
            ctx.parameters.append(describe(parameter))
            values.append(unwrap(parameter).detach())
            if summation.widen[index] and parameter.dtype in _HALF:
                narrow.append(index)
        if torch.compiler.is_compiling():
            ctx.late_uses = None
            return tuple([widened(v, summation.widen[i]).clone() for i, v in enumerate(values)])
        ctx.set_materialize_grads(False)
        ctx.device, ctx.late_uses, ctx.finished_in = values[0].device, [], None
        if len(narrow) < 3:
            for index in narrow:
                values[index] = values[index].float()
        else:  # in two launches for all
            pieces = _joined([values[i] for i in narrow]).split([values[i].numel() for i in narrow])
            for index, piece in zip(narrow, pieces, strict=True):
                values[index] = piece.view_as(values[index])
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *local_grads: Any) -> tuple[Tensor | None, ...]:
        grads, summation = list(local_grads), ctx.summation
        if summation.is_shared and ctx.late_uses is not None:
            _add_late_uses(ctx, grads)
        if summation.group is not None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                raise RuntimeError("summed gradients have no second derivative: drop create_graph")
            grads = (_summed_for_any_rank if summation.is_shared else _summed)(ctx, grads)
        for index, grad in enumerate(grads):
            if grad is not None:
                grads[index] = as_gradient(grad.contiguous(), ctx.parameters[index])
        return None, *grads


def _add_late_uses(ctx: Any, grads: list[Any]) -> None:
    """Add to `grads` what the recomputations of this backward pass have left for the node."""
    ctx.finished_in = running_backward()
    for backward_pass, index, leaf in ctx.late_uses:
        # Those of another pass are left from one that was interrupted.
        if backward_pass == ctx.finished_in and leaf.grad is not None:
            grads[index] = leaf.grad if grads[index] is None else grads[index] + leaf.grad
    ctx.late_uses = []


def _summed(ctx: Any, grads: list[Any]) -> list[Any]:
    """Each gradient's sum over the group, where every rank has gradients of the same parameters."""
    if len(grads) == 1 and grads[0] is not None:  # the commonest case: an RMSNorm's weight
        return [comm.all_reduce(_joined(grads), ctx.summation.group).wait()]
    used = [index for index, grad in enumerate(grads) if grad is not None]
    if used:
        total = comm.all_reduce(_joined([grads[i] for i in used]), ctx.summation.group).wait()
        pieces = total.split([grads[i].numel() for i in used])
        for place, index in enumerate(used):
            grads[index] = pieces[place]
    return grads


def _summed_for_any_rank(ctx: Any, grads: list[Any]) -> list[Any]:
    """Each gradient's sum over the group, or None if no rank has one.

    Each rank sends a place for every parameter, and fills an unused one with -0.0. Adding 0.0 to
    the rest removes any -0.0 from them. A sum is -0.0 only if all its terms are, so the one
    all-reduce also tells which parameters no rank has used.
    """
    identity, parameters = ctx.summation.identity, ctx.parameters
    unused = [index for index, grad in enumerate(grads) if grad is None]
    parts = list(grads)
    for index in unused:
        shape, dtype, *_ = parameters[index]
        parts[index] = torch.empty(shape, dtype=dtype, device=ctx.device)
    if identity is not None:
        identity = identity.to(parts[0].device)
        parts.append(identity)
    vector, sizes = _joined(parts), [part.numel() for part in parts]
    if not torch.compiler.is_compiling():
        vector.add_(0.0)
        places = vector.split(sizes) if unused else ()
        for index in unused:
            places[index].fill_(-0.0)

    total = comm.all_reduce(vector, ctx.summation.group).wait()
    if identity is not None:
        ranks = total[-1]
        assert_on_device(
            (total[-len(identity) :] == identity * ranks).all(),
            "the ranks of tp_group called different replicated modules, whose gradients would be "
            "added to each other: put the modules into one that chooses between them in its "
            "forward, and replicate and call that one",
        )
    idle = _unused_everywhere(total, sizes, unused)
    if all([parameter.dtype is parameters[0].dtype for parameter in parameters]):
        total = total.to(parameters[0].dtype)  # in one launch for all
    pieces = total.split(sizes)
    return [None if index in idle else pieces[index] for index in range(len(grads))]


def _unused_everywhere(total: Tensor, sizes: list[int], unused: list[int]) -> list[int]:
    """Return those of `unused` whose sum is -0.0, or none if the host must not wait to read it."""
    unused = [index for index in unused if sizes[index]]
    if not unused or (total.is_cuda and not can_read(total)):
        return []
    places = total.split(sizes)
    firsts = torch.stack([places[index][0] for index in unused])
    negative_zeros = ((firsts == 0) & firsts.signbit()).tolist()
    return [index for index, found in zip(unused, negative_zeros, strict=True) if found]


def new_stand_ins(summation: Summation, parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Make one new node, and return its stand-in for each parameter."""
    if torch.compiler.is_compiling():
        return SumGradients.apply(summation, *[operand(p) for p in parameters])
    if PIPELINING in sys.modules:
        parameters = [in_input_pass(parameter) for parameter in parameters]
    # A recomputed layer may make stand-ins where its forward got them from a scope.
    with hidden_from_selective_checkpointing():
        return SumGradients.apply(summation, *parameters)


def _nodes_behind(tensors: Sequence[Tensor], follow: Callable[[Any], bool]) -> Iterator[Any]:
    """Walk autograd's graph back from `tensors`, passing only the nodes that `follow` accepts."""
    waiting: deque[Any] = deque(tensor.grad_fn for tensor in tensors)
    seen: set[Any] = {None}
    while waiting:
        node = waiting.popleft()
        if node not in seen:
            seen.add(node)
            yield node
            if follow(node):
                waiting += [earlier for earlier, _ in node.next_functions]


def is_summed_later(tensor: Tensor) -> bool:
    """Whether torch's own operators made `tensor` from a stand-in whose gradient is summed."""
    nodes = _nodes_behind([tensor], follow=lambda node: not isinstance(node, BackwardCFunction))
    summations = (getattr(node, "summation", None) for node in nodes)
    return any(found is not None and found.group is not None for found in summations)


class _KeepInGraph(torch.autograd.Function):
    """A copy of `output`, whose backward leads on to the nodes behind `stand_ins`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *stand_ins: Tensor) -> Tensor:
        ctx.count = len(stand_ins)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, doutput: Any) -> tuple[Tensor | None, ...]:
        return doutput, *[None] * ctx.count


def keep_in_graph(output: Any, stand_ins: Sequence[Tensor]) -> Any:
    """Return a module's output so that backward is sure to reach the nodes of these stand-ins.

    A rank that used none of a node's stand-ins must still take part in its all-reduce.
    """
    if not stand_ins or torch.compiler.is_compiling():
        return output
    by_node: dict[Any, Tensor] = {stand_in.grad_fn: stand_in for stand_in in stand_ins}
    unreached = [
        stand_in
        for node, stand_in in by_node.items()
        if node.summation.group is not None
        and node not in nodes_since(creation_order(node), output)
    ]
    if not unreached:
        return output
    return map_tensors(
        lambda t: _KeepInGraph.apply(t, *unreached) if t.is_floating_point() else t, output
    )


def nodes_since(start: int, output: Any) -> Iterator[Any]:
    """Yield the nodes behind a module's output whose `creation_order` is `start` or more."""
    results = [leaf for leaf in leaves_of(output) if isinstance(leaf, Tensor)]
    behind = _nodes_behind(results, follow=lambda node: creation_order(node) >= start)
    return (node for node in behind if creation_order(node) >= start)
