"""Recognises the modules that one of tpnorm's ops computes, by what they do.

A module must give the op's results and gradients on random inputs, and call no torch function but
those that the formula needs. So a clamp or branch that those inputs do not reach rules it out too.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpnorm.checkpointing.override import overridden
from tpnorm.hf.parallelize.twin import Observer, differs, seeded
from tpnorm.ops.experts.api import experts_swiglu
from tpnorm.ops.norm.api import layer_norm, rms_norm

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_CASTS = {"get", "to", "float", "type", "type_as", "contiguous", "size", "dim"}
_ARITHMETIC = {"add", "radd", "sub", "mul", "rmul", "div", "truediv", "pow", "square"}
_OF_NORMS = _CASTS | _ARITHMETIC | {"mean", "var", "sqrt", "rsqrt", "layer_norm", "rms_norm"}
_OF_ROPE = _CASTS | {"unsqueeze", "getitem", "chunk", "cat", "neg", "mul", "add"}
_OF_MLPS = _ARITHMETIC | {"get", "linear", "silu", "gelu", "tanh", "chunk"}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def _tried(check: Callable[[], Any]) -> Any:
    with seeded(torch.device("cpu")):
        try:
            return check()
        except Exception:  # the module takes other arguments or shapes
            return None


class NormFormula(NamedTuple):
    eps_name: str
    centered: bool
    zero_centered: bool
    round_before_weight: bool = False
    promotes: bool = False  # the output's dtype is the wider of the input's and the weight's


def _call_norm(module: nn.Module, x: Tensor, vectors: dict[str, Tensor], training: bool) -> Tensor:
    with ExitStack() as stack:
        for name, value in {**vectors, "training": training}.items():
            stack.enter_context(overridden(module, name, value))
        return module.forward(x)


def _norm_formula(module: Any, eps_name: str, shape: tuple[int, ...]) -> NormFormula | None:
    names = [name for name, _ in module.named_parameters()]
    vectors = {name: torch.randn(shape[-1], requires_grad=True) for name in names}
    # The rows have all sizes, since eps shows only in small ones.
    sizes = torch.logspace(-5, 3, 8).view(8, *[1] * (len(shape) - 1))
    x = ((torch.randn(shape) + 0.5) * sizes).requires_grad_()
    upstream = torch.randn(shape) * sizes.clamp(min=1e-3)

    def results(y: Tensor) -> list[Tensor]:
        return [y, *torch.autograd.grad(y, [x, *vectors.values()], upstream)]

    def fused(formula: NormFormula, x: Tensor, vectors: dict[str, Any]) -> Tensor:
        return (layer_norm if formula.centered else rms_norm)(
            x,
            **vectors,
            eps=getattr(module, eps_name),
            zero_centered=formula.zero_centered,
            round_before_weight=formula.round_before_weight,
            backend="torch",
        )

    with Observer() as observer:
        outputs = [_call_norm(module, x, vectors, training) for training in (False, True)]
    if not observer.names <= _OF_NORMS or differs(*outputs):
        return None
    expected = results(outputs[0])
    for centered, zero_centered in itertools.product(
        (False, True), (False, True)[: 1 + bool(names)]
    ):
        formula = NormFormula(eps_name, centered, zero_centered)
        if not any(map(differs, results(fused(formula, x, vectors)), expected)):
            break
    else:
        return None

    x, halves = x.detach().bfloat16(), {name: v.detach().bfloat16() for name, v in vectors.items()}
    in_halves = _call_norm(module, x, halves, training=False)
    if in_halves.dtype is not x.dtype:
        return None
    choices = [formula._replace(round_before_weight=rounds) for rounds in (False, True)]
    formula = min(choices, key=lambda choice: int((fused(choice, x, halves) != in_halves).sum()))
    if "layer_norm" in observer.names or "rms_norm" in observer.names:
        return formula
    return formula._replace(promotes=_call_norm(module, x, vectors, False).dtype is not x.dtype)


def norm_formula(module: nn.Module, dims: int = 3) -> NormFormula | None:
    """Return which norm over the last of `dims` dimensions the module computes, if any."""
    eps_name = next((name for name in _EPS_NAMES if type(vars(module).get(name)) is float), None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if eps_name is None or set(shapes) not in (set(), {"weight"}, {"weight", "bias"}):
        return None
    if any([len(shape) != 1 for shape in shapes.values()]) or list(module.buffers()):
        return None
    width = (shapes.get("weight") or getattr(module, "normalized_shape", None) or (24,))[-1]
    return _tried(partial(_norm_formula, module, eps_name, (8, *[3] * (dims - 2), width)))


class MLPFormula(NamedTuple):
    """`row(activation(gate) * up)`, by the names of the module's children."""

    columns: tuple[str, ...]  # gate and up, or one linear that gives `[gate | up]`
    row: str
    activation: str
    activation_module: str


class _WithoutHooks(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.run = partial(type(module).forward, module)

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x)


def _mlp_formula(module: nn.Module, linears: Sequence[str], other: str) -> MLPFormula | None:
    """Try the module with narrow linears, of which the last in `linears` is the row."""
    *columns, row = linears
    narrow = {name: nn.Linear(8, 24 // len(columns)) for name in columns} | {row: nn.Linear(12, 8)}
    x = (torch.randn(4, 5, 8) * torch.logspace(-1, 1, 4)[:, None, None]).requires_grad_()
    with ExitStack() as stack, Observer() as observer:
        stack.enter_context(overridden(module, other, _WithoutHooks(getattr(module, other))))
        for name, value in {**narrow, "training": True}.items():
            stack.enter_context(overridden(module, name, value))
        expected = module.forward(x)
    gate, up = torch.cat([narrow[name](x) for name in columns], -1).chunk(2, -1)
    results = {name: narrow[row](act(gate) * up) for name, act in ACTIVATIONS.items()}
    best = min(results, key=lambda name: float((results[name] - expected).detach().norm()))
    upstream = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, x, upstream)[0] for y in (results[best], expected)]
    if not observer.names <= _OF_MLPS or differs(results[best], expected) or differs(*grads):
        return None
    return MLPFormula(tuple(columns), row, best, other)


