"""Checks that a model computes what its config describes, since an export keeps nothing else.

Users may replace, wrap, add, reconfigure and hook a model's modules. The first four show in a
comparison with a new model of the same config. Hooks cannot be compared, so the model runs once
with and once without them.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.interleave.stacks import InterleavedLayer
from tpnorm.layers.lora import LowRank
from tpnorm.models.config import differences
from tpnorm.models.decoder import Decoder
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.state import entries
from tpnorm.torch_internals import WRAPPED_NAMES, forward_hook_slots

# The public attributes that change only a module's speed, its rounding or how it trains.
_FREE_ATTRIBUTES = {
    *("backend", "overlap", "sequence_parallel", "training", "init_std", "padding_idx"),
    *("dropout_p", "fp8", "fp8_gate_up", "out_dtype", "residual_dtype", "round_before_weight"),
}
_WAY_OUT = "Undo that, or keep the model with tpnorm.full_state_dict"


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """The submodules by path, without adapters and torch's wrappers, which change no result."""
    return {
        ".".join(part for part in path.split(".") if part not in WRAPPED_NAMES): module
        for path, module in model.named_modules(remove_duplicate=False)
        if path and not isinstance(module, LowRank)
    }


def _only_schedules(kind: type) -> bool:
    """Whether this is a subclass that FSDP2 or interleaving has given to a module."""
    is_interleaved = issubclass(kind, InterleavedLayer) and kind.__module__.startswith("tpnorm.")
    return is_interleaved or kind.__module__.startswith("torch.distributed.")


def _description(model: Decoder) -> Iterator[tuple[str, Any]]:
    """The class of each module, and the shape and split of each weight, with a label for each."""
    modules = _modules(model)
    for path, module in modules.items():
        yield path, next(kind for kind in type(module).__mro__ if not _only_schedules(kind))
    for name, tensor, layout, group, *_ in entries(model):
        owner = name.rpartition(".")[0]
        if not owner or owner in modules:
            parts = layout.packing.parts if layout.packing else layout.shape[:1]
            yield name, f"of shape {tuple(tensor.shape)} with rows {parts} on {group.size} ranks"


def _settings(module: nn.Module) -> dict[str, Any]:
    """A module's public attributes, and the frequencies and factor of its RoPE."""
    rope = getattr(module, "_rope", None) or ()
    settings: dict[str, Any] = {
        "RoPE": [part.tolist() if isinstance(part, Tensor) else part for part in rope] or None
    }
    for name, value in vars(module).items():
        if not (name.startswith("_") or name in _FREE_ATTRIBUTES or inspect.ismethod(value)):
            settings[name] = type(value) if name == "core" else value  # it holds only `backend`
    return settings


def _differences(model: Decoder, built: Decoder) -> Iterator[str]:
    found, wanted = dict(_description(model)), dict(_description(built))
    for label in wanted | found:
        has, needs = found.get(label, "absent"), wanted.get(label, "absent")
        if has != needs:
            yield f"{label} is {has}, but in a model of its config it is {needs}"
    modules = _modules(model)
    for path, module in _modules(built).items():
        settings = _settings(modules[path])
        for name, needs in _settings(module).items():
            if (has := settings.get(name)) != needs:
                yield f"{path} has {name}={has!r:.60}, but its config gives {needs!r:.60}"


def _is_users(function: Any, module: nn.Module) -> bool:
    """Whether a hook or the `forward` of `module` runs other code than torch's and tpnorm's."""
    if isinstance(function, partial):
        parts = (function.func, *function.args)
        return any(
            _is_users(part, module) for part in parts if callable(part) and part is not module
        )
    if hasattr(function, "__wrapped__") and _is_users(function.__wrapped__, module):
        return True
    # Unlike `__module__`, the globals are not copied by `functools.wraps`.
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    return not origin.startswith(("torch.", "tpnorm."))


def _users_code(model: Decoder) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
    """For each such hook or `forward`: its dict, its key, and a neutral function to replace it."""
    for module in model.modules():
        for hooks in forward_hook_slots(module):
            for key, hook in hooks.items():
                if _is_users(hook, module):
                    yield hooks, key, lambda *_: None
        if "forward" in vars(module) and _is_users(module.forward, module):
            yield vars(module), "forward", partial(type(module).forward, module)


def _hooks_change_logits(model: Decoder) -> bool:
    """Run the model in evaluation mode with the user's hooks and without, and compare."""
    device = next(model.parameters()).device
    ids = torch.arange(32, device=device).view(2, 16) % model._built_from.vocab_size
    has_fp8 = any(getattr(module, "fp8", False) for module in model.modules())
    with ExitStack() as stack, torch.autocast(device.type, torch.bfloat16, enabled=has_fp8):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            # Layers fuse only around modules with no hook. This gives all ranks the same
            # collectives, and both runs the same rounding.
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        hooked = model.eval()(ids).logits
        for slots, key, neutral in list(_users_code(model)):
            stack.callback(slots.__setitem__, key, slots[key])
            slots[key] = neutral
        return not torch.allclose(hooked, model(ids).logits, rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def check_model(model: Decoder, peers: Peers) -> None:
    """Raise a ValueError on all ranks, unless the config and the weights are the whole model."""
    with peers.agreeing():
        if edits := differences(model.config, model._built_from):
            raise ValueError(
                f"the config has {edits}, but the model was built with and still computes with "
                f"{differences(model._built_from, model.config)}: set it back, or build a new "
                "model from the changed config"
            )
        layout: Any = {"sequence_parallel": model.sequence_parallel, "seq_dim": model.seq_dim}
        layout["cp_group"] = model._sharding.cp
        built = Decoder(
            model._built_from, tp_group=model._group, device="meta", stage=model.stage, **layout
        )
        if difference := next(_differences(model, built), None):
            raise ValueError(f"the export would be another model: {difference}. {_WAY_OUT}")
    has_hooks = any(peers.gather(any(_users_code(model))))  # some ranks may have none
    if has_hooks and model.stage is not None:
        raise ValueError(
            "a stage cannot run alone to show that its forward hooks, or a `forward` that was "
            f"assigned to a module, leave the logits as they are. {_WAY_OUT}"
        )
    if has_hooks and any(peers.gather(_hooks_change_logits(model))):
        raise ValueError(
            "the export would be another model: a forward hook, or a `forward` that was assigned "
            f"to a module, changes the logits. {_WAY_OUT}"
        )
