"""Whether a run uses a working copy of its weights, and CUDA graphs. Both cost memory.

The choice follows from the sizes and from the device's whole memory, so that the same command
chooses the same again when it resumes. What is free just now counts only if others use the GPU.
"""

import math
import os
from argparse import Namespace
from typing import NamedTuple

import torch
import torch.distributed as dist

from tpnorm.hf.llama import Llama
from tpnorm.parallel import debug
from tpnorm.parallel.group import Group
from tpnorm.parallel.state import local_shards
from tpnorm.train.world import gathered

_USABLE_SHARE = 0.85  # the rest is for CUDA, NCCL, the allocator's gaps and the estimate's error
_CONTEXT_SHARE = 0.05  # at most this much of an idle GPU is taken by CUDA and NCCL
_LOGITS_AT_ONCE = 2**28


class Plan(NamedTuple):
    """For each of the two, why the run does without it, or None if it uses it."""

    without_working_copy: str | None
    without_graphs: str | None

    def __str__(self) -> str:
        copy, graphs = ("on" if reason is None else f"off ({reason})" for reason in self)
        return f"CUDA graphs: {graphs}, working copy of the weights: {copy}"


class _Bytes(NamedTuple):
    """Estimates for one rank."""

    optimizer: float  # its float32 weights, gradients and two moments
    working_copy: float
    saved: float  # what a micro-batch keeps for backward
    passing: float  # what it holds besides, for a moment


def _estimate(model: Llama, args: Namespace, replicas: int, sequences: int) -> _Bytes:
    config, itemsize = model.config, getattr(torch, args.dtype).itemsize
    assert config.head_dim is not None and config.num_key_value_heads is not None
    shards = local_shards(model)
    weights = sum(math.prod(shard.whole_shape) for shard in shards) / args.tp
    hidden, ffn = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads + max(config.num_key_value_heads, args.tp)
    tokens = sequences * args.seq_len

    # Two float32 residual sums, then q, k, v, attention's output, gate and up.
    layer = tokens * (8 * hidden + itemsize * 2 * (heads * config.head_dim + ffn)) / args.tp
    saved = config.num_hidden_layers * layer
    if args.activation_checkpointing:
        saved = config.num_hidden_layers * tokens * (4 + itemsize) * hidden / args.tp + layer
    table = config.vocab_size * hidden / args.tp
    logits = min(tokens * config.vocab_size / args.tp, _LOGITS_AT_ONCE)
    passing = itemsize * (tokens * (3 * ffn / args.tp + 4 * hidden) + logits) + 10 * table
    if replicas > 1:  # FSDP2 has two layers gathered, and their gradients
        passing += 2 * (2 * itemsize + 4) * weights / config.num_hidden_layers
    in_fp8 = 2 if args.fp8 else 0  # both orientations, of weights that FSDP2 does not gather
    trained = sum(math.prod(shard.whole_shape) for shard in shards if shard.tensor.requires_grad)
    of_each = 16 if args.lora_rank is None else itemsize + 16 * trained / weights
    return _Bytes(
        optimizer=(of_each / replicas + (0 if replicas > 1 else in_fp8)) * weights,
        working_copy=(itemsize + (4 + in_fp8 if replicas > 1 else 0)) * weights,
        saved=saved,
        passing=passing,
    )


def _memory_of_a_rank(device: torch.device, device_count: int) -> float:
    if device.type == "cuda":
        free, whole = torch.cuda.mem_get_info(device)
        sharers = math.ceil(dist.get_world_size() / device_count)
        within_reach = (
            torch.cuda.memory_reserved(device) + (free + _CONTEXT_SHARE * whole) / sharers
        )
        return min(whole / sharers, within_reach)
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return whole / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def make_plan(model: Llama, args: Namespace, device: torch.device, device_count: int) -> Plan:
    """All ranks call this, and get the same plan."""
    replicas = dist.get_world_size() // args.tp
    share = args.batch_size // replicas
    sequences = min(args.micro_batch_size or share, share)
    size = _estimate(model, args, replicas, sequences)
    own = _memory_of_a_rank(device, device_count), debug.enabled(Group(dist.group.WORLD))
    memories, debugging = zip(*gathered(own), strict=True)
    spare = _USABLE_SHARE * min(memories) - size.optimizer - size.saved - size.passing

    without_copy = None
    if args.no_working_copy:
        without_copy = "--no-working-copy"
    elif args.lora_rank is not None:
        without_copy = "the frozen weights need no cast"
    elif replicas == 1 and args.dtype == "float32":
        without_copy = "nothing to cast or gather"
    elif replicas > 1 and sequences == share:
        without_copy = "FSDP2 gathers and reduces once for one micro-batch"
    elif size.working_copy > spare:
        without_copy = "too little memory"
    else:
        spare -= size.working_copy

    # Nothing else can use a graph's memory: not evaluation, nor a short last micro-batch's warm-up.
    beside_graphs = size.passing + size.saved * (share % sequences) / sequences
    without_graphs = None
    if args.no_cuda_graphs:
        without_graphs = "--no-cuda-graphs"
    elif device.type != "cuda":
        without_graphs = "no GPU"
    elif any(debugging):
        without_graphs = "TPNORM_DEBUG makes the host wait for the GPU"
    elif beside_graphs > spare:
        without_graphs = "too little memory"
    return Plan(without_copy, without_graphs)