def mlp_formula(module: nn.Module) -> MLPFormula | None:
    """Return the formula of a module that is a gated MLP and nothing else, or None."""
    children = dict(module.named_children())
    linears = [name for name, child in children.items() if hasattr(child, "in_features")]
    others = [name for name in children if name not in linears]
    if len(linears) not in (2, 3) or len(others) != 1 or list(module.parameters(recurse=False)):
        return None
    if list(children[others[0]].parameters()):
        return None
    orders = itertools.permutations(linears)
    found = (_tried(partial(_mlp_formula, module, order, others[0])) for order in orders)
    return next(filter(None, found), None)


class ExpertsFormula(NamedTuple):
    activation: str
    clamp: float | None
    interleaved: bool
    transposed: bool  # the weights are `[experts, in, out]`

    def apply(
        self, x: Tensor, chosen: Tensor, weights: Tensor, parameters: Sequence[Any], **options: Any
    ) -> Tensor:
        """Run `experts_swiglu` with the `EXPERT_PARAMETERS` as transformers stores them."""
        gate_up, down, gate_up_bias, down_bias = parameters
        return experts_swiglu(
            x,
            chosen,
            weights,
            gate_up.mT if self.transposed else gate_up,
            down.mT if self.transposed else down,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=self.activation,
            clamp=self.clamp,
            interleaved=self.interleaved,
            **options,
        )


EXPERT_PARAMETERS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def _experts_formula(module: Any) -> ExpertsFormula | None:
    """Try the module with narrow experts, each of which gets tokens of all sizes."""
    count, hidden, ffn = len(module.down_proj), 8, 12
    transposed = bool(getattr(module, "is_transposed", False))
    shapes = [(2 * ffn, hidden), (hidden, ffn), (2 * ffn,), (hidden,)]
    parameters: dict[str, Any] = {
        name: torch.randn(count, *shape[:: -1 if transposed else 1], requires_grad=True)
        for name, shape in zip(EXPERT_PARAMETERS, shapes, strict=True)
        if getattr(module, name, None) is not None
    }
    sizes = torch.logspace(-1, 3, 5).repeat(count)[:, None]
    x = (torch.randn(len(sizes), hidden) * sizes).requires_grad_()
    chosen = (torch.arange(len(x))[:, None] // 5 + torch.arange(min(count, 2))) % count
    weights = torch.rand(chosen.shape, requires_grad=True)
    widths = {"hidden_size": hidden, "hidden_dim": hidden}
    widths |= {"intermediate_size": ffn, "intermediate_dim": ffn}
    with ExitStack() as stack, Observer() as observer:
        for name, value in {**parameters, **widths, "training": True}.items():
            stack.enter_context(overridden(module, name, value))
        expected = module.forward(x, chosen, weights)
    if observer.drops:
        return None
    scale = 1 / expected.detach().norm(dim=1, keepdim=True)
    upstream = torch.randn_like(expected) * scale

    def results(y: Tensor) -> list[Tensor]:
        return [y * scale, *torch.autograd.grad(y, [x, weights, *parameters.values()], upstream)]

    wanted, best, least = results(expected), None, math.inf
    limits = [getattr(module, name, None) for name in ("limit", "swiglu_limit")]
    clamp = next(filter(None, limits), math.inf) if "clamp" in observer.names else None
    for activation, interleaved in itertools.product((*ACTIVATIONS, "gpt_oss"), (False, True)):
        formula = ExpertsFormula(activation, clamp, interleaved, transposed)
        operands = [parameters.get(name) for name in EXPERT_PARAMETERS]
        y = formula.apply(x, chosen, weights, operands, backend="torch")
        error = float(((y - expected).detach() * scale).norm())
        if error < least and not differs(y * scale, wanted[0]):
            best, least = None if any(map(differs, results(y), wanted)) else formula, error
    return best if clamp != math.inf else None


def experts_formula(module: nn.Module) -> ExpertsFormula | None:
    """Return what a module that takes `(x, chosen experts, their weights)` computes, if known."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not set(EXPERT_PARAMETERS[:2]) <= set(shapes) <= set(EXPERT_PARAMETERS):
        return None
    counts = {shape[0] for shape in shapes.values()} | {getattr(module, "num_experts", None)}
    if len(counts) > 1 or list(module.buffers()):
        return None
    return _tried(partial(_experts_formula, module))


ROPE = "apply_rotary_pos_emb"


def has_plain_rope(module: nn.Module) -> bool:
    """Whether the module's forward calls a `ROPE` that pairs each head's two halves."""
    forward: Any = type(module).forward
    if "forward" in vars(module) or ROPE not in forward.__code__.co_names:
        return False

    def check() -> bool:
        heads, (cos, sin) = torch.randn(2, 2, 3, 5, 8), torch.randn(2, 2, 5, 8)
        first, second = heads.chunk(2, -1)
        expected = heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        operands = [*heads, cos, sin]
        with Observer() as observer:
            rotated = forward.__globals__[ROPE](*operands)
        return observer.names <= _OF_ROPE and not differs(torch.stack(rotated), expected)

    return bool(_tried(check))
