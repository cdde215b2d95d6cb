"""Fused norms and gated activations for Hugging Face models, recognised as by `parallelize`."""

import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tpnorm.fused.dtensor_norm import on_shards
from tpnorm.hf.parallelize import fusions
from tpnorm.hf.parallelize.formulas import MLPFormula, NormFormula, mlp_formula, norm_formula
from tpnorm.kernels.spec import NormInputs
from tpnorm.ops import checks
from tpnorm.ops.norm.api import fused_norm, rms_norm
from tpnorm.torch_internals import child_slots, unwrap

__all__ = ["LlamaRMSNorm", "patch"]

ModelT = TypeVar("ModelT", bound=nn.Module)


# transformers initialises a module as a norm if its class has "RMSNorm" in its name.
class LlamaRMSNorm(nn.Module):
    """transformers' `LlamaRMSNorm`: it rounds to the input's dtype, then applies the weight."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        checks.check_integer("hidden_size", hidden_size)
        checks.check_number("eps", eps, 0)
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}"

    def forward(self, hidden_states: Tensor) -> Tensor:
        checks.check_tensor("hidden_states", unwrap(hidden_states))
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        norm = functools.partial(
            rms_norm, eps=self.variance_epsilon, round_before_weight=True, out_dtype=dtype
        )
        return on_shards(norm, hidden_states, self.weight)


class _FusedRMSNorm(nn.Module):
    """A norm after `patch`, with the rounding that it had before."""

    _formula: NormFormula

    def extra_repr(self) -> str:
        return f"eps={getattr(self, self._formula.eps_name)}"

    def forward(self, x: Tensor) -> Tensor:
        options = fusions.norm_options(self, x)

        def norm(x: Tensor, weight: Tensor | None) -> Tensor:
            return fused_norm(options, NormInputs(x, None, weight))[0]

        weight: Any = getattr(self, "weight", None)
        return on_shards(norm, x, weight)


class _GatedMLP(nn.Module):
    """A gated MLP after `patch`. It calls the projections, so adapters on them still run."""

    _formula: MLPFormula

    def forward(self, x: Tensor) -> Tensor:
        mlp = self._formula
        projected, down = [getattr(self, name)(x) for name in mlp.columns], getattr(self, mlp.row)
        if fusions.can_fuse_activation(self, projected[0]):
            return down(fusions.gated(mlp, projected))
        gate, up = projected if len(projected) == 2 else projected[0].chunk(2, -1)
        return down(getattr(self, mlp.activation_module)(gate) * up)


def _formula(name: str, module: nn.Module) -> NormFormula | MLPFormula | None:
    """Return the formula of an RMSNorm or a gated MLP, and None for any other module."""
    is_norm = any("RMSNorm" in kind.__name__ for kind in type(module).__mro__)
    if not (is_norm or {"gate_proj", "gate_up_proj"} & child_slots(module).keys()):
        return None
    where = f"model.{name}".rstrip(".")
    if "forward" in vars(module):
        raise ValueError(
            f"{where} has had its forward replaced, which would hide the fused one: "
            "call patch before device_map's hooks or another library's patches are applied"
        )
    formula = norm_formula(module) if is_norm else mlp_formula(module)
    takes_more = len(inspect.signature(module.forward).parameters) > 1
    if formula is None or takes_more or getattr(module, "bias", None) is not None:
        raise ValueError(
            f"{where} is an unknown norm or MLP, a {type(module).__name__}: patch fuses plain "
            "RMSNorms, and MLPs that are gated by SiLU or GELU"
        )
    return formula


def patch(model: ModelT) -> ModelT:
    """Fuse the RMSNorms and MLP activations of a model in place, and return it.

    Only each module's class changes, so it keeps its parameters, hooks and state_dict keys. A model
    with an RMSNorm or gated MLP that computes something else is refused before anything is changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    fused = (LlamaRMSNorm, _FusedRMSNorm, _GatedMLP)
    changes: list[tuple[Any, Any]] = [
        (module, formula)
        for name, module in model.named_modules()
        if type(module) not in fused and (formula := _formula(name, module)) is not None
    ]
    if not changes and not any(type(module) in fused for module in model.modules()):
        raise ValueError(f"model, a {type(model).__name__}, has no norm or MLP to fuse")
    for module, formula in changes:
        if isinstance(formula, MLPFormula):
            fusions.set_mlp_formula(module, formula)
            module.__class__ = _GatedMLP
        else:
            module.__class__, module._formula = _FusedRMSNorm, formula
    return model
