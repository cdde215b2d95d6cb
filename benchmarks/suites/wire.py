"""A step with its communication, plain and interleaved, beside Megatron's linears + Liger.

Alone, the process is one rank of 8 on a simulated wire. Under torchrun the wire is real.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.case import Case, Work
from benchmarks.stacks.fake_group import fake_mesh
from benchmarks.stacks.model import RANK, Sizes, ours, peer
from benchmarks.stacks.with_trainer import join_world
from benchmarks.timing import DEVICE, DTYPE, ON_GPU, capture
from benchmarks.wire.group import NO_WIRE_TIME, Link, SimulatedGroup
from tpnorm.parallel import copy_engines
from tpnorm.parallel.group import Group
from tpnorm.train.world import count_devices, favour_collectives

_STACKS = {
    "plain": ours(graph="capture"),
    "interleaved": ours(graph="capture", interleave=True),
    "megatron": peer("with_megatron.model", graph="capture"),
    "fp8": ours(graph="capture", fp8=True),
    "fp8-interleaved": ours(graph="capture", fp8=True, interleave=True),
}
_COLLECTIVES = ("all-gather", "reduce-scatter")
_BANDWIDTHS = (360, 265)  # GB/s
NCCL_SMS = 16
_REPEATS = 20

Builders = dict[str, Callable[[], Work]]


def _step(name: str, sizes: Sizes, group: Callable[[], Any], **options: Any) -> Work:
    stack = _STACKS[name]
    return replace(stack, options={**stack.options, "tp_group": group(), **options}).build(sizes)


def _collective(name: str, sizes: Sizes, group: Callable[[], Any], overlap: bool = False) -> Work:
    """One collective of the plain step by itself: all tokens, in bf16."""
    whole = torch.randn(sizes.seq, sizes.batch, sizes.hidden, device=DEVICE, dtype=DTYPE)
    shard, tp_group = whole[: sizes.seq // sizes.tp].clone(), group()

    def repeated() -> None:
        for _ in range(_REPEATS):
            if overlap and name == "all-gather":
                copy_engines.all_gather(shard, Group(tp_group), 0).wait()
            elif overlap:
                copy_engines.reduce_scatter(whole, Group(tp_group), 0).wait()
            elif name == "all-gather":
                dist.all_gather_into_tensor(whole, shard, group=tp_group)
            else:
                dist.reduce_scatter_tensor(shard, whole, group=tp_group)

    return Work(capture(repeated), repeats=_REPEATS)


def _steps_case(title: str, sizes: Sizes, stacks: Builders) -> Case:
    return Case(title, stacks, rounds=4, steps=5, tokens=sizes.tokens, layers=sizes.layers)


def simulated_group(ranks: int, link: Link) -> SimulatedGroup:
    fake_mesh(ranks)  # Megatron asks whether there is a default group.
    return SimulatedGroup(ranks, link)


def _simulated(sizes: Sizes) -> dict[str, Case]:
    def on(link: Link) -> Callable[[], Any]:
        return partial(simulated_group, sizes.tp, link)

    found = {}
    for bandwidth in _BANDWIDTHS:
        links = {"": Link(bandwidth, NCCL_SMS), "-copy-engines": Link(bandwidth, sms=0)}
        steps: Builders = {}
        collectives: Builders = {}
        for suffix, link in links.items():
            steps |= {name + suffix: partial(_step, name, sizes, on(link)) for name in _STACKS}
            for name in _COLLECTIVES:
                collectives[name + suffix] = partial(_collective, name, sizes, on(link))
        wire = f"a SIMULATED wire of {bandwidth} GB/s"
        seconds = links[""].seconds(sizes.tokens * sizes.hidden * DTYPE.itemsize, sizes.tp)
        title = f"{wire}, whose formula gives {seconds * 1e6:.0f} us"
        found[f"{bandwidth}"] = _steps_case(f"{sizes}, on {wire}", sizes, steps)
        found[f"{bandwidth}/collectives"] = Case(title, collectives, rounds=3, is_kernel=True)
    steps = {name: partial(_step, name, sizes, on(NO_WIRE_TIME)) for name in _STACKS}
    return found | {"no-wire-time": _steps_case(f"{sizes}, SIMULATED collectives", sizes, steps)}


def _real(sizes: Sizes) -> dict[str, Case]:
    favour_collectives()
    device = join_world()
    sizes = replace(sizes, tp=dist.get_world_size())
    title = f"{sizes.tp} ranks over {dist.get_backend()}"
    if count_devices(device) < sizes.tp:
        title += " that SHARE A GPU, which says nothing of a real wire"

    def world() -> Any:
        return dist.group.WORLD

    steps: Builders = {name: partial(_step, name, sizes, world) for name in _STACKS}
    collectives: Builders = {n: partial(_collective, n, sizes, world) for n in _COLLECTIVES}
    if ON_GPU:  # These come last, since their symmetric buffers count in every later peak.
        for name in (name for name in _STACKS if name != "megatron"):
            steps[f"{name}-copy-engines"] = partial(_step, name, sizes, world, overlap=True)
        for name in _COLLECTIVES:
            collectives[f"{name}-copy-engines"] = partial(_collective, name, sizes, world, True)
    return {
        "steps": _steps_case(title, sizes, steps),
        "collectives": Case(title, collectives, rounds=3, is_kernel=True),
    }


def cases(tiny: bool) -> dict[str, Case]:
    return (_real if "RANK" in os.environ else _simulated)(RANK.shrunk(tiny))
