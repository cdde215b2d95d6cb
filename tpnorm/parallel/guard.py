"""The checks across ranks that layers make as they run.

Most mistakes in a user's torch code show in one of three ways: replicas differ, shards that should
differ are identical, or the ranks have other inputs. So each rank notes checksums, and the ranks
compare their notes in an *exchange*. That waits for the device, so it is ever rarer: see `is_due`.

An exchange is a collective. It therefore starts only in calls that all ranks of the group make
anyway, and counts of those calls alone decide when. Any other code, such as the optimizer's hook in
`tpnorm.parallel.optimizers`, leaves its notes for the next exchange.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpnorm.host_reads import can_read
from tpnorm.parallel import checksums, comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import known_parameters, sharding_of
from tpnorm.parallel.plain_shards import check_computed_shard, guard_parameter
from tpnorm.torch_internals import (
    backend_for,
    devices_served,
    group_named,
    has_no_memory,
    hidden_from_dispatch_modes,
    parameter_slots,
    transforms_are_active,
    unwrap,
)

# The longest gaps between checks: of what comes once a step, and of activations, whose count all
# layers share. They are primes, so that the checks fall on each layer or micro-batch in turn.
STEP_INTERVAL, ACTIVATION_INTERVAL = 509, 4093
Judge = Callable[[Sequence[str], Tensor], None]


def is_due(count: int, interval: int = STEP_INTERVAL) -> bool:
    """Whether call or step number `count` is checked: 1, 2, 4, 8 and so on, then each interval."""
    if count % interval == 0 or (count < interval and count & (count - 1) == 0):
        return True
    return "TPNORM_DEBUG" in os.environ and debugging()


def debugging() -> bool:
    """Whether TPNORM_DEBUG asks for a check in every call."""
    return os.environ.get("TPNORM_DEBUG", "0") not in ("", "0")


class _Note(NamedTuple):
    judge: Judge
    names: Sequence[str]
    checksums: Tensor


class Watch:
    """This rank's counts and notes for one process group."""

    def __init__(self, process_group: Any) -> None:
        # Benchmarks play one rank of a group on a backend that only echoes, or on none.
        backends = {backend_for(process_group, kind) for kind in devices_served(process_group)}
        self.has_peers = bool(backends - {"fake"})
        self.paused = False
        self.calls: Counter[str] = Counter()  # of each check, since a model was built or loaded
        self.check_calls = 0  # how many calls could have started an exchange
        self.postponed = False  # an exchange was due where the host could not wait
        self.loads = 0  # how many state dicts were loaded into the group's modules
        # The modules that were loaded, in order, stay here until their weights are checked.
        self.loaded: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.loads_checked = 0  # `loads` at the last `check_loaded`
        self.updates: Any = 0  # the optimizer steps since the last exchange that were not skipped
        self.notes: dict[Hashable, _Note] = {}
        self.shapes: dict[str, str] = {}  # notes of the tensors that need one shape and dtype
        self.serial = 0  # counts the notes that all ranks make in the same order

    def can_note(self, tensor: Tensor) -> bool:
        """Whether checks are on, and `tensor` has values that no CUDA graph is recording."""
        if self.paused or not self.has_peers or os.environ.get("TPNORM_CHECKS") == "0":
            return False
        if tensor.is_meta or has_no_memory(tensor) or transforms_are_active():
            return False
        return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())

    def note(self, judge: Judge, rows: Mapping[str, Tensor], key: Hashable = None) -> None:
        """Keep named checksums for `judge`, with a `key` if one rank may run this code alone."""
        if key is None:
            self.serial += 1
            key = self.serial
        if rows:
            device = next(iter(rows.values())).device
            stacked = torch.stack([row.to(device) for row in rows.values()])
            self.notes[key] = _Note(judge, list(rows), stacked)

    def exchange(self, group: Group, beside: Tensor) -> None:
        """Judge the notes that all ranks have, unless the host must not wait for `beside`."""
        self.postponed = not (can_read(beside) or debugging())
        if self.postponed:
            return
        notes = self.notes
        # Notes are of the same thing only if their names, and any count of calls, agree.
        rows = {
            (key, self.calls[str(key)], *note.names): note.checksums.tolist()
            for key, note in notes.items()
        }
        own = self.shapes, int(self.updates), rows
        self.notes, self.shapes, self.updates, self.serial = {}, {}, 0, 0
        with torch.cuda.device(beside.get_device()):  # NCCL sends objects through the current one
            shapes, counts, all_rows = zip(*comm.gather_objects(own, group), strict=True)
        for name, shape in shapes[0].items():
            if any(theirs.get(name, shape) != shape for theirs in shapes):
                ranks = ", ".join(f"rank {r} has {has.get(name)}" for r, has in enumerate(shapes))
                raise ValueError(f"{name} needs equal shards on every rank, but {ranks}")
        if len(set(counts)) > 1:
            raise ValueError(
                f"some ranks of tp_group have skipped an optimizer step: of late they made {counts}"
                " steps. torch.amp.GradScaler sees an overflow in one rank's plain shards only. "
                "Build the model with a DeviceMesh as tp_group, or use ShardedGradScaler with an "
                "optimizer that is not fused"
            )
        for key in all_rows[0]:
            if all(key in theirs for theirs in all_rows):
                judge, names, like = notes[key[0]]
                values = [theirs[key] for theirs in all_rows]
                judge(names, torch.tensor(values, dtype=like.dtype, device="cpu"))


watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


def watch_of(group: Group) -> Watch:
    key = group.process_group
    return watches.get(key) or watches.setdefault(key, Watch(key))


@contextmanager
def unseen() -> Iterator[None]:
    """A block whose operators autograd, selective checkpointing and FLOP counters do not see."""
    with hidden_from_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _judge_of_inputs(group: Group) -> Judge:
    return partial(checksums.judge_inputs, group=group.argument)


def check_equal_shards(
    name: str, x: Tensor, group: Group, *, values: bool = False, detail: str = ""
) -> None:
    """When due, raise on every rank unless all have the same shape, dtype and `detail`.

    With `values`, those must be the same too. All ranks of the group must call it.
    """
    if group.size == 1 or torch.compiler.is_compiling():
        return
    watch = watch_of(group)
    watch.calls[name] = count = watch.calls[name] + 1
    watch.check_calls += 1
    for recording in _recordings:
        recording.add(group, x if values else None)
    interval = ACTIVATION_INTERVAL if x.is_floating_point() else STEP_INTERVAL
    if is_due(count, interval) and watch.can_note(x):
        with unseen():
            if values:
                watch.note(_judge_of_inputs(group), {name: checksums.of_input(x)})
            watch.shapes[name] = f"{tuple(x.shape)} {x.dtype}{detail}"
            watch.exchange(group, x)


def check_replicated(name: str, x: Tensor, group: Group) -> None:
    """When due, raise on every rank unless all have the same `x`, up to rounding."""
    check_equal_shards(name, x, group, values=True)


def note_replicated(name: str, x: Tensor, group: Group) -> None:
    """Have the next exchange compare `x`. One rank may call this alone, as it sends nothing."""
    if torch.compiler.is_compiling():
        return
    watch = watch_of(group)
    watch.calls[name] += 1
    if is_due(watch.calls[name]) and watch.can_note(x):
        with unseen():
            watch.note(_judge_of_inputs(group), {name: checksums.of_input(x)}, key=name)


@torch.library.custom_op("tpnorm::checked_ids", mutates_args=())
def checked_ids(ids: Tensor, group_name: str, argument: str) -> Tensor:
    """Check `ids` across the ranks, and return a copy. As an operator, it runs in compiled code."""
    group = Group(group_named(group_name), argument)
    check_loaded(group, ids)
    check_replicated("input_ids", ids, group)
    return ids.clone()


