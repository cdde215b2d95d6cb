"""TRL's trainers on a parallelized model log and save what they do in one process."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import tpnorm
from tests import builders
from tests.parity import DEVICE, assert_same, tp_group
from tests.trainers import runs

pytestmark = pytest.mark.slow
trl, peft, datasets = map(pytest.importorskip, ["trl", "peft", "datasets"])


def _table(*columns, rows=16):
    datasets.disable_progress_bars()
    return datasets.Dataset.from_dict({c: runs.texts(rows, seed) for seed, c in enumerate(columns)})


def _lora(**options):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "family", "options"),
    [
        (2, "gemma2", {"packing": True, "max_length": 48, "eval_strategy": "steps"}),
        (2, "mixtral", {"loss_type": "dft"}),
        (4, "llama", {"gradient_accumulation_steps": 2}),
        pytest.param(2, "llama", {"activation_offloading": True}, marks=pytest.mark.gpu),
    ],
    ids=["soft-cap", "experts", "replicas", "offloading"],
)
def test_sft(world, family, options, tmp_path):
    source, data = runs.save_model(tmp_path / "model", family), _table("prompt", "completion")

    def run(kind, replicas):
        config = runs.arguments(trl.SFTConfig, tmp_path, batch=2 // replicas, **options)
        trainer = kind(source, config, train_dataset=data, eval_dataset=data.select(range(4)))
        trainer.train()
        return trainer

    runs.in_parallel_and_alone(run, trl.SFTTrainer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["plain", "group"])
def test_an_adapter_is_saved_and_resumed(kind, tmp_path):
    source, data = runs.save_model(tmp_path / "model"), _table("text")

    def run(trainer_class, replicas, checkpoint=None):
        model, is_plain = builders.load_peer(source), trainer_class is trl.SFTTrainer
        if kind == "group" and not is_plain:
            tpnorm.parallelize(model, tp_group(kind))
        folder = tmp_path / f"{is_plain}-{bool(checkpoint)}"
        config = runs.arguments(trl.SFTConfig, folder, save_strategy="steps", save_steps=2)
        trainer = trainer_class(model, config, train_dataset=data, peft_config=_lora())
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer

    parallel, _ = runs.in_parallel_and_alone(run, trl.SFTTrainer)
    weights = dict(tpnorm.iter_full_weights(parallel.model))
    with runs.launched():
        resumed = run(type(parallel), 1, f"{parallel.args.output_dir}/checkpoint-2")
    assert_same(dict(tpnorm.iter_full_weights(resumed.model)), weights, 1e-6)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(resumed.args.output_dir)
    assert_same(weights, dict(loaded.merge_and_unload().to(DEVICE).named_parameters()), 1e-6)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {"sync_ref_model": True, "ref_model_sync_steps": 1, "use_weighting": True}),
        (2, {"lora": True, "eval_strategy": "steps"}),
        (4, {"precompute_ref_log_probs": True}),
    ],
    ids=["reference", "lora", "precomputed"],
)
def test_dpo(world, options, tmp_path):
    source, lora = runs.save_model(tmp_path / "model"), options.pop("lora", None) and _lora()
    if dist.get_rank() == 0:  # a data set on disk, as the ranks share DPO's cache
        _table("prompt", "chosen", "rejected", rows=15).save_to_disk(tmp_path / "data")
    dist.barrier()

    def run(kind, replicas):
        data = datasets.load_from_disk(tmp_path / "data")
        if kind is trl.DPOTrainer:
            data = datasets.Dataset.from_dict(data.to_dict())  # without the other run's cache
        config = runs.arguments(trl.DPOConfig, tmp_path, batch=4 // replicas, **options)
        trainer = kind(source, None, config, None, data, data.select(range(4)), peft_config=lora)
        trainer.train()
        return trainer

    skipped = ["accuracies"]  # in the first step all rewards are 0, and rounding decides
    parallel, _ = runs.in_parallel_and_alone(run, trl.DPOTrainer, skipped=skipped)
    assert parallel.ref_model is None or parallel.ref_model.tp_size == 2


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 4])
def test_grpo(world, tmp_path):
    """Replicas would draw other samples than one process, so they get theirs from a rollout."""
    source, data = runs.save_model(tmp_path / "model"), _table("prompt")
    replica, noise = divmod(dist.get_rank(), 2)  # a replica's other rank must not count

    def reward(completion_ids, **_):
        return [sum(ids) % 5 + noise * row for row, ids in enumerate(completion_ids)]

    def rollout(prompts, trainer):
        rows = range(replica * len(prompts), (replica + 1) * len(prompts))
        prompt_ids = trainer.processing_class(prompts).input_ids
        completion_ids = [[7 * row + noise] * (1 + row) for row in rows]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    def run(kind, replicas):
        options = {"num_generations": 4, "max_completion_length": 5, "num_iterations": 2}
        config = runs.arguments(
            trl.GRPOConfig, tmp_path, batch=4 // replicas, beta=0.1, temperature=0.7, **options
        )
        trainer = kind(source, reward, config, data, rollout_func=rollout if world > 2 else None)
        trainer.train()
        return trainer

    parallel, alone = runs.in_parallel_and_alone(run, trl.GRPOTrainer)
    if alone:
        assert list(parallel._logs["completion"]) == list(alone._logs["completion"])


@pytest.mark.ranks(2)
def test_what_trl_would_get_wrong_is_refused(tmp_path):
    source, data = runs.save_model(tmp_path / "model"), _table("prompt")
    kind = tpnorm.parallel_trainer(trl.GRPOTrainer, tp_size=2)
    with runs.launched():
        for options, message in [
            ({"num_generations": 8}, "4 completions, which is no multiple of 8"),
            ({"num_generations": 2, "use_vllm": True}, "iter_full_weights"),
        ]:
            config = runs.arguments(trl.GRPOConfig, tmp_path, **options)
            with pytest.raises(ValueError, match=message):
                kind(source, lambda **_: [], config, data)
        model = tpnorm.parallelize(builders.load_peer(source), tp_group("mesh"))
        config = runs.arguments(trl.SFTConfig, tmp_path)
        with pytest.raises(TypeError, match=r"use tpnorm\.parallel_trainer"):
            trl.SFTTrainer(model, config, train_dataset=_table("text"), peft_config=_lora())
    with pytest.raises(TypeError, match=r"but not trl\..*RewardTrainer"):
        tpnorm.parallel_trainer(trl.RewardTrainer, tp_size=2)


@pytest.mark.ranks(2)
def test_the_example_saves_what_it_has_trained(tmp_path):
    example, source = (
        Path(__file__).parents[2] / "examples/sft.py",
        runs.save_model(tmp_path / "in"),
    )
    with runs.launched(), mock.patch.object(sys, "argv", ["", source, str(tmp_path / "out")]):
        trainer = runpy.run_path(str(example))["trainer"]
    first, *_, last, _ = trainer.state.log_history
    assert last["loss"] < first["loss"]
    saved = builders.load_peer(tmp_path / "out").to(DEVICE)
    assert_same(tpnorm.full_state_dict(trainer.model), saved.state_dict(), 0)
