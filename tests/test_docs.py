"""The samples in the README and the docs run, and their commands, flags and links are real."""

import ast
import contextlib
import re
import shlex
from pathlib import Path

import pytest
import torch

import tpnorm
from tests.builders import save_llama
from tpnorm.train import flags
from tpnorm.train.data.tokenizer import ByteTokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
UNDER_TORCHRUN = ("parallelism.md", "context-parallelism.md", "huggingface.md", "transformers.md")


def _blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.M)


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(sample, id=f"{page.stem}{index}")
        for page in PAGES
        for index, sample in enumerate(_blocks(page, "python|py"))
        if page.name not in UNDER_TORCHRUN
    ],
)
def test_sample_runs(sample, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for peer in re.findall(r"^(?:import|from) (transformers|megatron)\b", sample, re.M):
        pytest.importorskip(peer)
    exec(sample, {"__name__": "sample"})


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/api.md", "docs/kernels.md", "docs/migrating.md", "docs/walkthrough.md"],
)
def test_samples_are_found(page):
    assert _blocks(ROOT / page, "python")


def _run_page(name):
    samples = _blocks(ROOT / "docs" / name, "python|py")
    namespace = {"__name__": "sample"}
    exec("\n".join(samples), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_the_parallel_samples_run(tmp_path):
    with contextlib.chdir(tmp_path):
        names = _run_page("parallelism.md")
    assert names["loss"].isfinite() and (tmp_path / "weights/.metadata").exists()
    assert names["block"].norm.weight.grad.placements[0].is_replicate()

    # The advice on padding gives what one process gives with no padding.
    unsharded = tpnorm.ParallelAttention(64, 4, causal=False, device=names["device"])
    tpnorm.load_full_state_dict(unsharded, tpnorm.full_state_dict(names["attention"]))
    torch.testing.assert_close(names["attended"], unsharded(names["five"]))


@pytest.mark.ranks(4)
def test_the_context_parallel_samples_run():
    names = _run_page("context-parallelism.md")
    assert all(weight.grad.any() for weight in names["block"].parameters())


@pytest.fixture
def beside_a_tiny_model(tmp_path):
    """A folder comes before the hub's model of the same name."""
    pytest.importorskip("safetensors")
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M"
    save_llama(folder, hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    ByteTokenizer.save(folder)
    return tmp_path


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_hugging_face_samples_run(beside_a_tiny_model):
    with contextlib.chdir(beside_a_tiny_model):
        _run_page("huggingface.md")
        assert Path("tuned/model.safetensors").exists() and Path("tuned/tokenizer.json").exists()


@pytest.mark.ranks(2)
def test_the_transformers_sample_runs(beside_a_tiny_model):
    with contextlib.chdir(beside_a_tiny_model):
        assert _run_page("transformers.md")["model"].whole_sublayers == {}
        assert Path("plain/model.safetensors").exists()


def test_the_trainer_takes_every_command(monkeypatch):
    trainer = r"(?:tpnorm\.train|train_llama\.py|(?:train|multi_node|slurm)\.sh) +(--.*)"
    text = "".join(block for page in PAGES for block in _blocks(page, "sh|bash"))
    commands = re.findall(trainer, text.replace("\\\n", " "))
    assert len(commands) >= 5
    for command in commands:
        words = shlex.split(command, comments=True)
        monkeypatch.setenv("WORLD_SIZE", words[words.index("--tp") + 1] if "--tp" in words else "1")
        flags.parse_arguments(words)


def test_the_table_of_flags_is_the_parsers():
    listed = re.findall(r"^\| `(--[\w-]+)", (ROOT / "docs/training.md").read_text(), re.M)
    assert sorted(listed) == sorted(re.findall(r"\[(--[\w-]+)", flags._parser().format_usage()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def _defined_names(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield prefix + child.name
        if isinstance(child, ast.ClassDef):
            yield from _defined_names(child, f"{child.name}.")


def test_the_walkthrough_names_code_that_exists():
    text = (ROOT / "docs/walkthrough.md").read_text()
    references = re.findall(r"\[`([\w.]+)` in ([\w/.]+)\]\(\.\./tpnorm/([^)]+)\)", text)
    assert references and len(references) == text.count("](../tpnorm/")
    for name, shown, linked in references:
        assert shown == linked
        assert name in _defined_names(ast.parse((ROOT / "tpnorm" / linked).read_text()))
