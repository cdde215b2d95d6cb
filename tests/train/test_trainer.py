"""The loop: the same losses however it is split, and what it reports."""

import math
import os
import sys
from argparse import Namespace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo import lookup_backend

import tpnorm
from tests.builders import save_llama
from tests.train.jobs import TEXT, Job, assert_same_run, column, metrics, refusal, train
from tpnorm.torch_internals import unwrap
from tpnorm.train import loop, main, usage
from tpnorm.train.data.corpus import Corpus
from tpnorm.train.data.tokenizer import load_tokenizer
from tpnorm.train.flags import parse_arguments
from tpnorm.train.optimizer import learning_rate
from tpnorm.train.presets import PRESETS

pytestmark = pytest.mark.usefixtures("as_a_user")


@pytest.mark.slow
def test_the_same_losses_at_tp_1_2_and_4(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # for the progress bar
    flags = ["--steps", 20, "--batch-size", 2, "--seq-len", 30, "--eval-batches", 1]
    flags += ["--dropout", 0.1, "--dtype", "float32"]
    want, shown = train(1, tmp_path, *flags), capsys.readouterr()
    assert ("kernels: Triton" if torch.cuda.is_available() else "kernels: PyTorch") in shown.out
    assert all(text in shown.err for text in ("20/20", "tokens/s", "MFU n/a", "GiB"))
    assert want[-1]["loss"] < want[0]["loss"] - 1 and want[-1]["tokens_per_second"] > 0
    assert want[-1]["mfu"] is None and want[-1]["peak_memory_bytes"] > 2**20
    for ranks in (2, 4):
        assert_same_run(train(ranks, tmp_path, *flags), want)
    assert len((tmp_path / "metrics.previous.jsonl").read_text().splitlines()) == 20


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_data_parallel_has_the_losses_of_one_process(tmp_path, tiny, tied):
    """More than an epoch, whose last sample is short: micro-batches differ in valid tokens."""
    model = save_llama(tmp_path / "model", tie_word_embeddings=tied)
    flags = [*tiny, "--model", model, "--batch-size", 6, "--steps", 6, "--eval-every", 2]
    want = train(1, tmp_path, *flags)
    assert [line["step"] for line in want if "eval_loss" in line] == [2, 4, 6]
    more = ["--micro-batch-size", 2, "--activation-checkpointing"] if tied else []
    assert_same_run(train(4, tmp_path, *flags, "--tp", 2, *more), want)


@pytest.mark.slow
def test_the_loop_is_adamw_on_transformers(tmp_path, tiny):
    transformers = pytest.importorskip("transformers")
    flags = [*tiny, "--steps", 8, "--micro-batch-size", 3, "--export", tmp_path / "export"]
    got, args = train(1, tmp_path, *flags), parse_arguments(list(map(str, flags)))
    corpus = Corpus([TEXT], load_tokenizer(None), seq_len=30, seed=0, eval_fraction=0.2)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, line in enumerate(got):
        ids, labels = corpus.train_batch(4 * step, 4)
        loss = model(ids, labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], abs=1e-4
        )
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    ids, labels = corpus.eval_batch(0, corpus.eval_samples)
    exported = transformers.AutoModelForCausalLM.from_pretrained(args.export)
    assert exported(ids, labels=labels).loss.item() == pytest.approx(got[-1]["eval_loss"], abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(args.export)("hi").input_ids == [104, 105]
    (line,) = train(1, tmp_path, "--model", args.export, "--data", TEXT, "--steps", 1)
    assert line["lr"] == pytest.approx(2e-6)


def _log_saved_bytes(log):
    """Write down how many bytes each training forward of rank 0 keeps for its backward."""
    loss = loop.Trainer.loss

    def logged(self, *args):
        sizes = []

        def pack(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = loss(self, *args)
        if self.model.training and dist.get_rank() == 0:
            log.write_text(str(sum(sizes)))
        return result

    loop.Trainer.loss = logged


@pytest.mark.slow
def test_activation_checkpointing_keeps_the_masks(tmp_path, tiny):
    flags, log = [*tiny, "--steps", 3, "--dropout", 0.2], tmp_path / "saved bytes"
    want = train(1, tmp_path, *flags)
    saved = []
    for more in ([], ["--activation-checkpointing"]):
        got = train(2, tmp_path, *flags, *more, prepare=partial(_log_saved_bytes, log))
        assert_same_run(got, want)
        saved.append(int(log.read_text()))
    assert saved[1] < 0.7 * saved[0]


def _log_runs_of_compiled_graphs(log):
    # Without a GPU, inductor would run a C++ compiler for a minute.
    compiler = lookup_backend("inductor" if torch.cuda.is_available() else "aot_eager")

    def backend(graph, example_inputs):
        compiled = compiler(graph, example_inputs)

        def logged(*inputs):
            with log.open("a") as file:
                print(dist.get_rank(), file=file)
            return compiled(*inputs)

        return logged

    torch.compile = partial(torch.compile, backend=backend)


@pytest.mark.slow
def test_compiled_layers_under_fsdp(tmp_path, tiny):
    flags = [*tiny, "--steps", 2, "--eval-every", 1]
    want = train(1, tmp_path, *flags)
    flags += ["--compile", "--activation-checkpointing"]
    log = tmp_path / "graph runs"
    log.touch()
    got = train(2, tmp_path, *flags, "--tp", 1, prepare=partial(_log_runs_of_compiled_graphs, log))
    assert_same_run(got, want)
    # In each of two steps, each of two layers runs in forward and is recomputed in backward.
    assert sorted(log.read_text().split()) == ["0"] * 8 + ["1"] * 8


@pytest.mark.slow
def test_bf16_compute_updates_float32_weights(tmp_path, tiny):
    want = train(1, tmp_path, *tiny, "--steps", 4)
    for ranks, tp in ((1, 1), (4, 2)):
        flags = [*tiny, "--steps", 4, "--dtype", "bfloat16", "--export", tmp_path / str(ranks)]
        got = column(train(ranks, tmp_path, *flags, "--tp", tp), "loss")
        assert got == pytest.approx(column(want, "loss"), rel=1e-2)
        assert got[0] != pytest.approx(want[0]["loss"], abs=1e-5)
        weight = tpnorm.Llama.from_pretrained(tmp_path / str(ranks)).embedding.weight
        assert not torch.equal(weight, weight.bfloat16().float())


def _log_samples_and_seeds():
    loss = loop.Trainer.loss

    def logged(self, batch, *rest):
        if self.model.training:
            with open(self.args.out / f"rank{dist.get_rank()}", "a") as file:
                print(torch.initial_seed(), bytes(batch[0][0].tolist()).hex(), file=file)
        return loss(self, batch, *rest)

    loop.Trainer.loss = logged


@pytest.mark.slow
def test_replicas_have_their_own_samples_and_seeds(tmp_path, tiny):
    flags = [*tiny, "--tp", 2, "--steps", 2, "--micro-batch-size", 1, "--no-cuda-graphs"]
    train(4, tmp_path, *flags, prepare=_log_samples_and_seeds)
    logs = [(tmp_path / f"rank{rank}").read_text().split() for rank in range(4)]
    assert logs[0] == logs[1] and logs[2] == logs[3]
    assert len({*logs[0], *logs[2]}) == 16


def _overflow_on_the_last_rank_in_step_2():
    clip, calls = loop.clip_grad_norm_, []

    def overflowing(model, max_norm):
        calls.append(None)
        if len(calls) == 2 and dist.get_rank() == dist.get_world_size() - 1:
            unwrap(model.embedding.weight.grad)[0] = math.inf
        return clip(model, max_norm)

    loop.clip_grad_norm_ = overflowing


@pytest.mark.slow
def test_a_non_finite_gradient_skips_the_step_everywhere(tmp_path, tiny):
    flags = [*tiny, "--steps", 3, "--eval-every", 1, "--tp", 2, "--out", tmp_path]
    with Job(4, *flags, prepare=_overflow_on_the_last_rank_in_step_2) as job:
        assert job.wait() == [0] * 4 and "step 2: skipped" in job.output(), job.output()
    lines = metrics(tmp_path)
    assert column(lines, "skipped") == [False, True, False] and lines[1]["grad_norm"] is None
    assert lines[0]["eval_loss"] == lines[1]["eval_loss"] > lines[2]["eval_loss"]


def test_the_schedule():
    args = Namespace(lr=1.0, min_lr=0.2, warmup_steps=2, decay_steps=6)
    args.decay_start = args.decay_shape = None
    assert [learning_rate(args, step) for step in (1, 2, 4, 6, 9)] == pytest.approx(
        [0.5, 1.0, 0.6, 0.2, 0.2]
    )
    assert learning_rate(Namespace(lr=1.0, warmup_steps=0, decay_steps=None), 1) == 1.0


@pytest.mark.parametrize(
    ("name", "size"),
    [("llama3-1b", 1_235_814_400), ("llama3-8b", 8_030_261_248), ("llama3-70b", 70_553_706_496)],
)
def test_presets_have_the_published_sizes(name, size):
    model = tpnorm.Llama(PRESETS[name], device="meta")
    assert sum(p.numel() for p in model.parameters()) == size
    assert usage.flops_per_token(model, 1) == pytest.approx(6 * size, rel=0.07)


def test_mfu_from_a_given_peak(tmp_path, tiny):
    (line,) = train(1, tmp_path, *tiny, "--steps", 1, "--peak-tflops", 2)
    flops = 6 * (2 * (16 * 32 + 16 * 16 + 3 * 16 * 24) + 259 * 16) + 12 * 2 * 16 * 30
    assert line["mfu"] == pytest.approx(line["tokens_per_second"] * flops / 2e12)


def test_only_a_run_with_no_folder_keeps_no_weights_and_it_says_so(tmp_path, tiny, capsys):
    def opening_lines(*flags):
        main([str(flag) for flag in (*tiny, *flags)])
        return capsys.readouterr().out.split("eval loss")[0]

    assert "keeps no weights" in opening_lines("--steps", 1)
    assert "keeps no weights" not in opening_lines("--steps", 1, "--out", tmp_path)
    assert "resuming after step 1 of 2" in opening_lines("--steps", 2, "--out", tmp_path)


def test_tensorboard(tmp_path, tiny):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lines = train(1, tmp_path, *tiny, "--steps", 2, "--tensorboard")
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == column(lines, "loss")


def test_bad_inputs_are_named(tmp_path, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    model, narrow = tiny[1], save_llama(tmp_path / "narrow", vocab_size=100)
    assert "pip install tensorboard" in refusal(*tiny, "--out", tmp_path, "--tensorboard")
    assert "llama3-8b" in refusal("--model", tmp_path / "missing")
    assert "--tokenizer bytes" in refusal("--model", model)
    assert "name its --data" in refusal("--model", model, "--tokenizer", "bytes")
    for fraction in (0, 1e-4):
        assert "--eval-every needs" in refusal(
            *tiny, "--eval-every", 1, "--eval-fraction", fraction
        )
    assert "vocab_size=100" in refusal(*tiny, "--model", narrow)
    assert "would overwrite --model" in refusal(*tiny, "--export", model)
    assert "--export" in refusal(*tiny, "--export", TEXT)
    assert "missing" in refusal("--data", tmp_path / "missing")
    assert "--data-cache" in refusal(*tiny, "--data-cache", TEXT)


def _other_flags_on_rank_1():
    if os.environ["RANK"] == "1":
        build = loop.Trainer.__init__
        loop.Trainer.__init__ = lambda self, args, device: build(
            self, Namespace(**{**vars(args), "steps": 7}), device
        )


def test_an_error_on_one_rank_reaches_all(tiny):
    with Job(2, *tiny, "--out", TEXT) as job:
        assert job.wait() == [1, 1] and job.output().count(f"error: --out {TEXT}") == 2
    with Job(2, *tiny, prepare=_other_flags_on_rank_1) as job:
        assert job.wait() == [1, 1] and job.output().count("--steps is not the same") == 2


@pytest.mark.parametrize(
    "flag",
    [
        *("--tp=3", "--steps=0", "--dropout=2", "--lr=nan", "--seq-len=x", "--out="),
        *("--save-every=1", "--tensorboard", "--min-lr=0", "--decay-steps=10"),
        "--keep-checkpoints=1",
    ],
)
def test_bad_flags_are_named(flag, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(flag.split())
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("text", ["--out $SCRATCH/run", '--out "${HOME}"', "--seed `date`"])
def test_a_flags_file_that_needs_a_shell_is_refused(tmp_path, text, capsys):
    (tmp_path / "flags").write_text(f"# it costs $5\n{text}\n")
    with pytest.raises(SystemExit):
        parse_arguments(["--flags", str(tmp_path / "flags")])
    message = capsys.readouterr().err
    assert "no shell expands" in message and "$5" not in message


def test_a_flags_file_keeps_a_dollar_that_a_shell_would_keep(tmp_path):
    (tmp_path / "flags").write_text("--data-field '$text' --wandb a\\$b\n")
    args = parse_arguments(["--flags", str(tmp_path / "flags")])
    assert (args.data_field, args.wandb) == ("$text", "a$b")
