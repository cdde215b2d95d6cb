"""What a linear's calls on the two halves of a batch share, and the node that ends their wgrads."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.wgrad_stream import Job, WgradStream
from tpnorm.ops.backend import quick_apply
from tpnorm.torch_internals import backward_will_run, running_backward

MakeGradient = Callable[[], Tensor | None]


class Relay:
    """Passes tensors between the two calls, within one pass.

    Whichever half comes first leaves a tensor, and the other takes it. Backward runs both halves or
    neither, since their outputs are joined.
    """

    def __init__(self, wgrads: WgradStream) -> None:
        self._left: dict[tuple[str, int | None], Any] = {}
        self._wgrads = wgrads
        self._job: Job | None = None
        self._finisher: Callable[[], Any] = lambda: None  # the `FinishWgrads` node
        self._finished_in: int | None = None  # the backward pass in which that last ran

    def leave(self, name: str, value: Any) -> None:
        self._left[name, running_backward()] = value

    def take(self, name: str) -> Any:
        """None for the first half, also after a backward pass that was interrupted."""
        return self._left.pop((name, running_backward()), None)

    # For the linear's backward

    def start_wgrad(self, matmul: Callable[..., None], *tensors: Tensor) -> None:
        """Run `matmul(*tensors)`, in the background if a later node will wait for it."""
        if self._will_be_finished():
            self._job = self._wgrads.start(matmul, *tensors)
        else:
            self._wait()
            matmul(*tensors)

    def after_wgrads(self, make_gradient: MakeGradient) -> Tensor | None:
        """The weight's gradient, or None if that later node will give it to autograd."""
        if self._will_be_finished():
            self.leave("gradient", make_gradient)
            return None
        self._wait()
        return make_gradient()

    def _will_be_finished(self) -> bool:
        node = self._finisher()
        if node is None or self._finished_in == running_backward():
            return False
        return backward_will_run(node)

    def _wait(self) -> None:
        if self._job is not None:
            self._job.wait()

    # For the node

    def finish_at(self, node: Any) -> None:
        self._finisher = weakref.ref(node)  # the node holds this relay

    def finish(self) -> Tensor | None:
        self._wait()
        self._finished_in = running_backward()
        make_gradient = self.take("gradient")
        return None if make_gradient is None else make_gradient()


class FinishWgrads(torch.autograd.Function):
    """Backward waits for the wgrads of a sublayer's linears, and returns their gradients.

    Autograd runs nodes in the reverse order of their creation, so this one is made before the
    sublayer. Its output is an empty ticket, which a node after the sublayer must take.
    """

    @staticmethod
    def forward(ctx: Any, relays: Sequence[Relay], beside: Tensor, *weights: Tensor) -> Tensor:
        ctx.relays = relays
        for relay in relays:
            relay.finish_at(ctx)
        return beside.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _ticket: Any) -> tuple[Tensor | None, ...]:
        return None, None, *(relay.finish() for relay in ctx.relays)


_finish_wgrads = quick_apply(FinishWgrads)


def wgrad_ticket(weights: dict[Relay, Tensor], beside: Tensor) -> Tensor | None:
    """Let the wgrads of these weights run in the background. See `FinishWgrads`."""
    trained = {relay: weight for relay, weight in weights.items() if weight.requires_grad}
    if not trained or not torch.is_grad_enabled():
        return None
    return _finish_wgrads(list(trained), beside.detach(), *trained.values())
