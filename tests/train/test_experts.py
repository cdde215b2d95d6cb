"""Mixtures of experts through the trainer."""

import pytest
import torch

from tests.builders import load_peer, save_peer
from tests.llama.sparse import SPARSE
from tests.parity import saved_bytes
from tests.train.jobs import assert_same_run, column, refusal, tiny_flags, train
from tpnorm import Llama, add_lora
from tpnorm.train import balancing, memory, usage
from tpnorm.train.flags import parse_arguments
from tpnorm.train.presets import PRESETS

pytestmark = pytest.mark.usefixtures("as_a_user")
SENTENCE = "One row is all of the data.\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen2_moe")
    save_peer(SPARSE["qwen2_moe"], folder)
    return folder


def test_a_step_is_that_of_transformers(model, tmp_path):
    transformers = pytest.importorskip("transformers")
    export, text = tmp_path / "export", tmp_path / "text.txt"
    text.write_text(SENTENCE)
    inputs = ["--model", model, "--tokenizer", "bytes", "--data", text, "--eval-data", text]
    batches = ["--seq-len", 48, "--batch-size", 1, "--dtype", "float32"]  # the row is padded
    (line,) = train(1, tmp_path / "run", *inputs, *batches, "--steps", 1, "--export", export)

    tokenizer, peer = transformers.AutoTokenizer.from_pretrained(export), load_peer(model)
    ids = torch.tensor([[*tokenizer.encode(SENTENCE), tokenizer.eos_token_id]])
    out = peer(ids, labels=ids)
    out.loss.backward()
    grad_norm = torch.nn.utils.get_total_norm([p.grad for p in peer.parameters()])
    loads = [logits.topk(2).indices.flatten().bincount().max() for logits in out.router_logits]
    assert line["balancing_loss"] == pytest.approx(out.aux_loss.item(), abs=1e-4)
    assert line["loss"] == pytest.approx((out.loss - 0.5 * out.aux_loss).item(), abs=1e-4)
    assert line["grad_norm"] == pytest.approx(grad_norm.item(), rel=1e-4)
    assert line["max_expert_share"] == pytest.approx(max(loads).item() / (2 * ids.numel()))
    after = load_peer(export)(ids, labels=ids, output_router_logits=False).loss
    assert line["eval_loss"] == pytest.approx(after.item(), abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_at_other_sizes_with_the_same_numbers(model, tmp_path):
    flags = tiny_flags(model)
    want = train(1, tmp_path / "whole", *flags, "--steps", 6)
    flags += ["--save-every", 2]
    train(2, tmp_path / "cut", *flags, "--steps", 2, "--tp", 2, "--activation-checkpointing")
    train(2, tmp_path / "cut", *flags, "--steps", 4, "--tp", 1, "--micro-batch-size", 1)
    got = train(1, tmp_path / "cut", *flags, "--steps", 6, "--micro-batch-size", 3)
    assert_same_run(got, want)
    for name in ("balancing_loss", "max_expert_share"):
        assert column(got, name) == pytest.approx(column(want, name), abs=1e-4)
    message = refusal(*flags, "--out", tmp_path / "cut", "--router-aux-loss-coef", 0.1)
    assert "--router-aux-loss-coef is 0.1" in message


def test_the_preset_trains_and_says_that_fp8_leaves_out_the_experts(tmp_path, capsys):
    flags = ["--model", "small-moe", "--seq-len", 16, "--batch-size", 4, "--steps", 4]
    flags += ["--data", __file__, "--fp8", "--dtype", "bfloat16", "--eval-batches", 1]
    flags += ["--warmup-steps", 0]
    lines = train(1, tmp_path, *flags)
    assert lines[-1]["loss"] < lines[0]["loss"]
    shown = capsys.readouterr().out
    assert "the experts stay in 16 bits" in shown and "balancing loss times 0.01" in shown


@pytest.mark.parametrize(
    ("flags", "is_pretrained", "want"),
    [([], False, 0.01), ([], True, 0.0), (["--router-aux-loss-coef", "0.3"], True, 0.3)],
)
def test_the_coefficient(flags, is_pretrained, want):
    args = parse_arguments(["--device", "cpu", *flags])
    assert balancing.balancing_coefficient(args, PRESETS["small-moe"], is_pretrained) == want


def test_a_dense_model_refuses_the_coefficient():
    assert "needs experts" in refusal("--router-aux-loss-coef", 0.1)


def test_padding_is_not_routed_into_the_metrics():
    labels = torch.tensor([[-100, 5, -100, 6, -100], [-100] * 5])
    assert balancing.real_tokens(labels).int().tolist() == [[1, 1, 1, 1, 0], [0] * 5]


def test_flops_count_the_active_weights():
    model = Llama(PRESETS["small-moe"], device="meta")
    attention, router, experts, head = 128 * (2 * 128 + 2 * 64), 8 * 128, 3 * 128 * 192, 256 * 128
    weights, scores = 4 * (attention + router + 2 * experts) + head, 12 * 4 * 128 * 32
    assert usage.flops_per_token(model, 32) == 6 * weights + scores
    add_lora(model, rank=1, alpha=1, targets=["down_proj"])
    assert usage.flops_per_token(model, 32) == 4 * weights + 6 * 4 * 2 * (128 + 192) + scores


def test_the_estimate_is_near_what_backward_keeps():
    torch.manual_seed(0)
    model, ids = Llama(PRESETS["small-moe"]), torch.randint(256, (16, 128))
    with saved_bytes(model) as sizes:
        out = model.hidden_states(ids)
    estimate = memory._estimate(model, parse_arguments(["--device", "cpu"]), 1, len(ids))
    assert out.requires_grad and estimate.saved == pytest.approx(sum(sizes.values()), rel=0.1)
