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
and its wait, backward does between the matching pair.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.linear import LinearCall
from tpnorm.fused.wire import SequenceWire
from tpnorm.interleave.shared import HalfMatmul, SharedByHalves
from tpnorm.ops.backend import quick_apply
from tpnorm.parallel import comm
from tpnorm.torch_internals import backward_will_run


class DeferredWire(SequenceWire):
    """The wire of one call of one linear, whose reduce only starts and whose gather has started."""

    def __init__(self, wire: SequenceWire) -> None:
        super().__init__(wire.group, wire.seq_dim)
        self._wire = wire.unfused()
        self._gathering: Any = None
        self._reducing: comm.Pending | None = None
        self._finisher: Callable[[], Any] = lambda: None  # the node that waits for its reduce

    # The linear calls these.

    def gather(self, x: Any, background: bool = False) -> Any:
        started, self._gathering = self._gathering, None
        return started or self._wire.gather(x, background)

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        """Start the reduce, and give the linear a tensor with only the result's shape."""
        self._reducing = self._wire.reduce(partial, background=True)
        finisher = self._finisher()
        if finisher is not None and not backward_will_run(finisher):  # as with `inputs=`
            self._reducing = comm.Pending(self._reducing.wait())
        shape = list(partial.shape)
        shape[self.seq_dim] //= self.group.size
        return comm.Pending(partial.as_strided(shape, [0] * len(shape)))

    # The nodes around the norm call these.

    def start_gather(self, node: Any, operand: Any) -> None:
        self._finisher = weakref.ref(node)
        self._gathering = self._wire.gather(operand, background=True)

    def finish_reduce(self) -> Tensor | None:
        reducing, self._reducing = self._reducing, None
        return None if reducing is None else reducing.wait()

    def abandon(self) -> None:
        """Wait for what an exception has left running. A checkpoint's recompute ends with one."""
        self.finish_reduce()
        if self._gathering is not None:
            self._gathering.wait()
            self._gathering = None


class DeferredLinear:
    """One half's call of a linear. As `Activation.around`, it runs that on a `DeferredWire`.

    Attributes:
        call: the linear's own `LinearCall`.
        bias: that of a row-parallel linear, which can be added only after the reduce.
    """

    def __init__(self, linear: Any, shared: SharedByHalves, is_row: bool) -> None:
        self.wire, self._shared, self._is_row = DeferredWire(linear._wire), shared, is_row
        self._start_gather = linear._start_gather
        self.call: LinearCall | None = None
        self.bias: Tensor | None = None
        self._node: Callable[[], Any] = lambda: None

    def __call__(
        self,
        function: Callable[..., Any],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: LinearCall,
        *sources: Any,
    ) -> Any:
        self.call = call
        if self._is_row:
            self.bias, bias = bias, None
        matmul: Any = HalfMatmul(call.matmul, self._shared)
        out = function(x, weight, bias, call._replace(matmul=matmul, wire=self.wire), *sources)
        node = (out if isinstance(out, Tensor) else out[0]).grad_fn
        if node is not None:
            self._node = weakref.ref(node)
        return out

    def prefetch(self, dout: Tensor) -> None:
        """Start the gather with which this call's backward begins, if that is going to run."""
        node = self._node()
        if node is not None and backward_will_run(node):
            node.prefetched = self._start_gather(node, dout)


class StartGather(torch.autograd.Function):
    """Starts the gather of a norm's output y. `operand` is y as the linear gathers it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, operand: Any, wire: DeferredWire) -> Tensor:
        ctx.wire = wire
        wire.start_gather(ctx, operand)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, _only_a_shape: Any) -> tuple[Tensor | None, ...]:
        return ctx.wire.finish_reduce(), None, None


class FinishReduce(torch.autograd.Function):
    """Waits for the reduce of a sublayer's output, of which `out` has only the shape.

    `wgrad_link` is the output of `FinishWgrads`. Taking it makes backward run that node.
    """

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        wgrad_link: Tensor | None,
        column: DeferredLinear,
        row: DeferredLinear,
    ) -> Tensor | None:
        ctx.linears = row, column
        ctx.call = row.call  # the gradient goes to that linear as it is, so a norm may measure it
        return row.wire.finish_reduce()

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        dout = dout.contiguous()  # once, for the gather and the linear
        for linear in ctx.linears:
            linear.prefetch(dout)
        dlink = dout.new_empty(0) if ctx.needs_input_grad[1] else None
        return dout, dlink, None, None


start_gather, finish_reduce = quick_apply(StartGather), quick_apply(FinishReduce)
