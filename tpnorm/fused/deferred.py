"""Collectives that start in one autograd node and end in another, with other work in between.

A linear normally waits for its own collectives. With a `DeferredWire`, two nodes around the norm
start and finish them, and each is the other's backward:

                 forward                          backward, read upwards
    row linear   matmul, start the reduce         wait for the gather, dgrad, wgrad
    FinishReduce wait for the reduce              start the gathers of both linears' backward
    norm
    StartGather  start the gather                 wait for the reduce
    column       wait for the gather, matmul      dgrad, start the reduce, wgrad

Autograd runs nodes in the reverse order of their creation. So whatever forward does between a start
and its wait, backward does between the matching pair. Beside the one compute stream run the
collectives, and the wgrads of `tpnorm.fused.relay`.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.matmul import Matmul
from tpnorm.fused.relay import Relay
from tpnorm.fused.wire import SequenceWire
from tpnorm.ops.backend import quick_apply
from tpnorm.parallel import comm
from tpnorm.torch_internals import backward_will_run


def placeholder(beside: Tensor, shape: list[int] | torch.Size) -> Tensor:
    """What passes through autograd for values that travel another way. It costs no launch."""
    return beside.as_strided(shape, [0] * len(shape))


class DeferredWire(SequenceWire):
    """The wire of one call of one linear."""

    relay: Relay | None = None  # for its matmuls, to those of the other half's call

    def __init__(self, wire: SequenceWire) -> None:
        super().__init__(wire.group, wire.seq_dim)
        self._wire = wire
        self._gathering: comm.Pending | None = None
        self._reducing: comm.Pending | None = None
        self._node: Callable[[], Any] = lambda: None
        self._head_start: Any = None
        self._finisher: Callable[[], Any] = lambda: None  # the node that waits for its reduce

    # For the linear

    def gather_then_forward(
        self, x: Tensor, matmul: Matmul, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        matmul.relay = self.relay
        return super().gather_then_forward(x, matmul, weight, bias)

    def forward_then_reduce(self, x: Tensor, matmul: Matmul, weight: Tensor) -> Tensor:
        matmul.relay = self.relay
        return super().forward_then_reduce(x, matmul, weight)

    def gather(self, x: Tensor, background: bool = False) -> comm.Pending:
        started, self._gathering = self._gathering, None
        return started or self._wire.gather(x, background)

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        self._reducing = self._wire.reduce(partial, background=True)
        finisher = self._finisher()
        if finisher is not None and not backward_will_run(finisher):  # as with `inputs=`
            self._reducing = comm.Pending(self._reducing.wait())
        shape = list(partial.shape)
        shape[self.seq_dim] //= self.group.size
        return comm.Pending(placeholder(partial, shape))

    def offer_head_start(self, node: Any, begin: Callable[[Any, Tensor], Any]) -> None:
        self._node, self._begin = weakref.ref(node), begin  # the node holds this wire

    def take_head_start(self) -> Any:
        begun, self._head_start = self._head_start, None
        return begun

    # For the nodes around the norm

    def start_gather(self, node: Any, x: Tensor) -> None:
        self._finisher = weakref.ref(node)
        self._gathering = self._wire.gather(x, background=True)

    def finish_reduce(self) -> Tensor | None:
        reducing, self._reducing = self._reducing, None
        return None if reducing is None else reducing.wait()

    def begin_backward(self, dout: Tensor) -> None:
        node = self._node()
        if node is not None and backward_will_run(node):
            self._head_start = self._begin(node, dout)

    def abandon(self) -> None:
        """Wait for what an exception has left running. A checkpoint's recompute ends with one."""
        self.finish_reduce()
        if self._gathering is not None:
            self._gathering.wait()
            self._gathering = None


class Reducing(NamedTuple):
    """A row-parallel linear's output while its reduce-scatter runs."""

    placeholder: Tensor
    bias: Tensor | None  # still to be added


class StartGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, payload: Tensor, wire: DeferredWire) -> Tensor:
        """`payload` is y as the linear will gather it, which may be in FP8."""
        ctx.wire = wire
        wire.start_gather(ctx, payload)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, _placeholder: Any) -> tuple[Tensor | None, ...]:
        return ctx.wire.finish_reduce(), None, None


class FinishReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        wgrad_ticket: Tensor | None,
        opening: DeferredWire,
        closing: DeferredWire,
    ) -> Tensor | None:
        """The two wires are those of the sublayer's linears. The ticket only ties its node in."""
        ctx.wires = closing, opening
        return closing.finish_reduce()

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        dout = dout.contiguous()  # once, for the gather and the linear
        for wire in ctx.wires:
            wire.begin_backward(dout)
        dticket = dout.new_empty(0) if ctx.needs_input_grad[1] else None
        return dout, dticket, None, None


start_gather, finish_reduce = quick_apply(StartGather), quick_apply(FinishReduce)
