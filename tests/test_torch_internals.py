"""What tpnorm relies on in torch's private names. After an upgrade of torch, run this file first.

Each public name of `tpnorm.torch_internals` needs a test that is called `test_<name>`, or
`test_<name>_and_<name>` where one behaviour involves several.
"""

import ast
import copy
import functools
import gc
import inspect
import io
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules import module as global_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import tpnorm
from tests.parity import DEVICE, grid, own, randn
from tests.pipeline import pipelines
from tpnorm import torch_internals as internals


def test_every_name_has_a_test():
    names = set()
    files = Path(internals.__file__).parent.glob("*.py")
    for node in (node for file in files for node in ast.parse(file.read_text()).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names.update(target.id for target in node.targets)
        elif isinstance(node, ast.AnnAssign):
            names.add(node.target.id)
    assert {"version_of", "NoticesConversion", "FSDP_MARK", "current_gpu"} <= names

    tested = set()
    for title, test in globals().items():
        if title.startswith("test_"):
            named = title.removeprefix("test_").split("_and_")
            source = inspect.getsource(test)
            tested |= {n for n in names if n.lower() in named and f"internals.{n}" in source}
    assert not {name for name in names - tested if not name.startswith("_")}


# Tensors


def test_set_gradient_hook():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda grad: grad + 1)
    for hook, want in [(lambda g: 3 * g, 6), (lambda g: 5 * g, 10), (None, 2)]:
        internals.set_gradient_hook(x, "key", hook)
        assert torch.autograd.grad(x.sum(), x)[0].tolist() == [want] * 2


def test_sdpakernel():
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    q, k, v, dout = (randn(2, heads, 16, 64, dtype=dtype) for heads in (2, 1, 1, 2))
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    scores = wide[0] @ wide[1].mT / 8
    want = scores.softmax(-1) @ wide[2]
    wanted = want, scores.logsumexp(-1), *torch.autograd.grad(want, wide, dout.double())

    kernel = internals.SdpaKernel.chosen_for(q, k, v, causal=False)
    out, lse = kernel.forward(q, k, v, False, 1 / 8)
    got = out, lse, *kernel.backward(dout, q, k, v, out, lse, False, 1 / 8)
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).norm() <= max(torch.finfo(dtype).eps, 1e-5) * theirs.norm()


def test_version_of():
    x = torch.zeros(4)
    aliases, before = [x, x[:2], x.detach()], internals.version_of(x)
    x + 1
    assert internals.version_of(x) == before
    for changes, alias in enumerate(aliases, start=1):
        alias.add_(1)
        assert [internals.version_of(each) for each in aliases] == [before + changes] * 3


def test_base_of():
    x = torch.zeros(4, requires_grad=True) + 1
    assert internals.base_of(x.view(2, 2)[0]) is x
    assert internals.base_of(x) is None
    assert internals.base_of(x.view(2, 2).detach()) is None


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_assert_on_device(compiled):
    def checked(x):
        internals.assert_on_device(x >= 0, "x is negative")
        return x + 1

    if compiled:
        checked = torch.compile(checked, fullgraph=True, backend="aot_eager")
    assert checked(torch.tensor(1)) == 2
    assert checked(torch.tensor(1, device="meta")).is_meta  # so the host has read no value
    with pytest.raises(RuntimeError, match="x is negative"):
        checked(torch.tensor(-1))


def test_norms_of():
    tensors = [torch.full((size,), 6e4, dtype=torch.float16, device=DEVICE) for size in (4, 0, 9)]
    norms = internals.norms_of(tensors, torch.float32)  # they are too large for float16
    assert [norm.dtype for norm in norms] == [torch.float32] * 3
    assert [norm.item() for norm in norms] == pytest.approx([12e4, 0, 18e4])


def test_scale_all_():
    tensors = [torch.ones(size, dtype=torch.bfloat16, device=DEVICE) for size in (2, 3)]
    internals.scale_all_(tensors, torch.tensor(0.5, device=DEVICE))
    assert torch.cat(tensors).tolist() == [0.5] * 5


def test_leaves_of():
    other = object()
    assert internals.leaves_of({"a": (1, [other]), "b": "text"}) == [1, other, "text"]


