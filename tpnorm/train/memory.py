"""Whether a run fits in memory, and whether a working copy and CUDA graphs fit beside it.

The answer follows from the sizes and from the device's whole memory, so that the same command
chooses the same again when it resumes. Free memory counts only if other programs use the GPU.
"""

import itertools
import math
import re
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tpnorm.checkpointing.tiles import tile_tokens
from tpnorm.hf.llama import Llama
from tpnorm.host_memory import (
    HostMemoryError,
    check_host_memory,
    host_memory_of_a_rank,
    whole_host_memory,
)
from tpnorm.models.expert_costs import experts_bytes, stacked_names
from tpnorm.optim.rounds import ROUND_ELEMENTS
from tpnorm.parallel import guard
from tpnorm.parallel.state import local_shards
from tpnorm.train.world import RankError, all_ranks, ranks_per_node

_USABLE_SHARE = 0.85  # the rest is for CUDA, NCCL, the allocator's gaps and the estimate's error
_CONTEXT_SHARE = 0.05  # at most this much of an idle GPU is taken by CUDA and NCCL
_LOGITS_AT_ONCE = 2**28  # the most that the chunked loss holds
_MUON_BYTES_IN_ROUND = 12  # for each element: six 16-bit copies, of it or of its Gram matrix
# torch's CPU allocator, CUDA, cuBLAS and NCCL have no exception class for it, and say it in words.
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|ALLOC_FAILED")


class Speedups(NamedTuple):
    """The reason why a run has no working copy, and no CUDA graphs. None means that it has them."""

    without_working_copy: str | None
    without_graphs: str | None

    def __str__(self) -> str:
        copy, graphs = ("on" if reason is None else f"off ({reason})" for reason in self)
        return f"CUDA graphs: {graphs}, working copy of the weights: {copy}"


class _Bytes(NamedTuple):
    """Estimates of one rank's memory."""

    state: float  # its weights, and the gradients and the moments of those that train
    working_copy: float
    saved: float  # the activations that a micro-batch keeps for backward
    recomputed: float  # with checkpointing, the activations of the one layer that is running
    temporary: float  # what a micro-batch holds besides, within one layer or the loss
    on_host: float  # the activations that it offloads

    @property
    def peak(self) -> float:
        """The most that the device holds, without a working copy."""
        return self.state + self.saved + self.recomputed + self.temporary


def _own_weights(shard: Any, is_stacked: bool, ranks: int) -> float:
    """Return how much of a weight the first rank has. An expert is never cut."""
    rows, *rest = shard.whole_shape
    return (math.ceil(rows / ranks) if is_stacked else rows / ranks) * math.prod(rest)


