"""Each benchmark's code runs at a tiny size, and what it counts is right. Times mean nothing."""

import fcntl
import importlib.util
import json
import os
import shutil
import sys
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import compare, measure, workers
from benchmarks.__main__ import main
from benchmarks.case import Case, Curves, Work, cases_of
from benchmarks.memory import Footprint
from benchmarks.timing import DEVICE, capture
from tests.ops.accuracy import GPU, needs_triton
from tests.ops.fresh import run_python
from tests.ranks import new_process

ROOT = Path(__file__).parents[1]
MIB = 2**20
PEERS = {"liger": "liger_kernel", "peft": "liger_kernel", "megatron": "megatron"}
PEERS |= {"flash-attn": "flash_attn", "torchao": "torchao"}


def _run_main(argv, log, interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret and not GPU))
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    sys.exit(main(argv))


def run_tiny(name, out, *flags, interpret=False, status=0):
    """What the benchmark printed, and its cases. A forked process skips seconds of imports."""
    argv, log = [name, "--tiny", "--out", str(out), *flags], out / "printed.txt"
    process = new_process(_run_main, argv, log, interpret)
    process.start()
    process.join()
    printed, cases = log.read_text(), json.loads((out / f"{name}.json").read_text())["cases"]
    results = [item for case in cases.values() for item in case.items()]
    tracebacks = "".join(result.get("traceback", "") for _, result in results)
    assert process.exitcode == status, printed + tracebacks
    assert printed.rstrip().endswith("whose figures mean nothing")
    for stack, result in results:
        needs = [package for peer, package in PEERS.items() if stack.startswith(peer)]
        if "missing" in result:
            assert needs and not importlib.util.find_spec(needs[0]), result["missing"]
            assert f"{stack} MISSING" in printed
        elif "error" not in result and "losses" not in result and "--rounds" not in flags:
            assert result["wall_ms"] > 0
    return printed, cases


@pytest.mark.slow
def test_ops(tmp_path):
    _, cases = run_tiny("ops", tmp_path)
    assert len(cases) == 10
    for op in ("dropout_add_rms_norm", "dropout_add_layer_norm", "add_rms_norm", "swiglu"):
        ours = cases[f"{op}/16x128"]["tpnorm"]
        activations = ours["saved_bytes"] / (128 * 2)
        assert activations == pytest.approx(2 if op == "swiglu" else 1, abs=0.05)
        assert ours["of_ceiling"] > 0


def test_an_op_with_a_wrong_gradient_is_refused():
    from benchmarks.stacks import kernel

    operands = kernel.Operands.random([(4, 8)], outputs=[(4, 8)])
    kernel.check(kernel.results_of(torch.sin, operands), torch.sin, operands)
    wrong = kernel.results_of(lambda x: x.sin() + (x - x.detach()), operands)
    with pytest.raises(ValueError, match="wrong result"):
        kernel.check(wrong, torch.sin, operands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("experts", "[rw]*[k0]"),
        ("modulation", "4-samples"),
        ("muon", "*"),
        ("muon_quality", "*"),
        ("post_training", "*"),
        ("saves", "*"),
        ("trainer", "*"),
        ("wire", "360*"),
        pytest.param("attention", "*", marks=needs_triton),
    ],
)
def test_every_stack_runs(tmp_path, name, case):
    _, cases = run_tiny(name, tmp_path, "--case", case, interpret=name == "attention")
    for case_name, results in cases.items():
        assert list(results) == list(cases_of(name, True)[case_name].stacks)


@pytest.mark.slow
def test_blocks(tmp_path):
    pytest.importorskip("transformers")
    _, cases = run_tiny("blocks", tmp_path)
    assert list(cases) == ["rank", "layers", "llama"]
    rank = cases["rank"]
    assert 0 < rank["tpnorm"]["saved_bytes"] < rank["dtensor"]["saved_bytes"]
    # Each of 4 sublayers gathers and scatters in forward, and in backward gathers twice and
    # scatters once. One all-reduce then sums the 4 norms' gradients, in float32.
    tokens_bytes, norm_bytes = 2 * 16 * 128 * 2, 128 * 4
    for stack in ("tpnorm", "tpnorm-mesh"):
        assert rank[stack]["collectives"] == 4 * 5 + 1
        assert rank[stack]["collective_mib"] * MIB == 4 * 5 * tokens_bytes + 4 * norm_bytes
    if GPU:
        assert rank["tpnorm"]["gpu_ms"] > 0 and rank["tpnorm"]["peak_gib"] > 0


