"""The public model: the decoder, with loading and exporting."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor

from tpnorm.hf import adapter, export, hub, pretrained
from tpnorm.layers.base import Device
from tpnorm.layers.lora import LowRank
from tpnorm.models.decoder import Decoder
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.pipelining import PPGroup


def _loading_device(device: Device, group: Group) -> torch.device:
    """The device for pretrained weights: the given one, the mesh's, or else torch's default."""
    if device is None:
        device = torch.get_default_device() if group.mesh is None else group.mesh.device_type
    device = torch.device(device)
    if device.type == "meta":
        raise ValueError(
            "device must be able to hold the weights, and meta cannot: to shard the model before "
            "it is filled, pass a function as `prepare`"
        )
    if group.mesh is not None and device.type != group.mesh.device_type:
        raise ValueError(
            f"device is {device}, but tp_group is a mesh of {group.mesh.device_type} devices"
        )
    return device


class Llama(Decoder):
    """A tensor-parallel Llama, Mistral, Qwen, Gemma 3, OLMo 2, Phi, SmolLM3, Mixtral or OLMoE.

    Every rank of the group passes the same batch.
    """

    _adapter_base = adapter.BaseModel()  # a model with random weights has none to name

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | os.PathLike[str],
        *,
        tp_group: TPGroup = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        prepare: Callable[[Self], object] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the hub or a folder. All ranks must call it.

        `dtype` is torch's default unless given, whatever the files hold. `overrides` replaces
        fields of the config, and `options` go to the constructor. `prepare` gets the model while
        it is on the meta device: shard it there with FSDP2, and a rank never holds more than that.
        """
        if prepare is not None and not callable(prepare):
            raise TypeError(f"prepare must be a function of the model, got {prepare!r}")
        group = as_group(tp_group)
        target = _loading_device(device, group)
        with Peers([group.process_group], target).agreeing():
            # Whatever the config rules out is refused before the weights are downloaded.
            folder = hub.resolve(name_or_dir, revision=revision, weights=False)
            config = pretrained.read_config(folder, overrides)
            model = cls(config, tp_group=group, device="meta", dtype=dtype, **options)
        if prepare is not None:
            prepare(model)  # it may hold collectives
            meshes = [p.device_mesh for p in model.parameters() if isinstance(p, DTensor)]
            if meshes and device is None:
                target = torch.device(meshes[0].device_type)
        peers, is_from_hub = Peers.of(model, target), folder != Path(name_or_dir).expanduser()
        if len(set(peers.gather(is_from_hub and folder.name))) > 1:  # it is named after its commit
            raise OSError(f"the ranks found different commits of {name_or_dir}: name a revision")
        with peers.agreeing():
            hub.fetch_weights(name_or_dir, folder)
            model.to_empty(device=target)
        model.load_pretrained(folder, base_name=os.fspath(name_or_dir), overrides=overrides)
        model._adapter_base = model._adapter_base._replace(revision=revision)
        return model

    @classmethod
    def from_config(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        tp_group: TPGroup = None,
        device: Device = None,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Build a model with random weights from a Hugging Face config. All ranks must call it.

        `name_or_path` is a config.json, a folder that holds one, or a name on the hub. No weights
        are read or downloaded. The other arguments are those of `from_pretrained`.
        """
        group = as_group(tp_group)
        peers = Peers([group.process_group], torch.device("cpu" if device is None else device))
        with peers.agreeing():
            path = pretrained.find_config(name_or_path, revision)
            config = pretrained.read_config(path, overrides)
        return cls(config, tp_group=group, device=device, **options)

    def load_pretrained(
        self,
        directory: str | os.PathLike[str],
        *,
        base_name: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """Fill this model from a Hugging Face folder. All ranks must call it, FSDP2's too.

        The folder's config, with `overrides`, must describe this model. Adapters start afresh, and
        `save_adapter` names `base_name` as their base, or else the folder.
        """
        folder = Path(directory).expanduser()
        pretrained.load_weights(self, folder, overrides)
        for module in self.modules():
            if isinstance(module, LowRank):
                module.reset_parameters()
        self._adapter_base = adapter.describe_base(self, folder, base_name)

    def save_pretrained(
        self,
        directory: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        max_shard_bytes: int = export.MAX_SHARD_BYTES,
        tokenizer_from: str | os.PathLike[str] | None = None,
        stack_experts: bool = False,
        other_stages: Sequence[Decoder] = (),
        pp_group: PPGroup = None,
    ) -> None:
        """Write a folder that transformers loads. All ranks must call it, FSDP2's too.

        The first rank writes, and holds one file's tensors at a time. `tokenizer_from` is a hub
        name or a folder, whose tokenizer and generation config are copied. If transformers would
        make another model or tokenizer of the files, all ranks raise and the folder stays as it is.
        Experts are stored one by one, as published, or with `stack_experts` as one tensor a weight.

        A pipeline's stages write one folder together: this one, the `other_stages` of this rank,
        and those of the other ranks of `pp_group`.
        """
        export.save(
            self,
            directory,
            dtype,
            tokenizer_from,
            max_shard_bytes,
            stack_experts=stack_experts,
            other_stages=other_stages,
            pp_group=pp_group,
        )

    def save_adapter(
        self,
        directory: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        tokenizer_from: str | os.PathLike[str] | None = None,
        other_stages: Sequence[Decoder] = (),
        pp_group: PPGroup = None,
    ) -> None:
        """Write the adapter of `add_lora` as a folder that PEFT loads. All ranks must call it.

        The options are those of `save_pretrained`.
        """
        adapter.save(
            self, directory, dtype, tokenizer_from, other_stages=other_stages, pp_group=pp_group
        )

    def load_adapter(
        self, directory: str | os.PathLike[str], *, overrides: Mapping[str, Any] | None = None
    ) -> None:
        """Load a LoRA adapter in PEFT's format. All ranks must call it.

        A model with no adapter gets this one, as from `add_lora`. One that has its own must have
        the same rank, alpha and targets. `overrides` replaces fields of the adapter's config.
        """
        adapter.load(self, directory, overrides)