def _estimate(model: Llama, args: Namespace, replicas: int, sequences: int) -> _Bytes:
    config, itemsize = model.config, getattr(torch, args.dtype).itemsize
    assert config.head_dim is not None and config.num_key_value_heads is not None
    stacked = stacked_names(model)
    shards = [(s, _own_weights(s, s.name in stacked, args.tp)) for s in local_shards(model)]
    weights = sum(size for _, size in shards)
    hidden, ffn = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads + max(config.num_key_value_heads, args.tp)
    tokens = sequences * math.ceil(args.seq_len / args.cp)
    trains_all, layers = args.lora_rank is None, config.num_hidden_layers

    in_mlp = float(tokens)  # the tokens that an MLP has at once
    if args.activation_checkpointing and not args.compile:
        in_mlp /= max(1, tokens // tile_tokens(max(2 * ffn // args.tp, hidden), trains_all))
    # Two float32 residual sums, then q, k, v and attention's output, then gate and up.
    layer = tokens * (8 * hidden + itemsize * 2 * heads * config.head_dim) / args.tp
    # For each layer's MLP or experts: what it keeps, and what it holds besides.
    gate_and_up = in_mlp * (1 if args.fp8_gate_up else itemsize) * 2 * ffn / args.tp
    dense = gate_and_up, itemsize * in_mlp * 3 * ffn / args.tp
    mlps = [
        experts_bytes(config, tokens, args.tp, itemsize) if config.is_sparse(index) else dense
        for index in range(layers)
    ]
    kept, besides = zip(*mlps, strict=True)
    saved, recomputed, on_host = layers * layer + sum(kept), 0.0, 0.0
    if args.activation_checkpointing:
        saves_x_too = args.compile and args.dropout > 0  # beside the residual, and not their sum
        one_input = tokens * (4 + itemsize * saves_x_too) * hidden / args.tp
        saved, recomputed = layers * one_input, layer + max(kept)
        if args.offload_activations and args.device == "cuda":
            saved, on_host = one_input, saved  # the one that backward fetches ahead
    logits = min(tokens * config.vocab_size / args.tp, _LOGITS_AT_ONCE)
    temporary = max(besides) + itemsize * (tokens * 4 * hidden + logits)
    if args.cp > 1:  # attention's backward has all keys and values, and their gradients
        keys = max(config.num_key_value_heads, args.tp) * config.head_dim / args.tp
        temporary += itemsize * 4 * keys * tokens * args.cp
    if trains_all:  # the casts and the gradients of the embedding and the head
        temporary += 10 * config.vocab_size * hidden / args.tp
    if replicas > 1:  # FSDP2 has two layers gathered, and their gradients
        temporary += 2 * (2 * itemsize + 4) * weights / layers
    # Every rank has the whole of a linear's adapter.
    trained = sum(
        size if shard.name in stacked else math.prod(shard.whole_shape)
        for shard, size in shards
        if shard.tensor.requires_grad
    )
    per_weight = 16 if trains_all else itemsize + 16 * trained / weights
    if args.optimizer == "muon":  # one moment in place of two, but room for a round of its update
        in_layers = [(shard, size) for shard, size in shards if shard.name.startswith("layers.")]
        matrices = sum(size for shard, size in in_layers if len(shard.whole_shape) > 1)
        per_weight -= 4 * matrices / weights
        in_round = max(min(ROUND_ELEMENTS, matrices / replicas), hidden * ffn)
        temporary = max(temporary, _MUON_BYTES_IN_ROUND * in_round)
    return _Bytes(
        state=per_weight * weights / replicas,
        working_copy=(itemsize + (4 if replicas > 1 else 0)) * weights,
        saved=saved,
        recomputed=recomputed,
        temporary=temporary,
        on_host=on_host,
    )


def _memory_of_a_rank(device: torch.device, device_count: int) -> tuple[float, float]:
    """Return this rank's share of its device's memory, and what other programs leave of that."""
    if device.type == "cuda":
        free, whole = torch.cuda.mem_get_info(device)
        sharers = math.ceil(dist.get_world_size() / device_count)
        left = torch.cuda.memory_reserved(device) + (free + _CONTEXT_SHARE * whole) / sharers
        return whole / sharers, min(whole / sharers, left)
    whole = whole_host_memory()
    return whole / ranks_per_node(), whole / ranks_per_node()


def _ways_to_save_memory(args: Namespace) -> dict[str, dict[str, bool]]:
    """Return the flags that the run could add and what each sets, the cheapest in time first."""
    ways = {}
    if not args.activation_checkpointing:
        ways["--activation-checkpointing"] = {"activation_checkpointing": True}
    if not args.offload_activations and args.device == "cuda":
        offloading = {"activation_checkpointing": True, "offload_activations": True}
        ways["--offload-activations"] = offloading
    return ways


def _advice(model: Llama, args: Namespace, replicas: int, sequences: int, memory: float) -> str:
    """Return a sentence with the flags that should make the run fit, or "" if there are none."""
    ways: dict[str, dict[str, bool]] = {"": {}, **_ways_to_save_memory(args)}
    on_host = host_memory_of_a_rank()
    sizes = sorted({max(1, sequences >> shift) for shift in range(32)}, reverse=True)
    # Compiled layers do not run in tiles, so the last resort is not to compile.
    for compiles, flag, fewer in itertools.product((args.compile, False), ways, sizes):
        changed = Namespace(**vars(args) | ways[flag] | {"compile": compiles})
        size = _estimate(model, changed, replicas, fewer)
        if size.peak <= _USABLE_SHARE * memory and size.on_host <= on_host:
            flags = [f"--micro-batch-size {fewer}"] * (fewer < sequences) + [flag]
            flags += ["no --compile"] * (compiles != args.compile)
            return f"It should fit with {' and '.join(filter(None, flags))}"
    return ""


def _check_fit(model: Llama, args: Namespace, replicas: int, sequences: int, memory: float) -> None:
    """Refuse a run that cannot fit. A run that only may not fit is left to try."""
    size = _estimate(model, args, replicas, sequences)
    what, needed = "the model, with its gradients and the optimizer's state,", size.state
    if needed <= memory:
        # The gradients, up to a quarter of the state, come only as the activations go.
        what, needed = "a micro-batch", 0.75 * size.state + size.saved + size.recomputed
    if needed <= memory and size.on_host <= host_memory_of_a_rank():
        return
    where, advice = "memory", _advice(model, args, replicas, sequences, memory)
    if needed <= memory:
        where, needed, memory = "host memory", size.on_host, host_memory_of_a_rank()
        advice = advice or "Use more nodes, a smaller --seq-len, or no --offload-activations"
    elif not advice:
        advice = "Use more GPUs or nodes, --lora-rank, or a smaller --model"
        advice += " or --seq-len, or raise --cp" * (size.state <= memory)
    raise ValueError(
        f"{what} does not fit in {where}: each rank needs {needed / 2**30:,.1f} GiB or more, "
        f"and has {memory / 2**30:,.1f}. {advice}"
    )


@contextmanager
def explaining_out_of_memory(args: Namespace) -> Iterator[None]:
    """Turn an allocation that fails in the block into a `RankError`."""
    try:
        yield
    except HostMemoryError as error:
        raise RankError(f"rank {dist.get_rank()}: {error}") from error
    except (RuntimeError, MemoryError) as error:
        # Its causes count too: ending a graph's capture can fail in turn.
        if not _OUT_OF_MEMORY.search("".join(traceback.format_exception(error, limit=0))):
            raise
        ways = "".join(f", or add {flag}" for flag in _ways_to_save_memory(args))
        raise RankError(
            f"rank {dist.get_rank()} ran out of memory. Lower --micro-batch-size or --seq-len"
            f"{ways}. --no-working-copy, --no-cuda-graphs, --cp and more GPUs help too"
        ) from error


def host_bytes(model: Llama, args: Namespace, replicas: int) -> float:
    """Return an estimate of the host memory that this rank's training takes."""
    share = args.batch_size * args.cp // replicas
    size = _estimate(model, args, replicas, min(args.micro_batch_size or share, share))
    # A short last micro-batch has a graph of its own, with its own offloaded activations.
    return 2 * size.on_host if args.device == "cuda" else size.peak + size.working_copy


def choose_speedups(
    model: Llama, args: Namespace, device: torch.device, device_count: int
) -> Speedups:
    """Return the speedups that fit beside `model`, which may be on the meta device.

    All ranks call this and get the same answer, or a `RunError` if the run itself cannot fit.
    """
    replicas = dist.get_world_size() // args.tp  # of the weights, so the ranks of --cp count
    share = args.batch_size * args.cp // replicas
    sequences = min(args.micro_batch_size or share, share)
    size = _estimate(model, args, replicas, sequences)
    debugs = dist.get_world_size() > 1 and guard.debugging()
    own = *_memory_of_a_rank(device, device_count), host_memory_of_a_rank(), debugs
    whole, left, on_host, debugging = zip(*all_ranks(device).gather(own), strict=True)
    with all_ranks(device).agreeing():  # nodes may differ in their host memory
        _check_fit(model, args, replicas, sequences, min(whole))  # other programs may soon end
        if size.on_host:
            check_host_memory(each_rank=size.on_host, now=size.on_host * ranks_per_node())
    spare = _USABLE_SHARE * min(left) - size.peak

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
    short = (share % sequences) / sequences
    beside_graphs = size.recomputed + size.temporary + short * size.saved
    without_graphs = None
    if args.no_cuda_graphs:
        without_graphs = "--no-cuda-graphs"
    elif device.type != "cuda":
        without_graphs = "no GPU"
    elif any(debugging):
        without_graphs = "TPNORM_DEBUG makes the host wait for the GPU"
    elif beside_graphs > spare:
        without_graphs = "too little memory"
    elif (1 + short) * size.on_host > min(on_host):
        without_graphs = "too little host memory"
    return Speedups(without_copy, without_graphs)
