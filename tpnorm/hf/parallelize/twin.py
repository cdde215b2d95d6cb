"""A copy of a model on which to try things: the same code and shapes, and random weights.

Random weights show what real ones may hide, such as a branch behind a gate that starts at zero. A
large one is a strided view of a short vector, so the twin of any model fits on one device.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpnorm.torch_internals import leaves_of

_LARGEST_DENSE = 2**16
# Relative errors that count as rounding. Both sides of a comparison run much the same matmuls.
_TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 3e-2}


def differs(actual: Any, expected: Any) -> bool:
    """Whether two tensors differ by more than rounding, or are not finite."""
    if actual.shape != expected.shape:
        return True
    if not expected.is_floating_point():
        return not torch.equal(actual, expected)
    tolerance = _TOLERANCE.get(expected.dtype, _TOLERANCE[torch.float32])
    actual, expected = actual.detach().double(), expected.detach().double()
    return not bool((actual - expected).norm() <= tolerance * expected.norm())


def first_tensor(tree: Any) -> Tensor | None:
    return next((leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)), None)


class Observer(TorchFunctionMode):
    """Notes torch's functions and the parameters they get, and turns dropout off for comparing.

    With the observer of the `original` run, it raises if a function gets an empty tensor that got
    none there. A wrong cut can leave no heads, and some kernels then end the process.
    """

    def __init__(self, original: "Observer | None" = None) -> None:
        super().__init__()
        self.original = original
        self.names: set[str] = set()
        self.parameters: set[Tensor] = set()
        self.with_empty_tensors: set[str] = set()
        self.drops = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").strip("_")
        self.names.add(name)
        lists = [x if isinstance(x, list | tuple) else [x] for x in (*args, *kwargs.values())]
        tensors = [x for entries in lists for x in entries if isinstance(x, Tensor)]
        self.parameters.update([x for x in tensors if isinstance(x, nn.Parameter)])
        if not all([x.numel() for x in tensors]):
            if self.original is not None and name not in self.original.with_empty_tensors:
                raise ValueError(f"{name} got an empty tensor")
            self.with_empty_tensors.add(name)
        if func is F.dropout:
            self.drops |= bool(kwargs["training"] and kwargs["p"] > 0)
            return args[0]
        if func is F.scaled_dot_product_attention:
            self.drops |= kwargs.pop("dropout_p", 0) > 0
        return func(*args, **kwargs)


def _random_like(parameter: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    shape = parameter.shape
    if not parameter.is_floating_point():
        return nn.Parameter(parameter.detach().to(device, copy=True), requires_grad=False)
    if len(shape) < 2:
        return nn.Parameter((torch.rand(shape) + 0.5).to(device, dtype))
    if shape.numel() <= _LARGEST_DENSE:
        return nn.Parameter((torch.randn(shape) * shape[-1] ** -0.5).to(device, dtype))
    values = (torch.randn(sum(shape)) * shape[-1] ** -0.5).to(device, dtype)
    return nn.Parameter(values.as_strided(shape, [1] * len(shape)))


class _ReachedHead(Exception):
    pass


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _ReachedHead


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """A block with gradients and a fixed seed, which leaves the caller's random state as it was."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        with device, torch.autocast(device.type, enabled=False):
            yield


class Twin:
    """The twin of `model`, without the adapters that `bases` maps to the layers that they wrap."""

    def __init__(
        self,
        model: Any,
        bases: dict[nn.Module, nn.Module],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        memo: dict[int, Any] = {id(p): _random_like(p, device, dtype) for p in model.parameters()}
        for buffer in model.buffers():
            kind = dtype if buffer.is_floating_point() and buffer.itemsize < 4 else buffer.dtype
            memo[id(buffer)] = buffer.detach().to(device, kind, copy=True)
        for kept in leaves_of([list(vars(module).values()) for module in model.modules()]):
            if isinstance(kept, Tensor) and not kept.is_leaf:  # from an earlier forward
                memo[id(kept)] = kept.detach().to(device, copy=True)
        for wrapper, base in bases.items():
            memo[id(wrapper)] = copy.deepcopy(base, memo)
        self.model, self.device = copy.deepcopy(model, memo), device
        pairs = [(memo.get(id(m)), m) for m in model.modules() if m not in bases]
        self.originals: dict[Any, Any] = {twin: m for twin, m in pairs if twin is not None}
        for module in self.model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False
        use_plain_kernels(self.model)
        head = self.model.get_output_embeddings()
        if head is not None:  # its weight is large, and there is nothing to find out about it
            head.forward = _stop

    def ids(self, batch: int, length: int) -> Tensor:
        """Return ids from the start of the vocabulary, where no placeholders of images are."""
        return (torch.arange(batch * length).view(batch, length) * 3 % 11 + 4).to(self.device)

    def run(self, ids: Tensor, **arguments: Any) -> None:
        accepted = inspect.signature(type(self.model).forward).parameters
        if "use_cache" in accepted or "kwargs" in accepted:
            arguments["use_cache"] = False
        if "decoder_input_ids" in accepted:
            arguments["decoder_input_ids"] = ids
        with suppress(_ReachedHead):
            self.model(input_ids=ids, **arguments)


def use_plain_kernels(model: nn.Module) -> None:
    """Choose implementations that take float32 and strided weights, and need no compiling."""
    for module in model.modules():
        settings = getattr(getattr(module, "config", None), "__dict__", {})
        for key, value in settings.items():
            is_attention = key.startswith("attn_implementation", 1) and value != "sdpa"
            if is_attention or key.startswith("experts_implementation", 1):
                settings[key] = "eager"