def test_scaled_matmul():
    a, b = (randn(rows, 32).to(torch.float8_e4m3fn) for rows in (5, 16))
    scales = torch.tensor([2.0], device=DEVICE), torch.tensor([0.125], device=DEVICE)
    got = internals.scaled_matmul(a, b.t(), *scales, torch.float32, fast=False)
    torch.testing.assert_close(got, a.float() @ b.float().t() / 4, atol=2e-3, rtol=0)


def test_map_tensors():
    x = torch.ones(3)
    tree = {"pair": torch.return_types.max((x, x[:1])), "rest": [x[:2], ("text", None, 4)]}
    mapped = internals.map_tensors(len, tree)
    assert mapped == {"pair": (3, 1), "rest": [2, ("text", None, 4)]}
    assert mapped["pair"].indices == 1


@pytest.mark.ranks(2)
def test_waited_and_is_in_flight():
    x = torch.ones(4, device=DEVICE)
    result = funcol.all_reduce(x, "sum", dist.group.WORLD)
    assert internals.is_in_flight(result)
    arrived = internals.waited(result)
    assert type(arrived) is torch.Tensor and arrived.tolist() == [2] * 4
    for other in (x, None):
        assert not internals.is_in_flight(other) and internals.waited(other) is other


def _sharded(local):
    return DTensor.from_local(local, grid()["tp"], [Shard(0)])


@pytest.mark.ranks(2)
def test_has_no_memory():
    x = randn(4)
    in_flight = funcol.all_reduce(x, "sum", dist.group.WORLD)
    for wrapper in (_sharded(x), in_flight, FakeTensorMode().from_tensor(x)):
        assert internals.has_no_memory(wrapper)
    for plain in (x, nn.Parameter(x), in_flight.wait()):
        assert not internals.has_no_memory(plain)


# DTensors


@pytest.mark.ranks(2)
def test_unwrap():
    x = randn(4)
    parameter = nn.Parameter(_sharded(x))
    local = internals.unwrap(parameter)
    assert type(local) is torch.Tensor and local.grad_fn is None
    assert (local.data_ptr(), local.shape) == (x.data_ptr(), x.shape)
    assert internals.unwrap(x) is x and internals.unwrap(None) is None


@pytest.mark.ranks(2)
def test_placement_of_and_place_like():
    whole = randn(4, 3)
    like = _sharded(torch.zeros_like(own(whole)))
    placed = internals.place_like(own(whole), internals.placement_of(like))
    assert (placed.device_mesh, placed.placements) == (like.device_mesh, like.placements)
    assert (placed.shape, placed.stride()) == (whole.shape, whole.stride())
    assert not placed.requires_grad
    assert torch.equal(placed.full_tensor(), whole)
    assert internals.placement_of(whole) is None


@pytest.mark.ranks(2)
def test_version_watcher():
    tensor = _sharded(randn(4)) * 2
    watcher = internals.version_watcher(tensor)
    memory = weakref.ref(tensor.to_local().untyped_storage())
    for changed in (tensor, tensor.to_local()):
        before = internals.version_of(tensor)
        changed.add_(1)
        assert internals.version_of(watcher) == internals.version_of(tensor) > before
    del changed
    assert memory() is not None
    del tensor
    gc.collect()
    assert memory() is None


# Autograd


class _Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return 3 * x

    @staticmethod
    def backward(ctx, dout):
        return ctx.factor * dout, None


def test_direct_apply():
    x = torch.ones((), requires_grad=True)
    out = internals.direct_apply(_Triple)(x, 5)
    out.backward()
    assert (out.item(), x.grad.item()) == (3, 5)


def test_transforms_are_active():
    seen = []

    def probe(x):
        seen.append(internals.transforms_are_active())
        return x.sum()

    x = torch.ones(1)
    probe(x)
    torch.func.vmap(probe)(x)
    torch.func.grad(probe)(x)
    with forward_ad.dual_level():
        probe(x)
    probe(x)
    assert seen == [False, True, True, True, False]


