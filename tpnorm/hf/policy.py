"""What reinforcement learning needs of a policy: its weights for an engine, and its reference."""

import copy
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.hf import files
from tpnorm.hf.verify import check_model
from tpnorm.hf.whole import is_peft_model, is_pretrained_model
from tpnorm.layers.lora import LowRank
from tpnorm.models.decoder import Decoder
from tpnorm.models.families import family_of, to_hugging_face
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.state import Entry, check_unknown, entries, gather_whole
from tpnorm.torch_internals import WRAPPED_NAMES

_in_disabled_block: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _adapted(model: nn.Module) -> list[Any]:
    """Return the modules that have an adapter of `add_lora`."""
    return [m for m in model.modules() if any(isinstance(c, LowRank) for c in m.children())]


def _peft_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and module of each outermost layer that PEFT has put in another's place."""
    peft = sys.modules.get("peft")
    if peft is None:
        return
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    if isinstance(module, kinds):
        yield path, module
        return
    for name, child in module.named_children():
        inner = path if name in WRAPPED_NAMES else f"{path}.{name}".lstrip(".")
        yield from _peft_layers(child, inner)


def iter_full_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight whole, under its name in transformers' `state_dict`, one at a time.

    `model` is a `Llama` or a transformers model, parallelized or not, with or without PEFT or
    FSDP2. Active adapters are merged in, and the model does not change. Each tensor is a copy on
    the model's device, and a tied one comes once. All ranks must iterate, and equally far.
    """
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if is_peft_model(module) and _learns_prompts(module):
            raise ValueError("the model's adapter is a prompt, which no weights can stand for")
        if isinstance(module, Decoder):
            check_model(module, Peers.of(model))
            return _weights_of_llama(module)
        if is_pretrained_model(module):
            return _weights_of_transformers_model(module)
    raise TypeError(f"model must be a Llama or a transformers model, got {type(model).__name__}")


def _learns_prompts(model: Any) -> bool:
    config = model.active_peft_config
    return bool(config.is_prompt_learning or config.is_adaption_prompt)


@torch.no_grad()
def _weights_of_llama(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    family, found = family_of(to_hugging_face(model.config)), files.base_entries(model)
    adapters = {owner.weight: owner.lora for owner in _adapted(model)}
    for entry in found:
        shard = entry.tensor
        if shard in adapters:
            shard = shard.clone()
            adapters[entry.tensor].merge_into(shard)
        whole = gather_whole(shard, entry.layout, entry.group)
        yield from files.split_into_parts(entry, whole, family, stacked=True).items()
        del shard, whole  # before the next one is gathered


@torch.no_grad()
def _weights_of_transformers_model(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    found = list(entries(model))
    check_unknown(found, gradients=False)
    in_peft_layers: set[str] = set()
    for path, layer in _peft_layers(model):
        own = [entry for entry in found if entry.name.startswith(f"{path}.")]
        in_peft_layers.update(entry.name for entry in own)
        yield from _merged(model, layer, path, own).items()
    unique: dict[Tensor, Entry] = {}
    for entry in found:
        if entry.name not in in_peft_layers:
            unique.setdefault(entry.tensor, entry)
    for entry in unique.values():
        yield entry.name, gather_whole(entry.tensor, entry.layout, entry.group)


def _merged(model: nn.Module, layer: Any, path: str, own: list[Entry]) -> dict[str, Tensor]:
    """Return the whole tensors of a PEFT layer, from PEFT's own merge of an unsharded copy."""
    # In the copy, whole tensors replace the layer's own, and any other module stays what it is.
    memo: dict[int, Any] = {id(other): other for other in {*model.modules()} - {*layer.modules()}}
    for entry in own:
        whole = gather_whole(entry.tensor, entry.layout, entry.group)
        is_parameter = isinstance(entry.tensor, nn.Parameter)
        memo[id(entry.tensor)] = nn.Parameter(whole, False) if is_parameter else whole
    unsharded, merges = copy.deepcopy(layer, memo), not layer.disable_adapters
    with torch.autocast(own[0].tensor.device.type, enabled=False):
        if hasattr(unsharded, "unload_and_optionally_merge_module"):
            plain = unsharded.unload_and_optionally_merge_module(merges, False, None)
        else:
            plain = unsharded.get_base_layer()
            if merges:
                unsharded.merge()
    tensors = {entry.name: entry.tensor.detach() for entry in entries(plain, f"{path}.")}
    unsharded.to_empty(device="meta")  # its reference cycles would keep the memory
    return tensors


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """A block in which `model` computes without its adapters, and so is the reference policy.

    They are those of `add_lora` or of PEFT. All ranks must enter the block. Run the policy's
    backward outside it, since checkpointed layers would be recomputed without their adapters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    peft_model: Any = next(filter(is_peft_model, model.modules()), None)
    adapted, peft_layers = _adapted(model), [layer for _, layer in _peft_layers(model)]
    is_nested = any(module in _in_disabled_block for module in model.modules())
    if not (adapted or peft_layers or peft_model or is_nested):
        raise ValueError("the model has no adapter, so it would be its own reference policy")
    with ExitStack() as undo:
        for owner in adapted:
            undo.callback(owner.set_lora, owner.lora)
            undo.callback(_in_disabled_block.discard, owner)
            _in_disabled_block.add(owner)
            owner.set_lora(None)
        if peft_model is not None:
            undo.enter_context(peft_model.disable_adapter())
        for layer in peft_layers:  # transformers' `add_adapter` puts them in with no `PeftModel`
            if not layer.disable_adapters:
                for parameter in layer.parameters():
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                undo.callback(layer.enable_adapters, True)
                layer.enable_adapters(False)
        yield