@pytest.mark.slow
def test_scaling_without_timing(tmp_path):
    _, cases = run_tiny("scaling", tmp_path, "--rounds", "0")
    for results in cases.values():
        assert 5 < results["batch-10"]["saved_bytes"] / results["batch-1"]["saved_bytes"] <= 10
        assert "wall_ms" not in results["batch-1"]


@pytest.mark.slow
def test_batches(tmp_path):
    _, cases = run_tiny("batches", tmp_path, "--stack", "[!l]*", "liger-varlen")
    assert list(cases) == ["rows", "long", "peers"]
    assert cases["peers"]["tpnorm-graph"]["gradient_gap"] < 0.05


@pytest.mark.slow
def test_context(tmp_path):
    _, cases = run_tiny("context", tmp_path, "--stack", "one-gpu", "rank-5", "--rounds", "0")
    for results in cases.values():
        assert results["rank-5"]["collectives"] == 3
        assert results["rank-5"]["saved_bytes"] <= 1.3 / 8 * results["one-gpu"]["saved_bytes"]


@pytest.mark.slow
def test_long_rows(tmp_path):
    _, cases = run_tiny("long_rows", tmp_path, "--case", "lora", "rank")
    assert cases["rank"]["tpnorm"]["gradient_gap"] < 0.05
    assert cases["lora"]["tpnorm-offload"]["gradient_gap"] < 0.05


@pytest.mark.slow
def test_fp8(tmp_path):
    _, cases = run_tiny("fp8", tmp_path, "--stack", "tpnorm*")
    saved = {stack: result["saved_bytes"] for stack, result in cases["layers"].items()}
    assert saved["tpnorm-fp8-gate-up"] < saved["tpnorm"] <= saved["tpnorm-fp8"]


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


@pytest.mark.slow
def test_checks_on_real_ranks(tmp_path):
    run_python(*TORCHRUN, "-m", "benchmarks", "checks", "--tiny", "--out", str(tmp_path))
    results = json.loads((tmp_path / "checks.json").read_text())["cases"]["step"]
    assert len(results) == 3 and all(result["wall_ms"] > 0 for result in results.values())


@pytest.mark.slow
def test_wire_on_real_ranks(tmp_path):
    flags = ["--tiny", "--out", str(tmp_path), "--stack", "plain*", "interleaved*", "all-*", "red*"]
    printed = run_python(
        *TORCHRUN, "-m", "benchmarks", "wire", *flags, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1"
    )
    assert printed.count("steps: 2 ranks over") == 1
    cases = json.loads((tmp_path / "wire.json").read_text())["cases"]
    assert list(cases) == ["steps", "collectives"]
    assert all(result["wall_ms"] > 0 for case in cases.values() for result in case.values())


@pytest.mark.slow
def test_loss_curve(tmp_path):
    pytest.importorskip("transformers")
    _, cases = run_tiny("loss_curve", tmp_path)
    ours, theirs = (cases["small"][stack]["losses"] for stack in ("tpnorm", "transformers"))
    assert len(set(ours)) == 4
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
def test_fp8_quality(tmp_path):
    _, cases = run_tiny("fp8_quality", tmp_path, "--stack", "bf16", "fp8")
    plain, fp8 = cases["from-scratch"].values()
    assert fp8["losses"] != plain["losses"] == pytest.approx(fp8["losses"], rel=0.01)
    assert plain["held_out"] == pytest.approx(plain["held_out_in_bf16"], rel=1e-6)
    assert fp8["held_out"] != fp8["held_out_in_bf16"]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("tune", 10), ("tune_fp8", 8), ("tune_attention", 3), ("tune_experts", 4)]
)
def test_tuning(tmp_path, name, count):
    _, cases = run_tiny(name, tmp_path, interpret=True)
    assert [len(results) for results in cases.values()] == [2] * count