def test_running_backward():
    seen = []

    def probed(x):
        out = x * 2
        if out.requires_grad:
            out.register_hook(lambda grad: seen.append(internals.running_backward()))
        return out

    for _ in range(2):
        x = torch.ones((), requires_grad=True)
        probed(checkpoint(probed, probed(x), use_reentrant=True)).backward()
        assert internals.running_backward() is None
    first, nested, last, next_pass, *_ = seen
    assert first == last
    assert None not in seen and len({first, nested, next_pass}) == 3


def test_backward_will_run():
    x = torch.ones((), requires_grad=True)
    early, elsewhere = _Triple.apply(x, 1), _Triple.apply(x, 1)
    middle = _Triple.apply(early, 1)
    finished = _Triple.apply(middle, 1)
    seen = []
    nodes = [early.grad_fn, finished.grad_fn, elsewhere.grad_fn]
    middle.register_hook(lambda grad: seen.extend(map(internals.backward_will_run, nodes)))
    (finished * 2).backward()
    assert seen == [True, True, False]


def test_creation_order():
    x = torch.ones((), requires_grad=True)
    tensors = [x.sin(), _Triple.apply(x, 1), x.cos()]
    first, second, third = (internals.creation_order(tensor.grad_fn) for tensor in tensors)
    assert first < second < third


def test_next_creation_order():
    expected = internals.next_creation_order()
    assert internals.creation_order(torch.ones((), requires_grad=True).sin().grad_fn) == expected


def test_wrap_reentrant_recompute():
    x = torch.ones((), requires_grad=True)
    out = checkpoint(lambda x: 2 * x, x, use_reentrant=True)
    internals.wrap_reentrant_recompute(out.grad_fn, lambda function, x: 3 * function(x))
    out.backward()
    assert x.grad == 6


def test_zero_all_():
    tensors = [torch.ones(2), torch.ones(0), torch.ones(3, dtype=torch.bfloat16)]
    internals.zero_all_(tensors)
    assert not any(tensor.any() for tensor in tensors)


@pytest.mark.ranks(2)
def test_before_groups_shut_down():
    calls, shutdown = [], vars(dist.ProcessGroup)["shutdown"]
    group = dist.new_group()
    try:
        internals.before_groups_shut_down(lambda: calls.append(group.size()))
        dist.destroy_process_group(group)
    finally:
        dist.ProcessGroup.shutdown = shutdown
    assert calls == [2]


@pytest.mark.gpu
def test_advance_captured_offset():
    before = torch.rand(4, device="cuda")
    generator, graph = torch.cuda.default_generators[before.get_device()], torch.cuda.CUDAGraph()
    start = generator.get_offset()
    with torch.cuda.graph(graph):
        offset = internals.advance_captured_offset(generator, 8)
        drawn = torch.rand(4, device="cuda")
    graph.replay()
    assert (offset, generator.get_offset()) == (8, start + 12)
    generator.set_offset(start + 8)
    assert torch.equal(drawn, torch.rand(4, device="cuda"))


def test_saved_tensor_hook():
    assert internals.saved_tensor_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        assert internals.saved_tensor_hook() is torch.clone
        x, seen = torch.ones(1, requires_grad=True), []
        checkpoint(lambda x: seen.append(internals.saved_tensor_hook()), x, use_reentrant=False)
        assert seen[0] is not None and seen[0] is not torch.clone
        assert internals.saved_tensor_hook() is torch.clone


def test_hidden_from_selective_checkpointing():
    seen = []

    def policy(context, operator, *args, **kwargs):
        seen.append(operator)
        return CheckpointPolicy.MUST_SAVE

    def function(x):
        with internals.hidden_from_selective_checkpointing():
            x = x.sin()
        return x.cos()

    x = torch.ones((), requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpoint(function, x, use_reentrant=False, context_fn=contexts).backward()
    assert torch.ops.aten.cos.default in seen and torch.ops.aten.sin.default not in seen
    assert x.grad == torch.autograd.grad(x.sin().cos(), x)[0]


def test_hidden_from_dispatch_modes():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        x @ x
        with internals.hidden_from_dispatch_modes():
            x @ x
    assert counter.get_total_flops() == 16


def test_writable():
    x, copied = torch.ones((), requires_grad=True), []
    assert internals.writable(x) is x

    def function(x):
        copied.append(internals.writable(x) is not x)
        return x.sin()

    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    checkpoint(function, x, use_reentrant=False, context_fn=contexts).backward()
    checkpoint(function, x, use_reentrant=False).backward()
    assert copied == [True, True, False, False]


# torch.compile


@pytest.mark.slow
def test_compiler_may_recompute_anything():
    def answer(x):
        return x + internals.compiler_may_recompute_anything()

    def traced(function):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(())).item()

    assert not traced(answer)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        assert traced(answer)

    region_budget = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    assert (region_budget is not None) == (torch.__version__ >= "2.13")
    if region_budget is not None:

        def in_region(x):
            with region_budget(0.5):
                return answer(x)

        assert traced(in_region)


