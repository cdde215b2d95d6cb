"""What `--export` writes, and what it must leave alone."""

import json

import pytest

from tests.train.jobs import TEXT, checkpoints, refusal, save_tiny_model, train

pytestmark = pytest.mark.usefixtures("as_a_user")


def test_it_replaces_only_an_earlier_export(tmp_path, tiny):
    flags = [*tiny, "--steps", 1, "--export", tmp_path]
    (tmp_path / "vocab.json").write_text("mine")
    assert "holds vocab.json" in refusal(*flags)
    assert (tmp_path / "vocab.json").read_text() == "mine"
    (tmp_path / "vocab.json").unlink()
    for _ in range(2):
        train(1, tmp_path / "run", *flags)
    assert json.loads((tmp_path / "config.json").read_text())["eos_token_id"] == 0


def test_a_diverged_run_destroys_nothing(tmp_path, tiny):
    flags = [*tiny, "--lr", 1e30, "--steps", 6, "--save-every", 1, "--out", tmp_path]
    assert "the run has diverged" in refusal(*flags, "--export", tmp_path / "export")
    assert not list((tmp_path / "export").iterdir())
    assert checkpoints(tmp_path)[0] == "step-00000001"


def test_a_tokenizer_that_transformers_would_misread_is_refused(tmp_path):
    pytest.importorskip("transformers")
    model = save_tiny_model(tmp_path / "qwen", qkv_bias=True, model_type="qwen2")
    flags = ["--model", model, "--tokenizer", "bytes", "--data", TEXT, "--export", tmp_path / "out"]
    assert "beside a qwen2 model" in refusal(*flags)
