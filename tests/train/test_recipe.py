"""AdamW's betas, z-loss, the schedule, the profiler, and going on from an adapter."""

import json
import shutil

import pytest
import torch

from tests.builders import load_peer
from tests.train.jobs import FIXTURE, TEXT, assert_same_run, column, refusal, train
from tests.train.test_token_files import samples_of
from tpnorm.train.flags import parse_arguments
from tpnorm.train.optimizer import learning_rate

pytestmark = pytest.mark.usefixtures("as_a_user")


def without(flags, *names):
    """`flags`, which come in pairs, without those of these names."""
    pairs = zip(flags[::2], flags[1::2], strict=True)
    return [word for pair in pairs if pair[0] not in names for word in pair]


def test_betas_and_z_loss_are_those_of_plain_torch(tmp_path, tiny):
    flags = [*tiny, "--weight-decay", 0, "--adam-betas", 0.5, 0.7, "--z-loss", 0.05]
    got = train(1, tmp_path, *flags, "--steps", 4, "--micro-batch-size", 3, "--save-every", 9)
    model, samples = load_peer(tiny[1]), samples_of(*flags)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.5, 0.7), weight_decay=0)
    for step, line in enumerate(got):
        ids, labels = samples.train_batch(4 * step, 4)
        output = model(ids, labels=labels)
        log_sums = output.logits[:, :-1].logsumexp(-1)[labels[:, 1:] != -100]
        (loss := output.loss + 0.05 * log_sums.square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        want = pytest.approx([loss.item(), norm.item()], abs=1e-4)
        assert [line["loss"], line["grad_norm"]] == want
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    ids, labels = samples.eval_batch(0, samples.eval_samples)
    assert got[-1]["eval_loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
    message = refusal(*tiny, "--weight-decay", 0, "--out", tmp_path)
    assert "--adam-betas is [0.9, 0.95], but was [0.5, 0.7]; --z-loss is 0.0" in message


def test_a_released_run_had_the_defaults(tmp_path):
    out = shutil.copytree(FIXTURE / "format-1/run", tmp_path / "run")
    flags = json.loads((FIXTURE / "format-1/expected.json").read_text())["flags"].split()
    flags += ["--model", FIXTURE / "format-1/model", "--data", TEXT, "--out", out]
    assert "--z-loss is 0.1, but was 0.0" in refusal(*flags, "--z-loss", 0.1)
    assert "but was [0.9, 0.95]" in refusal(*flags, "--adam-betas", 0.9, 0.99)


@pytest.mark.parametrize(("shape", "left"), [("cosine", 0.853553), ("linear", 0.75), ("sqrt", 0.5)])
def test_warm_up_stable_and_decay(shape, left):
    flags = "--lr 1 --min-lr 0.2 --warmup-steps 2 --decay-start 10 --decay-steps 14 --decay-shape"
    args = parse_arguments([*flags.split(), shape])
    rates = [learning_rate(args, step) for step in (1, 2, 7, 10, 11, 14, 99)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.2 + 0.8 * left, 0.2, 0.2])


def test_a_stable_run_may_choose_its_decay_later(tmp_path, tiny):
    stable, out = [*without(tiny, "--decay-steps"), "--save-every", 9], tmp_path / "run"
    decay = ["--steps", 6, "--decay-steps", 6, "--decay-shape", "linear", "--decay-start"]
    want = train(1, tmp_path / "unbroken", *stable, *decay, 4)
    train(1, out, *stable, "--steps", 4)
    assert "--decay-start is 3, but was unset" in refusal(*stable, *decay, 3, "--out", out)
    assert_same_run(got := train(1, out, *stable, *decay, 4), want)
    assert column(got, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.0055, 0.001])
    assert "--decay-steps is unset, but was 6" in refusal(*stable, "--out", out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--adam-betas 0.9 1", "must be below 1"),
        ("--z-loss -1", "must be at least 0"),
        ("--decay-start 20", "--decay-start needs --decay-steps"),
        ("--decay-shape cosine", "--decay-shape needs --decay-steps"),
        ("--decay-start 90 --decay-steps 20", "must lie between"),
        ("--decay-start 5 --decay-steps 20", "must lie between"),
        ("--profile 1 2", "--profile needs --out"),
        ("--profile 5 2 --out a", "the first step to trace"),
        ("--data-weights 1", "--data-weights needs --data"),
        ("--lora-from missing", "has no adapter_config.json"),
    ],
)
def test_bad_flags_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("last", "traced"), [(3, [2, 3]), (9, [2, 3, 4])])
def test_the_trace_has_the_chosen_steps(tmp_path, tiny, last, traced):
    got = train(1, tmp_path, *tiny, "--steps", 4, "--profile", 2, last)
    (file,) = (tmp_path / "traces").iterdir()
    assert file.name == f"steps-2-{traced[-1]}-rank-0.json"
    events = json.loads(file.read_text())["traceEvents"]
    names = {event.get("name", "") for event in events}
    assert {name for name in names if name.startswith("step ")} == {f"step {n}" for n in traced}
    assert any("AdamW" in name for name in names)
    assert any(event.get("cat") == "kernel" for event in events) == torch.cuda.is_available()
    assert_same_run(got, train(1, tmp_path / "plain", *tiny, "--steps", 4))