def test_compiled_part():
    module = nn.Sequential(nn.Linear(2, 2))
    assert internals.compiled_part(module) is None
    assert internals.compiled_part(torch.compile(module, backend="eager")) is module
    assert internals.compiled_part(module) is None
    module.compile(backend="eager")
    assert internals.compiled_part(module) is module


def test_has_compiled_forward():
    module = nn.Linear(2, 2)
    assert not internals.has_compiled_forward(module)
    module.forward = functools.partial(module.forward)
    assert not internals.has_compiled_forward(module)
    module.forward = torch.compile(module.forward, backend="eager")
    assert internals.has_compiled_forward(module)


# Modules


def _fsdp1(module):
    device = torch.cuda.current_device() if DEVICE == "cuda" else torch.device("cpu")
    return FullyShardedDataParallel(module, device_id=device)


def _linear():
    return nn.Linear(4, 4, device=DEVICE)


@pytest.mark.ranks(2)
def test_wrapped_names():
    wrappers = [functools.partial(torch.compile, backend="eager"), checkpoint_wrapper, _fsdp1]
    for wrap, name in zip(wrappers, internals.WRAPPED_NAMES, strict=True):
        module = _linear()
        assert dict(wrap(module).named_children()) == {name: module}


def test_parameter_slots():
    module, stand_in = nn.Linear(1, 1, bias=False), torch.full((1, 1), 3.0)
    slots = internals.parameter_slots(module)
    assert list(slots) == ["weight", "bias"] and slots["weight"] is module.weight
    slots["weight"] = stand_in
    assert module(torch.ones(1)) == 3


def test_buffer_slots():
    module, stand_in = nn.Module(), torch.ones(1)
    module.register_buffer("scale", torch.zeros(1), persistent=False)
    slots = internals.buffer_slots(module)
    assert list(slots) == ["scale"]
    slots["scale"] = stand_in
    assert module.scale is stand_in


def test_child_slots():
    child = nn.ReLU()
    assert internals.child_slots(nn.Sequential(child, child)) == {"0": child, "1": child}


def test_is_persistent():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("dropped", torch.ones(1), persistent=False)
    names = [n for n in ("weight", "kept", "dropped") if internals.is_persistent(module, n)]
    assert names == list(module.state_dict()) == ["weight", "kept"]


def _hook(*args):
    return None


def test_has_own_hooks_and_call_is_observed():
    module = nn.Linear(2, 2)

    def answers():
        return internals.has_own_hooks(module), internals.call_is_observed(module)

    # Every way to hook a call is found by its name, so that a new one is tried too.
    def ways(owner):
        names = [name for name in dir(owner) if name.startswith("register_") and "ward_" in name]
        assert len(names) >= 4
        # The deprecated hook shares its dict with the full one, and would bar that for good.
        return [getattr(owner, n) for n in names if "full" in n or "backward_hook" not in n]

    assert answers() == (False, False)
    for register in ways(module):
        with register(_hook):
            assert answers() == (True, True), register
    with mock.patch.object(global_hooks, "_global_is_full_backward_hook", None):
        for register in ways(global_hooks):
            with register(_hook):
                assert answers() == (False, True), register
    with mock.patch.object(module, "forward"):
        assert answers() == (True, True)
    assert answers() == (False, False)
    module.compile(backend="eager")
    assert answers() == (False, True)


def test_forward_hook_slots():
    module = nn.Identity()
    handle = module.register_forward_hook(lambda *_: 1)
    before, after = internals.forward_hook_slots(module)
    after[handle.id] = lambda *_: 2
    assert not before and module(0) == 2


