"""On a GPU: no race between the streams of compute, wgrads and wire, over NCCL and copy engines.

Ranks that share a GPU wait for each other's time slices in every collective. So these tests take
two blocks, which need few kernels too, and each rank compares its own shards.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.fp8.test_ranks import WHOLE_MODEL
from tests.interleave.models import own_grads, own_step, stack_of, tokens
from tests.parity import assert_same, count, own, recording, tp_group
from tpnorm.fused.matmul import Matmul
from tpnorm.fused.wire import CopyEngineWire, OverlappedWire
from tpnorm.interleave import wgrad_stream
from tpnorm.interleave.deferred import DeferredLinear, DeferredWire
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]
_CYCLES = 4_000_000  # about 2 ms, which is many kernels of these sizes


def _overwrite_free_memory():
    """With NaN, in every block that the allocator would give to this stream."""
    stream = torch.cuda.current_stream().cuda_stream
    sizes = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream and segment["segment_type"] == "small"
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    pieces = [min(size - start, 2**20) for size in sizes for start in range(0, size, 2**20)]
    return [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in sorted(pieces)]


@contextlib.contextmanager
def _disturbed(late):
    """Around each start of a collective. One rank's delay holds up the other rank's wire."""

    def disturbing(start):
        def run(*arguments, **options):
            _overwrite_free_memory()
            if late == f"rank {dist.get_rank()}":
                torch.cuda._sleep(_CYCLES)
            result = start(*arguments, **options)
            if late == "compute after":
                torch.cuda._sleep(_CYCLES)
            return result

        return run

    starts = ("start_gather", "reduce", "finish_reduce")
    patches = {name: disturbing(getattr(DeferredWire, name)) for name in starts}
    with (
        mock.patch.multiple(DeferredWire, **patches),
        mock.patch.object(DeferredLinear, "prefetch", disturbing(DeferredLinear.prefetch)),
    ):
        yield


@pytest.mark.parametrize(
    ("rows", "fp8", "overlap"),
    [(3, False, False), (1, False, True), (1, True, False), (3, True, True)],
)
def test_delays_and_overwritten_memory_change_nothing(rows, fp8, overlap):
    group, x = tp_group("group"), tokens(rows)
    stack = stack_of(group, fp8=fp8, overlap=overlap)
    want = own_step(stack, x)
    plain = own_step(stack_of(group, interleave=False, fp8=fp8), x)
    assert_same(want, plain, WHOLE_MODEL if fp8 else 1e-5)
    for late in ("rank 1", "compute after"):
        with _disturbed(late):
            assert_same(own_step(stack, x), want, 1e-6)


def test_the_delays_would_show_a_missing_wait():
    stack, x, unwaited = stack_of(tp_group("group")).eval(), tokens(3), []
    want, _ = stack(x)

    def without_waiting(pending):
        unwaited.append(pending)
        return pending.result

    with _disturbed("rank 1"), mock.patch.object(comm.Pending, "wait", without_waiting):
        got, _ = stack(x)
    for pending in unwaited:
        pending.wait()
    differs = (got != want).any().int()
    dist.all_reduce(differs)
    assert differs


def _after_a_delay(work):
    def late(*arguments):
        torch.cuda._sleep(10 * _CYCLES)
        work(*arguments)

    return late


@contextlib.contextmanager
def _late_wgrads():
    """Each starts long after its launch, while the compute stream overwrites free memory."""
    launch = wgrad_stream._launch

    def launch_late(work, tensors):
        return launch(_after_a_delay(work), tensors)

    with _disturbed(late=None), mock.patch.object(wgrad_stream, "_launch", launch_late):
        yield


@pytest.mark.parametrize(("rows", "overlap"), [(3, False), (1, True)])
def test_late_wgrads_change_nothing(rows, overlap):
    stack, x = stack_of(tp_group("group"), overlap=overlap), tokens(rows)
    want = own_step(stack, x)
    with _late_wgrads():
        assert_same(own_step(stack, x), want, 1e-6)


def test_late_wgrads_would_show_a_missing_wait():
    stack, x = stack_of(tp_group("group")), tokens(3)
    want = own_step(stack, x)

    def without_waiting(job):
        job._done, job._tensors = None, ()

    with _late_wgrads(), mock.patch.object(wgrad_stream.Job, "wait", without_waiting):
        got = own_step(stack, x)
    torch.cuda.synchronize()
    differs = torch.stack([(got[name] != want[name]).any() for name in want]).any().int()
    dist.all_reduce(differs)
    assert differs


@pytest.mark.parametrize("kind", [CopyEngineWire, OverlappedWire])
def test_symmetric_memory_is_set_up_safely_on_a_busy_stream(kind):
    """Its first use, and each larger one, may come in a graph's warm-up, on another stream."""
    wire, weight = kind(Group(dist.new_group()), seq_dim=0), torch.eye(64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for rows in (16, 64, 256):
            whole = torch.arange(rows * 64.0, device="cuda").view(rows, 64)
            x = own(whole).contiguous()
            _overwrite_free_memory()  # loading its kernel would wait for the GPU
            torch.cuda._sleep(100 * _CYCLES)
            _overwrite_free_memory()
            got = wire.gather_then_forward(x, Matmul(x.dtype), weight, bias=None)
            assert torch.equal(got, whole)


@pytest.mark.parametrize("seq_dim", [0, 1])
def test_overlap_leaves_the_collectives_to_the_copy_engines(seq_dim):
    group, x = tp_group("mesh"), tokens(3, seq_dim=seq_dim)
    stack = stack_of(group, overlap=True, seq_dim=seq_dim)
    with recording() as events:
        got = own_step(stack, x)
    assert count(events, "allgather") == count(events, "reduce_scatter") == 0
    assert_same(got, own_step(stack_of(group, interleave=False, seq_dim=seq_dim), x))


@pytest.mark.parametrize(("interleave", "fp8"), [(True, False), (False, False), (False, True)])
def test_overlap_under_autocast(interleave, fp8):
    found = []
    for overlap in (False, True):
        stack = stack_of(tp_group("group"), interleave=interleave, fp8=fp8, overlap=overlap)
        found.append(own_step(stack, tokens(3), autocast=True))
    assert found[1]["out"].dtype is torch.bfloat16
    assert_same(found[1], found[0], WHOLE_MODEL if fp8 else 0.05)


@pytest.mark.parametrize(
    ("fp8", "checkpointed", "overlap"),
    [(False, True, True), (True, False, True), (False, True, False)],
)
def test_in_a_graph(fp8, checkpointed, overlap):
    found = []
    for wrap in (lambda fn: fn, tpnorm.graph_step):
        stack = stack_of(tp_group("group"), fp8=fp8, overlap=overlap)
        call = functools.partial(checkpoint, stack, use_reentrant=False) if checkpointed else stack

        def fn(x, call=call):
            out, residual = call(x)
            (out * residual).sum().backward()

        replay = wrap(fn)
        torch.manual_seed(1)
        for rows in (1, 3, 1, 3):
            replay(tokens(rows))
        found.append(own_grads(stack))
    assert_same(*found)


@pytest.mark.parametrize(("rows", "overlap"), [(3, False), (1, True)])
def test_late_wgrads_reach_main_grad_in_a_graph(rows, overlap):
    def main_grads(interleave, wrap):
        stack = stack_of(tp_group("group"), interleave, main_grad=True, overlap=overlap)
        matrices = {name: weight for name, weight in stack.named_parameters() if weight.dim() > 1}
        for weight in matrices.values():
            weight.main_grad = torch.zeros_like(weight)

        @wrap
        def step(x):
            out, residual = stack(x)
            (out * residual).sum().backward()

        torch.manual_seed(1)
        for _ in range(3):
            step(tokens(rows))
        return {name: weight.main_grad.clone() for name, weight in matrices.items()}

    launch, capturing = wgrad_stream._launch, []

    def launch_late(work, tensors):
        capturing.append(torch.cuda.is_current_stream_capturing())
        return launch(_after_a_delay(work), tensors)

    wgrad_stream._side_stream.cache_clear()  # its first use is then inside the capture
    with mock.patch.object(wgrad_stream, "_launch", launch_late):
        got = main_grads(interleave=True, wrap=tpnorm.graph_step)
    assert capturing == [True] * 8
    assert_same(got, main_grads(interleave=False, wrap=lambda step: step))
