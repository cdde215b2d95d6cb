"""Offloading: no race between its streams on a GPU, and its use of the host's memory."""

import contextlib
from unittest import mock

import pytest
import torch

import tpnorm
from tests.checkpointing.models import tiles_of
from tests.interleave.models import batch, llama, step
from tests.interleave.test_streams import _CYCLES, _overwrite_free_memory
from tests.parity import assert_same
from tpnorm import host_memory
from tpnorm.checkpointing import offload

gpu = pytest.mark.gpu


def _offloading(**options):
    model = llama(None, layers=4, **options)
    tpnorm.checkpoint_layers(model, offload=True)
    return model


def _buffers(model):
    return model.layers[0].forward.args[0].offloader._free


@contextlib.contextmanager
def _disturbed(late):
    """Holds up one stream around each copy, while free memory is overwritten."""
    start_copy, let_go = offload._start_copy, offload._Offloaded.let_go

    def disturbed_copy(target, source, device):
        if late == "copies":
            with torch.cuda.stream(offload._side_stream(device)):
                torch.cuda._sleep(20 * _CYCLES)
        done = start_copy(target, source, device)
        if late == "compute":
            torch.cuda._sleep(20 * _CYCLES)
        _overwrite_free_memory()
        return done

    def then_overwriting(offloaded):
        let_go(offloaded)
        _overwrite_free_memory()

    with (
        mock.patch.object(offload, "_start_copy", disturbed_copy),
        mock.patch.object(offload._Offloaded, "let_go", then_overwriting),
    ):
        yield


@gpu
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("late", ["copies", "compute"])
def test_delays_and_overwritten_memory_change_nothing(late, dropout):
    config = {"residual_dropout": dropout}
    model, plain = _offloading(config=config), llama(None, layers=4, config=config)
    for rows in (2, 3, 1):
        want = step(plain, batch(rows))
        with tiles_of(10), _disturbed(late):
            assert_same(step(model, batch(rows)), want)


@gpu
def test_the_delays_would_show_a_missing_wait():
    model = _offloading()
    want = step(model, batch(2))
    with _disturbed("copies"), mock.patch.object(torch.cuda.Stream, "wait_event") as wait_event:
        wait_event.side_effect = lambda event: None
        got = step(model, batch(2))
    torch.cuda.synchronize()
    assert not all(torch.allclose(got[name], want[name], atol=1e-4) for name in want)


@gpu
def test_nothing_stays_on_the_gpu_and_the_buffers_are_reused_at_their_true_size():
    model = _offloading(config={"residual_dropout": 0.0})
    layer_input = torch.randn(1000, 1, 64, device="cuda", requires_grad=True)

    def forward():
        x, residual = layer_input, None
        for layer in model.layers:
            x, residual = layer(x, residual)
        return x + residual

    forward().sum().backward()
    first, before = set(_buffers(model)), torch.cuda.memory_allocated()
    assert [buffer.size for buffer in first] == [layer_input.nbytes] * 4
    assert all(buffer.bytes.is_pinned() for buffer in first)
    out = forward()
    assert torch.cuda.memory_allocated() - before < 1.5 * out.nbytes and not _buffers(model)
    out.sum().backward()
    assert set(_buffers(model)) == first


@gpu
def test_two_forwards_before_their_backwards():
    found = []
    for model in (llama(None, layers=4), _offloading()):
        torch.manual_seed(1)
        first, second = (model(**batch(rows)).loss for rows in (2, 3))
        first.backward(retain_graph=True)
        (first + second).backward()
        found.append(tpnorm.full_grads(model))
    assert_same(*found)


@gpu
@pytest.mark.parametrize("offloads", [False, True])
def test_in_a_graph_beside_an_eager_step(offloads):
    found = []
    for wrap in (lambda fn: fn, tpnorm.graph_step):
        model = llama(None, layers=4)
        if wrap is tpnorm.graph_step:
            tpnorm.checkpoint_layers(model, offload=offloads)
        replay = wrap(lambda ids, model=model: model(ids, labels=ids).loss.backward())
        torch.manual_seed(1)
        ids = batch(2)["input_ids"]
        with tiles_of(10):
            for shift in range(3):
                replay(ids.roll(shift))
            pending = model(ids.flip(1), labels=ids).loss
            replay(ids)
            pending.backward()
        found.append(tpnorm.full_grads(model))
    assert_same(*found)


@gpu
def test_tracing_it_is_refused():
    with pytest.raises(RuntimeError, match=r"offload=True .* cannot be traced"):
        torch.compile(_offloading(config={"residual_dropout": 0.0}), backend="eager")(
            **batch(2, kind="whole")
        )


@gpu
def test_too_little_host_memory_is_refused_before_anything_is_pinned(monkeypatch):
    monkeypatch.setattr(host_memory, "whole_host_memory", lambda: 4 * 42 * 64 * 4)
    model = _offloading()
    with pytest.raises(OSError, match="of host memory"):
        model(**batch(2))
    assert not _buffers(model)


class _Product(torch.nn.Module):
    def forward(self, x, y):
        return x * y, x + y


@gpu
def test_both_inputs_of_a_layer_come_back_once_and_a_layer_ahead():
    layers = [_Product() for _ in range(3)]
    tpnorm.checkpoint_layers(layers, offload=True)
    x, y = torch.randn(2, 64, device="cuda", requires_grad=True)
    copies = []  # how many had started when each layer's backward ended
    for layer in layers:
        x.register_hook(lambda _: copies.append(start_copy.call_count))
        x, y = layer(x, y)
    with mock.patch.object(offload, "_start_copy", wraps=offload._start_copy) as start_copy:
        (x + y).sum().backward()
    assert copies == [4, 6, 6]


@gpu
def test_a_layer_that_changes_its_input_is_refused():
    layer = torch.nn.ReLU(inplace=True)
    tpnorm.checkpoint_layers([layer], offload=True)
    with pytest.raises(RuntimeError, match="changed its input in place"):
        layer(torch.randn(64, device="cuda", requires_grad=True) * 2)


def test_all_buffers_count_against_the_host_and_outgrown_ones_do_not(monkeypatch):
    monkeypatch.setattr(host_memory, "whole_host_memory", lambda: 1000)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(offload, "HostBuffer", lambda size, _: mock.Mock(size=size, in_graph=False))
    offloader = offload.Offloader(layers=2)
    for size in (300, 400, 100):
        for buffer in [offloader.take(size, None) for _ in range(2)]:
            offloader.give_back(buffer)
    assert [offloader.take(400, None).size for _ in range(2)] == [400, 400]
    with pytest.raises(OSError, match="of host memory"):  # a second forward before the backward
        offloader.take(400, None)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_job_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("4096\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert host_memory.whole_host_memory() == 4096


def test_the_ranks_of_a_node_share_its_memory(monkeypatch):
    monkeypatch.setattr(host_memory, "whole_host_memory", lambda: 100 * 2**30)
    host_memory.check_host_memory(each_rank=20 * 2**30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(OSError, match=r"20\.0 GiB of host memory for each rank .* spare 11\.2"):
        host_memory.check_host_memory(each_rank=20 * 2**30)
    with pytest.raises(OSError, match="are free"):
        host_memory.check_host_memory(each_rank=0, now=2**50)
