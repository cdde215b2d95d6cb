"""Muon for the layers' matrices, and AdamW for the other parameters."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw as adamw_step

from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend
from tpnorm.optim import newton_schulz
from tpnorm.optim.pieces import Stack, stacks_of
from tpnorm.optim.rounds import ROUND_ELEMENTS, Round, plan_rounds
from tpnorm.optim.weights import muon_weights
from tpnorm.parallel.group import Group
from tpnorm.parallel.state import entries
from tpnorm.torch_internals import devices_served, unwrap

_Options = dict[str, Any]  # one of `param_groups`
# What multiplies the rate of a matrix with so many rows and columns, by torch's names.
_RATE_SCALES: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` on each whole matrix of a sharded model, and AdamW for the rest.

    Muon takes the weights of linear layers and experts. Each of q, k, v, gate and up is a matrix of
    its own, however it is packed and split, and just one of the ranks that hold it orthogonalises
    it. AdamW takes embeddings, the head, routers, norms and biases. All ranks must call `step`.

    `param_groups` has Muon's matrices, marked by `use_muon`, then AdamW's, and then the vectors.
    Every state tensor but `step` is split as its parameter is.

    Args:
        model: the model, after any `fully_shard`, or this rank's pipeline stages. Frozen
            parameters are left out.
        lr: the rate. With the default `adjust_lr_fn`, one that suits AdamW suits Muon too.
        weight_decay: decoupled, and not on vectors.
        momentum, nesterov, ns_steps, adjust_lr_fn: as in `torch.optim.Muon`.
        adamw: further modules or parameters for AdamW.
        adamw_lr, betas, eps: AdamW's settings. Its rate is `lr` by default.
        dp_group: replicas whose gradients you reduce yourself, so that they share the work too.
            Those of DDP, FSDP2 and `cp_group` are found without it.
    """

    gathers_whole_matrices = True  # so `tpnorm.parallel.optimizers` lets it have plain shards

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
        adamw: Iterable[nn.Module | Tensor] = (),
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        dp_group: ProcessGroup | DeviceMesh | None = None,
        backend: Backend = None,
    ) -> None:
        if isinstance(model, Sequence) and all(isinstance(part, nn.Module) for part in model):
            model = nn.ModuleList(model)
        if not isinstance(model, nn.Module):
            raise TypeError(
                "model must be the nn.Module itself, which knows how its parameters are split, "
                f"got {type(model).__name__}"
            )
        self._dp_group = Group(dp_group, "dp_group")
        self._model, self._backend = model, check_backend(backend)
        self._plans: dict[tuple[int, ...], list[Round]] = {}

        parameters = {e.tensor: e.name for e in entries(model) if e.tensor.requires_grad}
        frozen = {p for p in model.parameters() if not p.requires_grad}
        of_muon = muon_weights(model, self._dp_group, frozen | _parameters_of(adamw, model))
        matrices = [p for p in parameters if p in of_muon]
        if not matrices:
            raise ValueError(
                "model has no linear layer whose weight is left for Muon to train, as with LoRA: "
                "use torch.optim.AdamW"
            )
        # The experts' biases are stacked, and so have two dimensions.
        decays = {p: p.dim() > 1 and not name.endswith("bias") for p, name in parameters.items()}
        rest = [p for p in parameters if p not in of_muon]
        of_adamw = {"lr": lr if adamw_lr is None else adamw_lr}
        groups: list[_Options] = [
            {"params": matrices, "use_muon": True},
            {"params": [p for p in rest if decays[p]], **of_adamw},
            {"params": [p for p in rest if not decays[p]], **of_adamw, "weight_decay": 0.0},
        ]
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "use_muon": False,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "eps": eps,
            "fused": True,  # so `load_state_dict` puts each `step` on its parameter's device
        }
        super().__init__([group for group in groups if group["params"]], defaults)

    def add_param_group(self, param_group: _Options) -> None:
        """Add parameters for AdamW, or with `"use_muon": True` more of the model's matrices."""
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_model": self._model, "_dp_group": self._dp_group, "_backend": self._backend}
        return super().__getstate__() | own | {"_plans": {}}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        _refuse_main_grads(p for options in self.param_groups for p in options["params"])
        plans = [self._plan(o["params"]) if o["use_muon"] else None for o in self.param_groups]
        for options, rounds in zip(self.param_groups, plans, strict=True):
            grads = {p: _local_grad(p) for p in options["params"] if p.grad is not None}
            if rounds is None:
                self._step_adamw(options, grads)
            else:
                self._step_muon(options, grads, rounds)
        return loss

    def _plan(self, parameters: list[Tensor]) -> list[Round]:
        """Return the rounds for these parameters.

        They are planned at the first step, by when any DDP is in place. They do not depend on which
        parameters have a gradient, so that the ranks always run the same collectives.
        """
        key = tuple(map(id, parameters))
        if key not in self._plans:
            others = set[Tensor](self._model.parameters()) - set(parameters)
            weights = muon_weights(self._model, self._dp_group, without=others)
            stacks: list[Stack] = []
            for parameter in parameters:
                if parameter not in weights:
                    raise ValueError(
                        f"Muon has a parameter of shape {tuple(parameter.shape)} that is not one "
                        "of its model's matrices: build it after fully_shard and to_empty"
                    )
                own = list(stacks_of(parameter, weights[parameter], ROUND_ELEMENTS))
                _check_reachable(weights[parameter].name, parameter, own)
                stacks += own
            self._plans[key] = plan_rounds(stacks)
        return self._plans[key]

    def _step_muon(
        self, options: _Options, grads: dict[Tensor, Tensor], rounds: list[Round]
    ) -> None:
        lr, scale = float(options["lr"]), _RATE_SCALES[options["adjust_lr_fn"]]
        for parameter, grad in grads.items():
            if not (state := self.state[parameter]):
                state["momentum_buffer"] = torch.zeros_like(parameter)
            unwrap(state["momentum_buffer"]).lerp_(grad, 1 - options["momentum"])
            if options["weight_decay"]:
                unwrap(parameter).mul_(1 - lr * options["weight_decay"])

        for one in rounds:
            piece_of = partial(self._direction, options, grads)
            owned = one.gather(piece_of, newton_schulz.input_dtype(one.device))
            dtype = newton_schulz.output_dtype(one.device)
            owned = self._orthogonalise(owned, options["ns_steps"], dtype)
            for stack, update in one.scatter(owned, dtype).items():
                if stack.parameter in grads:
                    for change, weight in stack.matching_views(update, unwrap(stack.parameter)):
                        weight.add_(change, alpha=-lr * scale(*stack.shape[1:]))

    def _direction(self, options: _Options, grads: dict[Tensor, Tensor], stack: Stack) -> Tensor:
        """Return this rank's piece of the momentum that is to be orthogonalised."""
        local = unwrap(stack.parameter)
        dtype = newton_schulz.input_dtype(local.device)
        piece = torch.empty(stack.piece_shape, dtype=dtype, device=local.device)
        if stack.parameter not in grads:
            return piece.zero_()
        shards = grads[stack.parameter], unwrap(self.state[stack.parameter]["momentum_buffer"])
        for out, grad, momentum in stack.matching_views(piece, *shards):
            if options["nesterov"]:
                torch.lerp(grad, momentum, options["momentum"], out=out)
            else:
                out.copy_(momentum)
        return piece

    def _orthogonalise(
        self, owned: dict[Stack, Tensor], steps: int, dtype: torch.dtype
    ) -> dict[Stack, Tensor]:
        """Return the updates of the `owned` stacks, with one batch for each shape."""
        updates: dict[Stack, Tensor] = {}
        for shape in dict.fromkeys(stack.shape[1:] for stack in owned):
            batch = [stack for stack in owned if stack.shape[1:] == shape]
            results = newton_schulz.orthogonalise(
                [owned.pop(stack) for stack in batch],
                steps=steps,
                dtype=dtype,
                backend=self._backend,
            )
            updates.update(zip(batch, results, strict=True))
        return updates

    def _step_adamw(self, options: _Options, grads: dict[Tensor, Tensor]) -> None:
        for parameter in grads:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        states = [self.state[parameter] for parameter in grads]
        adamw_step(
            [unwrap(parameter) for parameter in grads],
            list(grads.values()),
            [unwrap(state["exp_avg"]) for state in states],
            [unwrap(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            lr=options["lr"],
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            maximize=False,
        )


def _check_options(options: _Options) -> None:
    checks.check_number("lr", float(options["lr"]), 0)
    for name in ("weight_decay", "eps"):
        checks.check_number(name, options[name], 0)
    if len(betas := options["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, got {betas!r}")
    for name, value in (("momentum", options["momentum"]), *(("betas", b) for b in betas)):
        if not 0 <= value < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, got {value}")
    checks.check_flags(nesterov=options["nesterov"])
    checks.check_integer("ns_steps", options["ns_steps"])
    checks.check_number("ns_steps", options["ns_steps"], 1, 99)
    if options["adjust_lr_fn"] not in _RATE_SCALES:
        raise ValueError(
            f"adjust_lr_fn must be 'match_rms_adamw' or 'original', got {options['adjust_lr_fn']!r}"
        )


def _parameters_of(named: Iterable[nn.Module | Tensor], model: nn.Module) -> set[Tensor]:
    """Return the parameters that `adamw` names, all of which must be the model's."""
    found: set[Tensor] = set()
    for item in [named] if isinstance(named, nn.Module | Tensor) else named:
        if not isinstance(item, nn.Module | Tensor):
            raise TypeError(f"adamw must hold modules or parameters, got {type(item).__name__}")
        found.update(item.parameters() if isinstance(item, nn.Module) else [item])
    if not found <= set(model.parameters()):
        raise ValueError("adamw has a parameter that is not the model's")
    return found


def _refuse_main_grads(parameters: Iterable[Tensor]) -> None:
    if any(p.grad is None and p.requires_grad and "main_grad" in vars(p) for p in parameters):
        raise ValueError(
            "a weight has a main_grad and no grad, so it would not train: Muon reads grad, as "
            "torch's optimizers do, so set `weight.grad = weight.main_grad` before the step"
        )


def _check_reachable(name: str, parameter: Tensor, stacks: list[Stack]) -> None:
    """Refuse a weight whose other parts Muon cannot fetch."""
    if getattr(parameter, "tensor_model_parallel", False) and not any(s.cuts for s in stacks):
        raise ValueError(
            f"{name} is marked as one rank's shard, and tpnorm does not know the others: split it "
            "with tpnorm.shard_parameter, or name it in `adamw`"
        )
    device = unwrap(parameter).device.type
    for cut in stacks[0].cuts if stacks else ():
        if device not in devices_served(cut.group.process_group):
            raise ValueError(
                f"{name} is on {device}, which its process group does not serve: Muon does not "
                "work with weights that are offloaded"
            )


def _local_grad(parameter: Tensor) -> Tensor:
    """Return this rank's part of the gradient, with the dtype and strides of the parameter's."""
    grad: Any = parameter.grad
    if isinstance(parameter, DTensor) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)  # such as a Partial one
    grad, local = unwrap(grad), unwrap(parameter)
    if grad.is_sparse:
        raise ValueError("Muon and AdamW take no sparse gradients")
    is_alike = grad.dtype is local.dtype and grad.stride() == local.stride()
    return grad if is_alike or not local.numel() else torch.empty_like(local).copy_(grad)