@needs_triton
@pytest.mark.parametrize(
    ("case", "module"),
    [
        ("norm_forward/dropout_layer/128", "norm_forward"),
        ("norm_backward/dropout_layer/128", "norm_backward"),
        ("elementwise/interleaved/128", "gated"),
    ],
)
def test_tune_launches_the_shape_that_it_names_and_then_restores_the_rule(case, module):
    kernels = importlib.import_module(f"tpnorm.kernels.{module}")
    stacks = cases_of("tune", True)[case].stacks

    def shapes_launched_by(stack):
        with (
            mock.patch.object(kernels, "launch", wraps=kernels.launch) as launch,
            torch.cuda.stream(torch.cuda.Stream() if GPU else None),
        ):
            stacks[stack]()
        return {str(tuple(launched.args[0].tile)) for launched in launch.call_args_list}

    _, candidate = stacks
    by_rule = shapes_launched_by("rule")
    assert len(by_rule) == 1 and candidate not in by_rule
    assert shapes_launched_by(candidate) == {candidate}
    assert shapes_launched_by("rule") == by_rule


# Appended to a copy of the package: each block saves one more tensor, and LoRA raises.
DAMAGE = """
_forward = PreNorm.forward

def _saving_more(self, x, *args, **kwargs):
    return _forward(self, x * x.new_ones(x.shape), *args, **kwargs)

PreNorm.forward = _saving_more

def add_lora(*args, **kwargs):
    raise RuntimeError("this is broken")
"""


@pytest.mark.slow
def test_a_baseline_is_measured_from_its_own_tree(tmp_path):
    shutil.copytree(ROOT / "tpnorm", tmp_path / "tpnorm")
    with (tmp_path / "tpnorm" / "__init__.py").open("a") as file:
        file.write(DAMAGE)
    flags = ["--case", "rank", "--baseline", str(tmp_path)]
    printed, cases = run_tiny("versions", tmp_path, *flags, status=1)
    results = cases["rank"]
    assert [name for name, result in results.items() if "error" in result] == ["lora, baseline"]
    assert "lora, baseline FAILED: RuntimeError: this is broken" in printed
    own, baseline = results["plain"], results["plain, baseline"]
    # Two blocks a layer each save one more bf16 tensor of this rank's eighth of the tokens.
    assert baseline["saved_bytes"] == own["saved_bytes"] + 2 * 128 * 2 / 8
    assert own["collectives"] == baseline["collectives"]
    assert own["wall_ratio"] == own["wall_ms"] / baseline["wall_ms"]


@pytest.fixture
def run_case(monkeypatch, tmp_path):
    """Runs the command line in this process on one given case, and returns status and results."""

    def run(case, *flags):
        for module in ("benchmarks.__main__", "benchmarks.measure"):
            monkeypatch.setattr(f"{module}.cases_of", lambda *_: {"only": case})
        with mock.patch.dict(os.environ), mock.patch.object(measure, "use_side_stream"):
            status = main(["blocks", "--tiny", "--out", str(tmp_path), *flags])
        return status, json.loads((tmp_path / "blocks.json").read_text())["cases"]["only"]

    return run


def _scaling_by(factor):
    x = torch.randn(8, device=DEVICE, requires_grad=True)
    return Work(lambda: (x * x * factor).sum().backward(), leaves=[x])


def test_a_stack_that_does_other_work_or_none_fails(run_case):
    factors = {"first": 1.0, "same": 1.01, "other": 2.0, "zeros": 0.0, "nan": float("nan")}
    stacks = {name: partial(_scaling_by, factor) for name, factor in factors.items()}
    status, results = run_case(Case("", stacks, rounds=1, same_gradient=True))
    assert status == 1
    assert [name for name, result in results.items() if "wall_ms" in result] == ["first", "same"]
    assert "away from the first" in results["other"]["error"]
    assert "all zeros or not finite" in results["zeros"]["error"] == results["nan"]["error"]


@pytest.mark.parametrize(("module", "status"), [("no_such_peer", 0), ("tpnorm.no_such_part", 1)])
def test_only_a_peer_may_be_missing(run_case, module, status):
    stacks = {"stack": partial(importlib.import_module, module)}
    assert run_case(Case("", stacks, rounds=1))[0] == status


