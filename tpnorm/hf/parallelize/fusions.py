"""The forwards that take the place of those which `formulas.py` has recognised."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.fused.activation import Gate, recompute_norm
from tpnorm.fused.split_norm import split_norm
from tpnorm.hf.parallelize.formulas import MLPFormula, NormFormula
from tpnorm.hf.parallelize.linears import Sources, row
from tpnorm.hf.parallelize.parameters import Activity, Cut, own_share
from tpnorm.hf.parallelize.split_tensor import from_own_tokens, has_own_tokens, own_tokens, whole
from tpnorm.hf.parallelize.sublayers import group_of_module, joint_columns, linear_forward
from tpnorm.kernels.spec import GatedInputs, GatedSpec, NormInputs
from tpnorm.ops.backend import uses_triton
from tpnorm.ops.gated.api import fused_gate
from tpnorm.ops.norm.api import fused_norm
from tpnorm.ops.norm.arguments import NormOptions
from tpnorm.parallel.group import Group
from tpnorm.torch_internals import (
    FSDP_MARK,
    backward_hook_slots,
    forward_hook_slots,
    has_own_hooks,
    parameter_slots,
    saved_tensor_hook,
)


def norm_options(module: Any, x: Tensor) -> NormOptions:
    formula: NormFormula = module._formula
    weight = parameter_slots(module).get("weight", vars(module).get("weight"))
    promotes = formula.promotes and weight is not None
    return NormOptions(
        centered=formula.centered,
        eps=getattr(module, formula.eps_name),
        zero_centered=formula.zero_centered,
        round_before_weight=formula.round_before_weight,
        out_dtype=torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype,
        backend=None,
    )


def norm_forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """A fused norm. On this rank's tokens, its output tells the linears how to recompute it."""
    weight = parameter_slots(module).get("weight")
    if len(args) != 1 or kwargs or (weight is not None and args[0].shape[-1:] != weight.shape):
        return type(module).forward(module, *args, **kwargs)
    x, options = args[0], norm_options(module, args[0])
    if not has_own_tokens(x):
        vectors = [getattr(module, name, None) for name in ("weight", "bias")]
        return fused_norm(options, NormInputs(whole(x), None, *vectors))[0]
    group = x.contents.split.group
    local, weight, bias = (
        own_tokens(x, group),
        own_share(module, "weight"),
        own_share(module, "bias"),
    )
    y = from_own_tokens(
        fused_norm(options, NormInputs(local, None, weight, bias))[0], x.shape[:-1], group
    )
    if torch.is_grad_enabled():
        if FSDP_MARK in vars(module):  # a linear of another unit may need them once they are freed
            weight, bias = [None if vector is None else vector.clone() for vector in (weight, bias)]
        recompute = recompute_norm(options, local, y.dtype)
        y.contents.recompute = Sources(
            recompute, (local, weight, bias, None, None), saved_tensor_hook()
        )
    return y


class AcrossHeads(NamedTuple):
    features: Cut
    group: Group
    activity: Activity


def split_norm_forward(module: Any, x: Tensor) -> Tensor:
    """A norm across the heads of all ranks, as in OLMo."""
    cut, group, activity = module._across
    if not activity.calls:
        return norm_forward(module, x)
    width = max([run.stop for runs in cut.runs for run in runs])
    share = None
    if sum(map(cut.width, range(group.size))) > width:  # a KV head on several ranks counts once
        holders = torch.zeros(width, device=x.device)
        for run in (run for runs in cut.runs for run in runs):
            holders[run.start : run.stop] += 1
        share = cut.take(1 / holders, group.rank)
    weight, bias = own_share(module, "weight"), own_share(module, "bias")
    return split_norm(
        x, weight, bias, norm_options(module, x), width=width, group=group, share=share
    )


def set_mlp_formula(module: nn.Module, formula: MLPFormula) -> None:
    module.__dict__["_formula"] = formula
    module.__dict__["_activation_class"] = type(getattr(module, formula.activation_module))


def can_fuse_activation(module: Any, projected: Tensor | None = None) -> bool:
    """Whether an MLP's activation is still the one that was recognised. If not, this warns."""
    activation = getattr(module, module._formula.activation_module)
    is_same = type(activation) is module._activation_class and not has_own_hooks(activation)
    if is_same and not isinstance(projected, DTensor):
        return True
    if not torch.compiler.is_compiling():
        warnings.warn(
            "an MLP's activation runs unfused: its module has hooks or has been replaced, or the "
            "projection before it returns DTensors",
            stacklevel=1,
        )
    return False


def gated(formula: MLPFormula, projected: Sequence[Tensor]) -> Tensor:
    """Return `activation(gate) * up` from the outputs of the formula's columns."""
    spec = GatedSpec(formula.activation, uses_triton(projected[0], None))
    return fused_gate(spec, GatedInputs(*projected))


def _is_unobserved(linear: nn.Module) -> bool:
    forward = getattr(vars(linear).get("forward"), "__func__", None)
    has_hooks = any(map(len, (*forward_hook_slots(linear), *backward_hook_slots(linear))))
    return forward is linear_forward and not has_hooks


def mlp_forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """A gated MLP that saves only gate and up. It calls a linear that has a hook or an adapter."""
    mlp: MLPFormula = module._formula
    if len(args) != 1 or kwargs or not can_fuse_activation(module):
        return type(module).forward(module, *args, **kwargs)
    columns, down = [getattr(module, name) for name in mlp.columns], getattr(module, mlp.row)
    if all(map(_is_unobserved, columns)):
        projected = [joint_columns(columns, args[0])[0]]
    else:
        projected = [linear(args[0]) for linear in columns]
    if len(projected) > 1 or not _is_unobserved(down):
        return down(gated(mlp, projected))
    gate = Gate(GatedSpec(mlp.activation, uses_triton(projected[0], None)))
    weight, bias = own_share(down, "weight"), own_share(down, "bias")
    return row(projected[0], weight, bias, group_of_module(down), gate)
