"""A mixture of experts beside transformers' compiled `grouped_mm` experts and Liger's fused MoE."""

from dataclasses import replace
from functools import partial

from benchmarks.case import Case, Work
from benchmarks.stacks.experts import SparseSizes, experts_alone, whole_mixture
from benchmarks.stacks.model import Stack, model_case
from benchmarks.suites.wire import NCCL_SMS, simulated_group
from benchmarks.wire.group import Link

QWEN3 = SparseSizes("Qwen3-30B-A3B's experts", layers=1, hidden=2048, ffn=768, batch=4, kv_heads=4)
_ALONE = {
    "qwen3": QWEN3,
    "few-tokens": replace(QWEN3, batch=1),
    "crowded": replace(QWEN3, name=f"{QWEN3.name}, one with half the tokens", crowding=0.5),
    "olmoe": replace(QWEN3, name="OLMoE's experts", ffn=1024, experts=64),
    "mixtral": replace(QWEN3, name="Mixtral's experts", hidden=4096, ffn=14336, experts=8, top_k=2),
}
_LAYERS = {
    "tpnorm": Stack("experts.layers", {}),
    "compiled": Stack("experts.layers_of_transformers", {}),
    "liger": Stack("experts.layers_of_transformers", {"liger": True}),
}


def _alone(sizes: SparseSizes, names: tuple[str, ...] = ("tpnorm", "compiled", "liger")) -> Case:
    stacks = {name: partial(experts_alone, name, sizes) for name in names}
    # A turn takes about a tenth of a second or more, so that the card runs at its power limit.
    steps = max(
        2, min(100, 2**42 * sizes.tp // (sizes.tokens * sizes.top_k * sizes.hidden * sizes.ffn))
    )
    steps = steps if sizes.name != "tiny" else 1
    return Case(str(sizes), stacks, rounds=9, steps=steps, tokens=sizes.tokens, same_gradient=True)


def _on_a_wire(sizes: SparseSizes, bandwidth: int, interleave: bool) -> Work:
    group = simulated_group(sizes.tp, Link(bandwidth, NCCL_SMS))
    options = {"tp_group": group, "interleave": interleave}
    return Stack("experts.layers", options, graph="capture").build(sizes)


def cases(tiny: bool) -> dict[str, Case]:
    found = {name: _alone(sizes.shrunk(tiny)) for name, sizes in _ALONE.items()}
    # Liger reads from the device, and so cannot run in a graph.
    rank = replace(QWEN3, name=f"One rank of 8, in a graph, {QWEN3.name}", tp=8).shrunk(tiny)
    found["rank"] = _alone(rank, ("tpnorm", "compiled"))
    stacks = dict(found["rank"].stacks)
    stacks["tpnorm-layer"] = partial(whole_mixture, rank)
    found["rank"] = replace(found["rank"], stacks=stacks, same_gradient=False)

    layers = replace(QWEN3, name="4 Qwen3-30B-A3B layers", layers=4).shrunk(tiny)
    found["layers"] = model_case(layers, _LAYERS, rounds=12, steps=6)
    # The simulated wire has no all-to-all, which ranks that share a KV head would need.
    split = replace(layers, name=f"{layers.name} with 8 KV heads", kv_heads=8, tp=8)
    for bandwidth in (360, 265):
        found[f"wire/{bandwidth}"] = Case(
            f"One rank of 8, {split}, on a SIMULATED wire of {bandwidth} GB/s",
            {
                "tpnorm": partial(_on_a_wire, split, bandwidth, False),
                "tpnorm-interleaved": partial(_on_a_wire, split, bandwidth, True),
            },
            rounds=4,
            steps=5,
            tokens=split.tokens,
            layers=split.layers,
        )
    return found
