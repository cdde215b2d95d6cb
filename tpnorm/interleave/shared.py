"""What a linear's calls on the two halves of a batch share, and the node that ends their wgrads.

The halves share each cast of the weight. Their wgrads run on a second stream, where the later one
accumulates into the earlier one, and autograd gets the sum from `FinishWgrads`.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.matmul import MainGradMatmul, Matmul, add_matmul_, token_rows
from tpnorm.interleave.wgrad_stream import Job, WgradStream, may_write_in_background
from tpnorm.ops.backend import quick_apply
from tpnorm.parallel.parameters import Description
from tpnorm.parallel.pipelining import in_input_pass
from tpnorm.torch_internals import backward_will_run, parameter_slots, running_backward


class SharedByHalves:
    """Passes values between the two calls of one linear, within a forward or a backward pass.

    Whichever half comes first leaves a value, and the other takes it. Backward runs both halves or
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
        """Return what the other half has left in this pass, or None if this half is the first."""
        return self._left.pop((name, running_backward()), None)

    # The linear's backward calls these.

    def start_wgrad(self, matmul: Callable[..., None], *tensors: Tensor) -> None:
        """Run `matmul(*tensors)`, in the background if `FinishWgrads` will wait for it."""
        if self._will_be_finished():
            self._job = self._wgrads.start(matmul, *tensors)
        else:
            self._wait()
            matmul(*tensors)

    def after_wgrads(self, make_gradient: Callable[[], Tensor | None]) -> Tensor | None:
        """Return the weight's gradient, or None if `FinishWgrads` will give it to autograd."""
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

    # `FinishWgrads` calls these.

    def finish_at(self, node: Any) -> None:
        self._finisher = weakref.ref(node)  # the node holds this object

    def finish(self) -> Tensor | None:
        self._wait()
        self._finished_in = running_backward()
        make_gradient = self.take("gradient")
        return None if make_gradient is None else make_gradient()


class HalfMatmul:
    """Wraps the `Matmul` of one half's call, and shares work with that of the other half."""

    def __init__(self, matmul: Matmul, shared: SharedByHalves) -> None:
        self._matmul, self._shared = matmul, shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matmul, name)

    def cast_weight(self, weight: Tensor, for_dgrad: bool = False) -> Any:
        name = "weight for the dgrad" if for_dgrad else "weight"
        matrix = self._shared.take(name)
        if matrix is None:
            self._shared.leave(name, matrix := self._matmul.cast_weight(weight, for_dgrad))
        return matrix

    def wgrad(self, dout: Any, x: Any, weight: Description) -> Tensor | None:
        matmul = self._matmul
        if type(matmul) is Matmul:
            return self._accumulate(token_rows(dout).t(), token_rows(x), weight)
        if type(matmul) is MainGradMatmul and matmul.rearrangement is None:
            return self._add_to_main_grad(matmul, token_rows(dout).t(), token_rows(x))
        return matmul.wgrad(dout, x, weight)  # autograd adds those of FP8 and LoRA

    def _accumulate(self, dout: Tensor, x: Tensor, weight: Description) -> Tensor | None:
        shared = self._shared
        total = shared.take("dweight")
        if total is None:
            total = x.new_empty(dout.shape[0], x.shape[1])
            shared.start_wgrad(partial(add_matmul_, beta=0), total, dout, x)
            shared.leave("dweight", total)
            return None
        shared.start_wgrad(add_matmul_, total, dout, x)
        return shared.after_wgrads(partial(self._matmul.deliver, total, weight))

    def _add_to_main_grad(self, matmul: MainGradMatmul, dout: Tensor, x: Tensor) -> Tensor | None:
        shared, total = self._shared, matmul.main_grad()
        if may_write_in_background(total):
            shared.start_wgrad(add_matmul_, total, dout, x)
        else:
            add_matmul_(total, dout, x)
        if shared.take("added") is None:
            shared.leave("added", True)
            return None
        return shared.after_wgrads(matmul.dummy_gradient)


class FinishWgrads(torch.autograd.Function):
    """Backward waits for the wgrads of a sublayer's linears, and returns their gradients.

    Autograd runs nodes in the reverse order of their creation, so this one is made before the
    sublayer. Its output is an empty tensor, which a node after the sublayer must take as an input.
    """

    @staticmethod
    def forward(
        ctx: Any, linears: Sequence[SharedByHalves], beside: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.linears = linears
        for shared in linears:
            shared.finish_at(ctx)
        return beside.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _dlink: Any) -> tuple[Tensor | None, ...]:
        return None, None, *(shared.finish() for shared in ctx.linears)


_finish_wgrads = quick_apply(FinishWgrads)


def link_wgrads(
    shared: Sequence[SharedByHalves], linears: Sequence[Any], beside: Tensor
) -> Tensor | None:
    """Let the wgrads of these linears run in the background, and return `FinishWgrads`' output.

    That leaves out FP8, and a computed weight, which may be random and must not be read early.
    """
    trained = {
        of_linear: linear.weight
        for of_linear, linear in zip(shared, linears, strict=True)
        if "weight" in parameter_slots(linear) and not linear.fp8 and linear.weight.requires_grad
    }
    if not trained or not torch.is_grad_enabled():
        return None
    return _finish_wgrads(list(trained), beside.detach(), *map(in_input_pass, trained.values()))
