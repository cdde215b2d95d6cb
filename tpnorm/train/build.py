"""Builds the sharded model. No rank ever holds all of it."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tpnorm.checkpointing.layers import checkpoint_layers
from tpnorm.context.api import context_parallel
from tpnorm.hf.llama import Llama
from tpnorm.models.adapters import add_lora
from tpnorm.models.config import LlamaConfig
from tpnorm.ops.fp8.formats import check_fp8_device
from tpnorm.parallel.coalescing import coalesce_grad_reduce, compile_forward


def _prepare_layers(model: Llama, args: Namespace) -> None:
    """Apply `--compile` and `--activation-checkpointing` to each layer."""
    layer: Any
    for layer in model.layers:  # inside `forward`, so that hooks run once, and eagerly
        if args.compile:
            layer.forward = compile_forward(layer, dynamic=False)
    if args.activation_checkpointing:
        checkpoint_layers(model, offload=args.offload_activations)
    if not args.compile:
        coalesce_grad_reduce(model)


def _on_meta(config: LlamaConfig, args: Namespace, **options: Any) -> Llama:
    options |= {"fp8": args.fp8, "fp8_gate_up": args.fp8_gate_up, "interleave": args.interleave}
    return Llama(config, device="meta", z_loss=args.z_loss, **options)


def build_model(
    config: LlamaConfig, args: Namespace, mesh: DeviceMesh, cp_group: ProcessGroup | None
) -> Llama:
    """Return a model on the meta device, sharded over the mesh's "tp" and "dp" axes.

    Weights that train are float32, and frozen ones have the dtype of the matmuls.
    """
    config = replace(config, residual_dropout=args.dropout, residual_in_fp32=True)
    config.output_router_logits = False  # the trainer adds the balancing loss itself
    data_parallel = mesh["dp"].size() > 1
    # FSDP2 needs DTensors. Without it, plain shards cost less host time.
    group = mesh["tp"] if data_parallel else mesh.get_group("tp")
    if args.fp8:
        check_fp8_device(torch.device(args.device))
    try:
        frozen = None if args.lora_rank is None else getattr(torch, args.dtype)
        model = _on_meta(config, args, tp_group=group, cp_group=cp_group, dtype=frozen)
    except ValueError as error:
        raise ValueError(f"--model {args.model} with --tp {args.tp}: {error}") from error
    if args.lora_rank is not None:
        add_lora(model, rank=args.lora_rank, alpha=args.lora_alpha, targets=args.lora_targets)
    _prepare_layers(model, args)
    if data_parallel:
        policy = MixedPrecisionPolicy(getattr(torch, args.dtype), reduce_dtype=torch.float32)
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
    return model


def build_working_model(
    config: LlamaConfig, args: Namespace, mesh: DeviceMesh, cp_group: ProcessGroup | None
) -> Llama:
    """Return the working copy's model on the meta device, sharded over "tp" alone."""
    model = _on_meta(config, args, tp_group=mesh.get_group("tp"), main_grad=not args.compile)
    model.use_main_grad_for_vocabulary()
    context_parallel(model, cp_group, reduce_grad=False)  # `WorkingCopy` does that, once a step
    _prepare_layers(model, args)
    return model