def test_move_pre_hook_to_end():
    module = nn.Identity()
    hooks = [lambda _, args, letter=letter: args[0] + letter for letter in "abc"]
    handles = [module.register_forward_pre_hook(hook) for hook in hooks]
    internals.move_pre_hook_to_end(module, hooks[0])
    assert module("") == "bca"
    handles[0].remove()
    assert module("") == "bc"


@pytest.mark.parametrize("compiled", ["never", "before", "after"])
def test_wrap_call(compiled):
    def wrapper(module, call, args, kwargs):
        return 10 * call(args[0] + 1, **kwargs), module

    torch.compiler.reset()
    module = nn.Identity()
    module.register_forward_pre_hook(lambda _, args: 2 * args[0])
    module.register_forward_hook(lambda _, args, out: out + 3)
    if compiled == "before":
        module.compile(backend="eager")
    internals.wrap_call(module, wrapper)
    if compiled == "after":
        module.compile(backend="eager")
    for called in (module, copy.deepcopy(module)):
        assert called(torch.ones(())) == (10 * (2 * (1 + 1) + 3), called)


def test_noticesconversion():
    seen = []

    class Watcher(internals.NoticesConversion, nn.Linear):
        def _converted(self):
            seen.append((self.weight.device.type, self.weight.dtype))

    parent = nn.Sequential(Watcher(2, 2))
    parent.half().to("meta").to_empty(device="cpu").to(torch.float64)
    assert seen == [
        ("cpu", torch.float16),
        ("meta", torch.float16),
        ("cpu", torch.float16),
        ("cpu", torch.float64),
    ]


# DDP, FSDP and distributed checkpoints


@pytest.mark.ranks(2)
def test_fsdp_mark():
    seen = []

    class Watcher(nn.Linear):
        def __setattr__(self, name, value):
            if name == internals.FSDP_MARK:
                seen.append((value, isinstance(self.weight, DTensor)))
            super().__setattr__(name, value)

    child = Watcher(4, 4, device=DEVICE)
    fully_shard(nn.Sequential(child), mesh=grid(2)["dp"])
    assert seen == [(True, True)]  # it is told once its parameters are cut


@pytest.mark.ranks(2)
def test_syncs_gradients_and_unsynced_gradients():
    unit = fully_shard(nn.Linear(4, 4, device=DEVICE), mesh=grid(2)["dp"])
    assert not internals.unsynced_gradients(unit)
    for syncs in (True, False, True):
        unit.set_requires_gradient_sync(syncs)
        unit(randn(3, 4)).sum().backward()
        assert internals.syncs_gradients(unit) == syncs
        assert len(internals.unsynced_gradients(unit)) == (0 if syncs else 2)


@pytest.mark.ranks(2)
def test_running_ddp():
    module, seen = _linear(), []
    module.register_forward_pre_hook(lambda *_: seen.append(internals.running_ddp()))
    ddp = DistributedDataParallel(module)
    ddp(randn(4)).sum().backward()
    module(randn(4))
    assert seen == [ddp, None]


@pytest.mark.ranks(2)
def test_is_fsdp1_view():
    module, seen = _linear(), []

    def look(module, args):
        for value in (module.weight, module.bias, module.bias * 1, args[0][0], None):
            seen.append(internals.is_fsdp1_view(value))

    module.register_forward_pre_hook(look)
    _fsdp1(module)(randn(2, 4))
    assert seen == [True, True, False, False, False]


@pytest.mark.ranks(2)
def test_hides_parameters():
    module = _linear()
    unit = _fsdp1(module)
    assert internals.hides_parameters(unit) and not internals.hides_parameters(module)
    assert [parameter.shape for parameter in unit.parameters()] == [(10,)]
    with FullyShardedDataParallel.summon_full_params(unit):
        assert not internals.hides_parameters(unit)
        assert [parameter.shape for parameter in unit.parameters()] == [(4, 4), (4,)]
    assert internals.hides_parameters(unit)


