"""Saves and loads a parallelized transformers model as the plain one, and PEFT's adapters on it."""

import functools
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.hf import files
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.group import Group
from tpnorm.parallel.state import Entry, check_unknown, entries, gather_whole, load_full_state_dict


class _SizeThatStopsTrainer(int):
    """A parallelized model's `tp_size`. Every `Trainer` asks `model.tp_size > 1` as it is built.

    A plain one would go on to give the ranks different batches, or to save one rank's optimizer
    state for all. So that comparison is the place to refuse it, before any step.
    """

    def __gt__(self, other: int) -> NoReturn:
        raise TypeError(
            "transformers' and TRL's own trainers would take the ranks of a parallelized model for "
            "replicas: use tpnorm.parallel_trainer(Trainer) in place of Trainer, and likewise for "
            "SFTTrainer, DPOTrainer and GRPOTrainer"
        )


def mark_parallelized(model: Any, group: Group) -> None:
    """Make `save_pretrained` gather the shards of `model`, and a plain `Trainer` refuse it.

    `model` is a transformers model, or PEFT's wrapper of one.
    """
    model.__dict__["save_pretrained"] = types.MethodType(_save_pretrained, model)
    if is_peft_model(model):
        mark_parallelized(model.get_base_model(), group)
        return
    model.__dict__["_tpnorm_group"] = group
    if group.size > 1:
        model.__dict__["_tp_size"] = _SizeThatStopsTrainer(group.size)


def parallelized_part(model: nn.Module) -> Any:
    """Return the parallelized model under any wrappers, such as PEFT's, or None."""
    return next((inner for inner in model.modules() if "_tpnorm_group" in vars(inner)), None)


def group_of(model: nn.Module) -> Group | None:
    """Return the group over which `model` was parallelized, or None if it was not."""
    part = parallelized_part(model)
    return None if part is None else part._tpnorm_group


def is_pretrained_model(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers"), "PreTrainedModel", ()))


def is_peft_model(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


@nn.modules.module.register_module_module_registration_hook
def _notice_peft(parent: nn.Module, name: str, child: Any) -> None:
    """Make a new `PeftModel` around a parallelized model gather shards. This is a global hook."""
    if name == "base_model" and is_peft_model(parent) and parallelized_part(child) is not None:
        parent.__dict__["save_pretrained"] = types.MethodType(_save_pretrained, parent)


def _saved_entries(model: Any) -> list[Entry]:
    """Return the tensors that `model.save_pretrained` may write."""
    found = list(entries(model))
    if not is_peft_model(model):
        return found
    # Beside an adapter, PEFT may write the model's biases, and embeddings that were resized.
    base: Any = parallelized_part(model)
    vocabulary = filter(None, (base.get_input_embeddings(), base.get_output_embeddings()))
    wanted = {tensor for module in vocabulary for tensor in module.parameters()}
    marks = {*model.peft_config, "bias"}
    return [e for e in found if e.tensor in wanted or not marks.isdisjoint(e.name.split("."))]


def gather_to_host(found: Iterable[Entry], *, keep: bool) -> dict[str, Tensor]:
    """Gather one tensor at a time, and return them on the CPU of the ranks that `keep` them.

    Tied parameters stay one tensor. All ranks must call it.
    """
    found = list(found)
    check_unknown(found, gradients=False)
    wholes: dict[Tensor, Tensor] = {}
    for tensor, entry in {entry.tensor: entry for entry in found}.items():
        whole = gather_whole(tensor, entry.layout, entry.group)
        if keep:
            wholes[tensor] = whole.cpu()
    return {entry.name: wholes[entry.tensor] for entry in found} if keep else {}


def state_to_save(model: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    """Return the `state_dict` argument of `save_pretrained` on the ranks that `keep` it."""
    return gather_to_host(_saved_entries(model), keep=keep)


def _check_whole(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    for entry in entries(model):
        given = state.get(entry.name)
        is_shard = given is not None and given.shape != entry.layout.shape
        if is_shard or isinstance(given, DTensor):
            raise ValueError(
                f"state_dict[{entry.name!r}] is one rank's shard: pass tpnorm.full_state_dict("
                "model), or call save_pretrained on all ranks without a state_dict"
            )


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **options: Any) -> None:
    """Write the plain model or adapter. All ranks must call it, unless it gets whole tensors.

    As in transformers, the first rank of the world writes. It holds the tensors on its CPU.
    """
    save = type(model).save_pretrained
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint is for transformers' own tensor parallelism")
    if options.get("state_dict") is not None:
        _check_whole(model, options["state_dict"])
        return save(model, save_directory, *args, **options)
    writes = not dist.is_initialized() or dist.get_rank() == 0
    options["state_dict"] = state_to_save(model, keep=writes)
    with Peers.of(model).agreeing():
        if writes:
            if Path(save_directory).is_file():  # transformers would only log that
                raise NotADirectoryError(f"{save_directory} is a file, and not a folder")
            save(model, save_directory, *args, **options)


def load_saved(model: Any, folder: Path) -> None:
    """Load what `save_pretrained` wrote into the parallelized `model`. All ranks must call it."""
    if is_peft_model(model):
        _load_adapters(model, folder)
        return
    # The files may have other names and shapes than the modules, as those of experts do. Only
    # `from_pretrained` converts them.
    part = parallelized_part(model)
    kind: Any = next(kind for kind in type(part).__mro__ if not kind.__name__.startswith("FSDP"))
    widest = functools.reduce(torch.promote_types, {p.dtype for p in part.parameters()})
    with Peers.of(model).agreeing(), torch.random.fork_rng([]):
        if not folder.is_dir():  # or transformers would look on the hub
            raise FileNotFoundError(f"{folder} is no folder with a saved model")
        plain, report = kind.from_pretrained(folder, dtype=widest, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{folder} holds another model: it lacks {missing}")
    load_full_state_dict(part, plain.state_dict())


def _load_adapters(model: Any, folder: Path) -> None:
    """Load each of the model's adapters. PEFT keeps all but the default one in subfolders."""
    peft, state = files.require("peft"), {}
    with Peers.of(model).agreeing():
        for name in model.peft_config:
            path = folder if name == "default" else folder / name
            if not (path / files.ADAPTER_CONFIG).is_file():
                raise FileNotFoundError(f"{folder} does not hold the model's adapter {name!r}")
            state[name] = peft.load_peft_weights(str(path), device="cpu")
    for name, tensors in state.items():
        peft.set_peft_model_state_dict(model, tensors, adapter_name=name)
