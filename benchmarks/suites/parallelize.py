"""One rank of 8 of a parallelized transformers model, beside `Llama` and transformers' own TP.

Each stack maps ids to the last norm's whole output, which is all that TRL asks of a backbone.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tpnorm
from benchmarks.case import Case, Record, Work
from benchmarks.measure import local
from benchmarks.stacks.fake_group import fake_mesh
from benchmarks.stacks.model import randomise, training_work
from benchmarks.timing import DEVICE, DTYPE

RANKS, BATCH = 8, 2
_COMMON = {"num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 32768}
_LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
_LLAMA |= {"num_key_value_heads": 8}
_QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
_QWEN |= {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768}
_QWEN |= {"num_experts_per_tok": 8, "norm_topk_prob": True}
_TINY = {"num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 16, "vocab_size": 512}
_TINY |= {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64}
_TINY |= {"num_experts": 16}

Backbone = tuple[nn.Module, Callable[[Tensor], Tensor]]


def _llama(fields: Record) -> Backbone:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        model = tpnorm.Llama.from_config(
            folder, tp_group=fake_mesh(RANKS), device=DEVICE, dtype=DTYPE
        )
    return model, model.hidden_states


def _of_transformers(fields: Record, split: Callable[..., Any]) -> Backbone:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**fields, use_cache=False)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
    split(model.train(), fake_mesh(RANKS))
    return model, lambda ids: model.model(ids).last_hidden_state


def _parallelized(fields: Record) -> Backbone:
    return _of_transformers(fields, tpnorm.parallelize)


def _transformers_tp(fields: Record) -> Backbone:
    """transformers' plan cannot share a KV head between ranks, so here each has one of its own."""
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    return _of_transformers(fields | {"num_key_value_heads": RANKS}, apply_tensor_parallelism)


def _work(build: Callable[[Record], Backbone], fields: Record, length: int) -> Work:
    model, forward = build(fields)
    randomise(model)
    in_use = {name: p for name, p in model.named_parameters() if "head" not in name}
    # Large embeddings keep the tokens apart, so that the experts' load is about even.
    embedding = next(p for name, p in in_use.items() if "embed" in name)
    local(embedding.detach()).normal_(std=4.0)
    # No other rank is there to look up its ids.
    ids = torch.randint(fields["vocab_size"] // RANKS, (BATCH, length), device=DEVICE)
    upstream = torch.randn(BATCH, length, fields["hidden_size"], device=DEVICE, dtype=DTYPE)
    work = training_work(
        partial(forward, ids),
        list(in_use.values()),
        weights=[*model.parameters(), *model.buffers()],
        upstream=upstream,
    )
    return replace(work, counts_collectives=True)


def _case(name: str, fields: Record, tiny: bool) -> Case:
    fields, length = _COMMON | fields, 32 if tiny else 4096
    if tiny:
        fields = {key: _TINY.get(key, value) for key, value in fields.items()}
    builders = {"Llama": _llama, "parallelize": _parallelized, "transformers": _transformers_tp}
    stacks = {key: partial(_work, build, fields, length) for key, build in builders.items()}
    layers = fields["num_hidden_layers"]
    title = f"One rank of {RANKS}, {layers} {name} layers, {BATCH} x {length} tokens"
    return Case(title, stacks, rounds=5, steps=2, tokens=BATCH * length, layers=layers)


def cases(tiny: bool) -> dict[str, Case]:
    return {
        "llama": _case("Llama-3-8B", _LLAMA, tiny),
        "qwen3-moe": _case("Qwen3-30B-A3B", _QWEN, tiny),
    }