@pytest.mark.parametrize(("last", "status"), [(1.005, 0), (1.02, 1), (float("nan"), 1)])
def test_a_curve_that_strays_fails(run_case, last, status):
    stacks = {"first": lambda: {"losses": [2.0, 1.0]}, "second": lambda: {"losses": [2.0, last]}}
    assert run_case(Curves("", stacks, largest_gap=0.01))[0] == status


def test_a_misspelt_stack_is_refused(run_case):
    with pytest.raises(SystemExit, match="--stack frist matches none of: first"):
        run_case(Case("", {"first": partial(_scaling_by, 1)}, rounds=1), "--stack", "frist")


def test_runs_with_one_folder_set_up_together_and_time_alone(run_case, tmp_path):
    others_may_run = []

    def build():
        with (tmp_path / ".lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                others_may_run.append(True)
            except BlockingIOError:
                others_may_run.append(False)
        return _scaling_by(1)

    run_case(Case("", {"stack": build}, rounds=1))
    assert others_may_run == [True, False]


def test_a_ratio_is_taken_within_each_round_whatever_the_drift():
    drift = [1.0, 2.0, 1.5, 3.0, 1.2]
    ratio, noise = compare.paired_ratio([1.1 * speed for speed in drift], drift)
    assert ratio == pytest.approx(1.1) and noise == pytest.approx(0)
    assert compare.paired_ratio(drift, [1.0] * 5)[1] > 0.5


class CpuAllocator(TorchDispatchMode):
    """Gives the CPU the counters of torch's GPU allocator, by watching the results of all ops."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, self.memory_allocated())
        return result

    def memory_allocated(self):
        return sum(self.sizes.values())

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.memory_allocated()


@pytest.fixture
def allocator(monkeypatch):
    if GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        return
    with CpuAllocator() as counters:
        for name in ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
            monkeypatch.setattr(torch.cuda, name, getattr(counters, name))
        monkeypatch.setattr(torch.cuda, "memory_snapshot", list)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", list, raising=False)
        yield


def _mebibytes(count):
    return torch.zeros(count * MIB, dtype=torch.uint8, device=DEVICE)


@pytest.mark.usefixtures("allocator")
@pytest.mark.parametrize("in_graph", [False, True])
def test_the_peak_counts_what_a_stack_keeps_out_of_sight(in_graph):
    of_another = _mebibytes(64)
    footprint = Footprint()
    weights, kept = _mebibytes(16), []
    _mebibytes(512)  # Building may need more than any step does.

    def step():
        if not kept:  # as with a copy of the weights, or a workspace
            kept.append(_mebibytes(32))
        return weights[0] + of_another[0] + _mebibytes(128)[0]

    step()
    peak = footprint.peak_bytes(capture(step) if in_graph else step)
    assert peak / MIB == pytest.approx(16 + 32 + 128, abs=5)  # A pool has whole segments of 2 MiB.


@pytest.mark.usefixtures("allocator")
def test_the_peak_counts_symmetric_buffers(monkeypatch):
    symmetric = importlib.import_module("torch.distributed._symmetric_memory")
    monkeypatch.setattr(symmetric, "_group_name_to_workspace_tensor", {"0": _mebibytes(8)})
    assert Footprint().peak_bytes(list) == 8 * MIB


@pytest.mark.gpu
@pytest.mark.usefixtures("allocator")
def test_a_peak_does_not_depend_on_which_stacks_ran_before(run_case):
    def build():
        x = torch.randn(256, 256, device=DEVICE, requires_grad=True)
        return Work(lambda: (x @ x).sum().backward())

    _, results = run_case(Case("", {"first": build, "second": build}, rounds=1), "--rounds", "0")
    assert results["first"]["peak_gib"] == results["second"]["peak_gib"] > 2**-10


def test_the_measuring_code_leaves_the_choice_of_tpnorm_to_a_worker():
    folder = Path(workers.__file__).parent
    assert not [
        path.name
        for path in folder.glob("*.py")
        for line in path.read_text().splitlines()
        if line.startswith(("import tpnorm", "from tpnorm", "from benchmarks.stacks"))
    ]