def test_a_trace_that_cannot_be_written_does_not_end_the_run(tmp_path, tiny, caplog):
    (tmp_path / "traces").touch()
    assert len(train(1, tmp_path, *tiny, "--steps", 2, "--profile", 1, 1)) == 2
    assert "--profile: cannot write" in caplog.text


def test_a_run_goes_on_from_an_exported_adapter(tmp_path, tiny, capsys):
    """The second run names neither the model nor the tokenizer."""
    pytest.importorskip("transformers")
    lora = ["--lora-rank", 2, "--lora-alpha", 5, "--lora-targets", "v_proj", "down_proj"]
    first = train(1, tmp_path, *tiny, *lora, "--steps", 3, "--export", tmp_path / "a")
    flags = [*without(tiny, "--model", "--tokenizer"), "--lora-from", tmp_path / "a"]
    (still,) = train(1, tmp_path, *flags, "--steps", 1, "--lr", 0, "--export", tmp_path / "b")
    assert still["eval_loss"] == pytest.approx(first[-1]["eval_loss"], abs=1e-6)
    configs = [(tmp_path / name / "adapter_config.json").read_text() for name in "ab"]
    assert configs[0] == configs[1]

    flags, out = [*flags, "--save-every", 9], tmp_path / "run"
    want = train(1, tmp_path / "unbroken", *flags, "--steps", 3)
    train(2, out, *flags, "--steps", 1, "--tp", 1)
    assert_same_run(train(1, out, *flags, "--steps", 3), want)
    message = refusal(*tiny, *lora, "--out", out)
    assert "--lora-from is unset, but was the adapter" in message and "targets" not in message
    flags += ["--out", tmp_path / "new"]
    assert "only one of the model and" in refusal(*flags, "--lora-targets", "q_proj")
    for more, message in (
        (["--lora-rank", 4], "rank is 2, but --lora-rank is 4"),
        (["--model", "small"], "needs its pretrained base"),
    ):
        refusal(*flags, *more)
        assert message in capsys.readouterr().err


def test_a_run_goes_on_from_an_adapter_of_peft(tmp_path, tiny, capsys):
    peft = pytest.importorskip("peft")
    options = {"r": 3, "use_rslora": True, "lora_dropout": 0.1, "layers_to_transform": [1]}
    config = peft.LoraConfig(
        target_modules=["k_proj", "up_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(load_peer(tiny[1]), config).eval()
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "peft")
    (line,) = train(1, tmp_path, *tiny, "--lora-from", tmp_path / "peft", "--steps", 1)
    ids, labels = samples_of(*tiny).train_batch(0, 4)
    assert line["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
    assert "without its lora_dropout=0.1" in capsys.readouterr().out