checked_ids.register_fake(lambda ids, *_: torch.empty_like(ids))


def guard_forward(module: Any) -> None:
    """Check a module's weights, at the start of a forward that all ranks of its group run.

    The first call after the module was built or loaded compares all weights under it.
    """
    sharding = module._sharding
    if sharding.group.size == 1:
        return
    slots = parameter_slots(module)
    for name in sharding.sharded:
        if name not in slots:
            check_computed_shard(module, name)
    if not torch.compiler.is_compiling() and sharding.unchecked:
        # A module with no weights has nothing to exchange, and a meta tensor starts no exchange.
        first = unwrap(next(module.parameters(), torch.empty(0, device="meta")))
        if not (first.is_meta and first.numel()):
            _check_weights(dict(module.named_modules(prefix=sharding.owner)), sharding.group, first)


def check_loaded(group: Group, beside: Tensor) -> None:
    """Check newly loaded weights where no `guard_forward` runs: in compiled code and graphs."""
    watch = watch_of(group)
    if watch.loads_checked != watch.loads and watch.can_note(beside):
        watch.loads_checked = watch.loads
        named = {f"{type(module).__name__}[{i}]": module for i, module in enumerate(watch.loaded)}
        _check_weights(named, group, beside)


def _check_weights(modules: Mapping[str, nn.Module], group: Group, beside: Tensor) -> None:
    """Compare the weights of those of the named `modules` that are on the group."""
    watch, shardings, shards, replicas = watch_of(group), [], {}, {}
    with unseen():
        for path, module in modules.items():
            sharding = sharding_of(module)
            if sharding is None or sharding.group.name != group.name:
                continue
            shardings.append(sharding)
            watch.loaded.pop(module, None)
            for name, weight, dim in known_parameters(module):
                label, local = f"{path}.{name}", unwrap(weight)
                if dim is not None and group.mesh is None:
                    guard_parameter(label, weight)
                if dim is None and watch.can_note(local):
                    replicas[f"{label} {list(local.shape)}"] = checksums.of_replica(local)
                elif dim is not None and watch.can_note(local) and not sharding.repeats_itself:
                    shards[label] = checksums.of_shard(local, dim)
        watch.note(checksums.judge_shards, shards)
        watch.note(checksums.judge_replicas, replicas)
        if watch.can_note(beside):
            watch.exchange(group, beside)
    for sharding in shardings:
        sharding.unchecked = False
    watch.calls.clear()  # so that this model's first inputs are checked


class Recording:
    """A block that records the checks of a function, to repeat them after replays of its graph."""

    def __init__(self, arguments: Mapping[Any, Tensor]) -> None:
        self.arguments = arguments  # the tensors that every replay reads, by position or name
        self.groups: dict[str, tuple[Group, dict[Any, Tensor]]] = {}  # with their whole arguments

    def __enter__(self) -> None:
        _recordings.append(self)

    def __exit__(self, *exception: object) -> None:
        _recordings.remove(self)

    def add(self, group: Group, replicated: Tensor | None) -> None:
        _, whole = self.groups.setdefault(group.name, (group, {}))
        whole.update({name: x for name, x in self.arguments.items() if x is replicated})

    def check(self, device: torch.device | str) -> None:
        """When due, compare newly loaded weights, the whole arguments, and all notes that wait."""
        for group, whole in self.groups.values():
            nothing = torch.empty(0, dtype=torch.int64, device=device)
            check_loaded(group, nothing)
            for name, argument in whole.items():
                note_replicated(f"argument {name!r} of a graph step", argument, group)
            check_equal_shards("a graph step", nothing, group)


_recordings: list[Recording] = []


@contextmanager
def paused(group: Group) -> Iterator[None]:
    """A block without checks on `group`, in which the ranks may make different calls."""
    watch = watch_of(group)
    before = watch.paused, watch.calls.copy(), watch.serial
    watch.paused = True
    try:
        yield
    finally:
        watch.paused, watch.calls, watch.serial = before