@pytest.mark.parametrize("whole", [True, False])
def test_caller_wants_whole_state(whole):
    """tpnorm asks from a child's `named_buffers`, so all of torch's functions must call that."""
    seen = []

    class Watcher(nn.Linear):
        def named_buffers(self, *args, **kwargs):
            seen.append(internals.caller_wants_whole_state())
            return super().named_buffers(*args, **kwargs)

    model = nn.Sequential(Watcher(2, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    weights, moments = state_dicts.get_state_dict(model, optimizer)
    assert seen and not any(seen)
    for function, arguments in [
        (state_dicts.get_model_state_dict, {}),
        (state_dicts.get_optimizer_state_dict, {"optimizers": optimizer}),
        (state_dicts.get_state_dict, {"optimizers": optimizer}),
        (state_dicts.set_model_state_dict, {"model_state_dict": weights}),
        (
            state_dicts.set_optimizer_state_dict,
            {"optimizers": optimizer, "optim_state_dict": moments},
        ),
    ]:
        seen.clear()
        function(model, **arguments, options=state_dicts.StateDictOptions(full_state_dict=whole))
        assert seen and any(seen) == whole, function


@pytest.mark.ranks(2)
def test_fsdp1_wants_the_whole_state():
    module, seen = _linear(), []
    module.register_state_dict_post_hook(
        lambda *_: seen.append(internals.caller_wants_whole_state())
    )
    module.state_dict()
    unit = _fsdp1(module)
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        with FullyShardedDataParallel.state_dict_type(unit, StateDictType[kind]):
            unit.state_dict()
    assert seen == [False, True, True, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_refuse_in_distributed_checkpoints(tmp_path):
    def refusal(*args):
        raise TypeError("this is a shard")

    state, file = {"weight": torch.ones(2)}, io.BytesIO()
    dcp.save(state, checkpoint_id=tmp_path / "whole")
    internals.refuse_in_distributed_checkpoints(state["weight"], refusal)
    with pytest.raises(dcp.CheckpointException, match="this is a shard"):
        dcp.save(state, checkpoint_id=tmp_path / "shard")
    with pytest.raises(dcp.CheckpointException, match="this is a shard"):
        dcp.load(state, checkpoint_id=tmp_path / "whole")

    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)["weight"]
    assert loaded.tolist() == [1, 1] and not vars(loaded)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_checkpoint_index_names(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    index = (tmp_path / ".metadata").read_bytes()
    for name in internals.CHECKPOINT_INDEX_NAMES:
        assert all(part.encode() in index for part in name.rsplit(".", 1))


# Collectives


@pytest.mark.parametrize("name", ["nccl", "nccl2", "gloo", "fake"])
def test_is_on_nccl(name):
    group = mock.Mock(_device_types=[torch.device("cuda")])
    group._get_backend().name.return_value = name
    assert internals.is_on_nccl(group) == (name in ("nccl", "nccl2"))
    group._device_types = [torch.device("cpu")]
    assert not internals.is_on_nccl(group)


def _of_this_rank():
    """[1, 2] on rank 0, and [10, 20] on rank 1."""
    return torch.tensor([1.0, 2.0], device=DEVICE) * 10 ** dist.get_rank()


@pytest.mark.ranks(2)
def test_functional_collectives():
    operators, name = internals.functional_collectives, dist.group.WORLD.group_name
    x, rank = _of_this_rank(), dist.get_rank()
    for result, want in [
        (operators.all_gather_into_tensor(x, 2, name), [1, 2, 10, 20]),
        (operators.reduce_scatter_tensor(x, "sum", 2, name), [[11], [22]][rank]),
        (operators.all_reduce(x, "sum", name), [11, 22]),
        (operators.broadcast(x, 0, name), [1, 2]),
        (operators.all_to_all_single(x, [1, 1], [1, 1], name), [[1, 10], [2, 20]][rank]),
    ]:
        assert operators.wait_tensor(result).tolist() == want
    assert torch.equal(x, _of_this_rank())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
def test_all_gather_and_reduce_scatter_and_directcollective(background):
    for direct, want in [
        (internals.ALL_GATHER, [1, 2, 10, 20]),
        (internals.REDUCE_SCATTER, [[11], [22]][dist.get_rank()]),
    ]:
        out = torch.zeros(len(want), device=DEVICE)
        assert isinstance(direct, internals.DirectCollective)
        start = getattr(dist.group.WORLD, direct.method)
        work = start(out, _of_this_rank(), direct.options[background])
        if background or work is not None:  # NCCL has nothing to wait for in the foreground
            work.wait()
        assert out.tolist() == want


@pytest.mark.ranks(2)
def test_group_named():
    for group in (dist.group.WORLD, grid(2).get_group("tp")):
        assert internals.group_named(group.group_name) is group


@pytest.mark.ranks(2)
def test_beforecollectives():
    torch.compiler.reset()
    seen, compiled, world = [], [], dist.group.WORLD

    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    def note(collective):
        seen.append((collective.group_name, collective.tensors[0].numel()))

    x = torch.ones(3, device=DEVICE, requires_grad=True)
    with internals.BeforeCollectives(note):
        dist.all_reduce(torch.ones(2, device=DEVICE))
        tpnorm.copy_to_group(x, world).sum().backward()
        DTensor.from_local(torch.ones(4, device=DEVICE), grid()["tp"], [Shard(0)]).full_tensor() + 1
        torch.compile(lambda y: tpnorm.reduce_from_group(y, world), backend=backend)(x[:1].detach())
    name, of_mesh = world.group_name, grid().get_group("tp").group_name
    assert seen == [(name, 2), (name, 3), (of_mesh, 4), (name, 1)]
    assert compiled


@pytest.mark.ranks(2)
def test_collective():
    seen, name, x = [], dist.group.WORLD.group_name, torch.ones(2, 3, device=DEVICE)
    operators, rank = internals.functional_collectives, dist.get_rank()
    with internals.BeforeCollectives(seen.append):
        dist.broadcast(x, 1)
        operators.wait_tensor(operators.broadcast(x, 1, name))
        dist.all_to_all_single(torch.empty_like(x), x)
        operators.wait_tensor(operators.all_to_all_single(x, [2 * rank] * 2, [0, 2], name))
    assert all(isinstance(collective, internals.Collective) for collective in seen)
    assert [(collective.root, collective.all_to_all_bytes) for collective in seen] == [
        (1, None),
        (1, None),
        (None, ([12, 12], [12, 12])),
        (None, ([0, 24], [24 * rank] * 2)),
    ]


@pytest.mark.ranks(2)
def test_devices_served_and_backend_for():
    assert DEVICE in internals.devices_served(dist.group.WORLD)
    assert internals.is_on_nccl(dist.group.WORLD) == (DEVICE == "cuda")
    if DEVICE == "cuda":
        return  # a world that is bound to a GPU cannot make a group for the CPU alone
    group = dist.new_group(backend="cpu:gloo")
    assert internals.devices_served(group) == {"cpu"}
    assert internals.backend_for(group, "cpu") == "gloo"
    assert internals.backend_for(group, "cuda") is None
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_symmetric_memory_operators(device):
    """They have no CPU kernels, so without a GPU this shows their arguments and shapes."""
    operators, name = internals.symmetric_memory_operators(), dist.group.WORLD.group_name
    x, weight = torch.randn(16, 16, 32, device=device), torch.randn(32, 64, device=device)
    same = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    for dim in (0, 1):
        tokens, features = own(x, dim).contiguous(), own(x, 2).contiguous()
        whole, (out,) = operators.fused_all_gather_matmul(
            tokens, [weight], dim, name, return_A=True
        )
        same(whole, x)
        same(out, x @ weight)
        out = operators.fused_matmul_reduce_scatter(features, own(weight), "sum", dim, name)
        same(out, own(x @ weight, dim))
    wait = internals.functional_collectives.wait_tensor if x.is_cuda else lambda result: result
    same(wait(operators.all_gather(own(x), name)), x)
    same(wait(operators.reduce_scatter(x, "sum", name)), 2 * own(x))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_reserve_symmetric_workspace():
    """A graph keeps its results after a larger collective has had the buffer replaced."""
    operators, name = internals.symmetric_memory_operators(), dist.new_group().group_name
    x = torch.randn(16, 32, device="cuda")
    internals.reserve_symmetric_workspace(name, x.nbytes)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        whole = internals.functional_collectives.wait_tensor(operators.all_gather(own(x), name))
    internals.reserve_symmetric_workspace(name, 2**23 + 1)
    graph.replay()
    assert torch.equal(whole, x)


# CUDA


@pytest.mark.gpu
def test_current_gpu():
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            assert internals.current_gpu() == index


@pytest.mark.gpu
def test_current_raw_stream():
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            assert internals.current_raw_stream(stream.device_index) == stream.cuda_stream


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_as_function_output(compiler):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return internals.as_function_output(x.clone().view(-1).mul_(2))

        @staticmethod
        def backward(ctx, dout):
            return 2 * dout

    def function(x):
        return Doubled.apply(x).mul_(3)

    torch.compiler.reset()
    x = torch.ones(3, requires_grad=True)
    (torch.compile(function, backend=compiler) if compiler else function)(x).sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


def test_weight_norm_dim():
    layer = torch.nn.utils.parametrizations.weight_norm(nn.Linear(2, 2), dim=1)
    assert internals.weight_norm_dim(layer.parametrizations.weight[0]) == 1
    assert internals.weight_norm_dim(nn.Softmax(1)) is None


# Pipelines


@pytest.mark.ranks(2)
def test_forward_dtype():
    for dtype in (None, torch.bfloat16):
        policy = MixedPrecisionPolicy(param_dtype=dtype)
        unit = fully_shard(nn.Linear(4, 4, device=DEVICE), mesh=grid(2)["dp"], mp_policy=policy)
        assert internals.forward_dtype(unit) is dtype


def test_backward_retains_graph():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.backward_retains_graph()))
    for retains in (True, False):
        x.sin().backward(retain_graph=retains)
    assert seen == [True, False]


def test_backward_wants():
    x, weight, seen = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    out = x.sin() * weight
    node = out.grad_fn
    node.register_prehook(
        lambda _: seen.append([internals.backward_wants(node, i) for i in (0, 1)])
    )
    for wanted in (x, weight):
        torch.autograd.grad(out.sum(), wanted, retain_graph=True)
    out.sum().backward()
    assert seen == [[True, False], [False, True], [True, True]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["interleaved", "v"])
def test_running_stage_and_stagecall_and_pipelining(kind):
    modules, calls = [nn.Linear(4, 4, device=DEVICE) for _ in range(2)], []
    x = randn(2 * pipelines.MICRO_BATCHES, 4)
    modules[1].register_forward_pre_hook(
        lambda _, args: calls.append((internals.running_stage(), args))
    )
    in_loss = []

    def loss_fn(out, _):
        in_loss.append(internals.running_stage())
        return out.sum()

    pipelines.schedule_of(kind, modules, pipelines.grid(pp=1), loss_fn).step(x, target=x)
    assert internals.PIPELINING in sys.modules and internals.running_stage() is None
    (inference, _), *_, (call, args) = calls
    assert isinstance(call, internals.StageCall) and inference.inputs is None
    assert call.module is modules[1] and call.inputs[0] is args[0] is in_loss[-1].inputs[0]
    assert call.has_backward and call.averages_gradients and call.splits_backward == (kind == "v")
    assert len(call.all_kwargs) == pipelines.MICRO_BATCHES
    assert call.cut_along_first_dimension()[0].equal(x[:2])


def test_new_wrapper_and_call_without_subclass_rules_and_unsafe_view_and_cast_operator():
    seen = []

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "ruled"

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return torch.ones(2, 3)

    x = internals.new_wrapper(Wrapper, (2, 3), torch.float32, torch.device("cpu"))
    assert x.double() == "ruled" and not seen
    assert type(internals.call_without_subclass_rules(torch.Tensor.double, [x], {})) is torch.Tensor
    assert seen == [internals.cast_operator]
    assert internals.unsafe_view(torch.ones(2, 3), [6]).shape == (6,)


def test_intercept_parameter_reads_and_backward_hook_slots():
    linear = nn.Linear(2, 2, bias=False)
    weight = linear.weight
    internals.intercept_parameter_reads(linear, lambda name, parameter: 2 * parameter)
    for module in (linear, copy.deepcopy(linear)):
        assert module.weight.equal(2 * weight) and module.bias is None
        assert module.state_dict()["weight"].equal(weight)
    assert next(linear.parameters()) is weight is internals.parameter_slots(linear).get("weight")
    linear.register_full_backward_hook(print)
    assert [len(hooks) for hooks in internals.backward_hook_slots(linear)] == [0, 1]
