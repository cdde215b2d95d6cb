"""transformers' Trainer on a parallelized model logs and saves what it does in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests import builders
from tests.parity import DEVICE, KINDS, assert_replicated, assert_same, grid, tp_group
from tests.trainers import runs

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def _rows(count, seed=0):
    return [{"input_ids": list(text.encode())} for text in runs.texts(count, seed)]


def _trainer(kind, model, folder, source, *, rows=None, build=(), **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return kind(
        model,
        runs.arguments(transformers.TrainingArguments, folder, **options),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=_rows(24) if rows is None else rows,
        eval_dataset=_rows(8, seed=1),
        **dict(build),
    )


def _summary(prediction):
    """Figures that change if a row is missing, repeated or out of order."""
    guesses, labels = map(torch.tensor, prediction)
    weights = torch.arange(1, len(labels) + 1)[:, None] * (labels != -100)
    return {"rows": len(labels), "guesses": (guesses * weights).sum().item()}


METRICS = {"compute_metrics": _summary, "preprocess_logits_for_metrics": lambda x, _: x.std(-1)}


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 4])
def test_a_run_is_that_of_one_process(world, tmp_path):
    source = runs.save_model(tmp_path / "model")

    def run(kind, replicas):
        options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        model, folder = builders.load_peer(source), tmp_path / kind.__module__
        trainer = _trainer(
            kind,
            model,
            folder,
            source,
            build=METRICS,
            batch=4 // replicas,
            include_num_input_tokens_seen="non_padding",
            **options,
        )
        trainer.train()
        assert trainer.get_total_train_batch_size(trainer.args) == 8
        trainer.predictions = trainer.predict(_rows(5, seed=2)).metrics  # an uneven last batch
        trainer.save_model()
        return trainer

    parallel, alone = runs.in_parallel_and_alone(run, transformers.Trainer)
    saved = builders.load_peer(parallel.args.output_dir)  # which every rank can do at once
    if alone:
        assert_same(saved.to(DEVICE).state_dict(), alone.model.state_dict(), 1e-4)
        assert parallel.predictions["test_rows"] == 5
        assert parallel.predictions["test_guesses"] == pytest.approx(
            alone.predictions["test_guesses"], 1e-4
        )


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind", "family"),
    [(2, "group", "mixtral"), (4, "group", "llama"), (4, "fsdp", "llama")],
)
def test_a_checkpoint_resumes_at_any_size(world, kind, family, tmp_path):
    """Experts have other names in the files than in the model."""
    source, replicas = runs.save_model(tmp_path / "model", family), world // 2

    def run(trainer_class, name, checkpoint=None, **options):
        model, is_plain = builders.load_peer(source), trainer_class is transformers.Trainer
        if not is_plain:
            tpnorm.parallelize(model, tp_group("mesh" if kind == "fsdp" else kind, replicas))
        if kind == "fsdp" and not is_plain:
            for unit in (*model.model.layers, model):
                fully_shard(unit, mesh=grid(replicas)["dp"])
        batch = 4 if is_plain else 4 // replicas
        trainer = _trainer(trainer_class, model, tmp_path / name, source, batch=batch, **options)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return trainer

    with runs.launched():
        parallel_class = tpnorm.parallel_trainer(transformers.Trainer)
        first = run(parallel_class, "first", save_strategy="steps", save_steps=1)
        resumed = run(parallel_class, "resumed", "first/checkpoint-1")
    weights = tpnorm.full_state_dict(first.model)
    assert_same(tpnorm.full_state_dict(resumed.model), weights, 1e-6)
    runs.assert_same_logs(resumed, first, skipped=["train_loss"])
    if dist.get_rank() == 0:
        with runs.launched(alone=True):
            alone = run(transformers.Trainer, "alone", save_strategy="steps", save_steps=2)
        runs.assert_same_logs(first, alone)
        ours, theirs = (
            torch.load(tmp_path / f"{n}/checkpoint-2/optimizer.pt") for n in ("first", "alone")
        )
        torch.testing.assert_close(
            ours["state"], theirs["state"], rtol=1e-3, atol=1e-7, check_device=False
        )


@pytest.mark.ranks(2)
def test_the_best_model_is_loaded_at_the_end(tmp_path):
    source = runs.save_model(tmp_path / "model")
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    with runs.launched():
        kind = tpnorm.parallel_trainer(transformers.Trainer, tp_size=2)
        build = {"model_init": lambda: builders.load_peer(source)}
        trainer = _trainer(
            kind, None, tmp_path, source, build=build, load_best_model_at_end=True, **steps, **worst
        )
        trainer.train()
    assert trainer.state.best_global_step == 1
    best = builders.load_peer(tmp_path / "checkpoint-1").to(DEVICE)
    assert_same(tpnorm.full_state_dict(trainer.model), best.state_dict(), 0)


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(_rows(24))


@pytest.mark.ranks(2)
def test_a_stream_gives_the_batches_of_one_process(tmp_path):
    source = runs.save_model(tmp_path / "model")

    def run(kind, replicas):
        trainer = _trainer(kind, builders.load_peer(source), tmp_path, source, rows=_Stream())
        trainer.train()
        return trainer

    runs.in_parallel_and_alone(run, transformers.Trainer)


@pytest.mark.ranks(2)
def test_replicas_start_from_the_first_ones_weights(tmp_path):
    source = runs.save_model(tmp_path / "model")
    model = builders.load_peer(source)
    model.model.norm.weight.data += dist.get_rank()
    with runs.launched():
        kind = tpnorm.parallel_trainer(transformers.Trainer, tp_size=1)
        _trainer(kind, model, tmp_path, source, max_steps=1).train()
    for weight in tpnorm.full_state_dict(model).values():
        assert_replicated(weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_all_ranks_skip_a_step_that_overflows_on_one(kind, tmp_path):
    source = runs.save_model(tmp_path / "model")
    model = tpnorm.parallelize(builders.load_peer(source), tp_group(kind))
    before = tpnorm.full_state_dict(model)
    with runs.launched():
        trainer_class = tpnorm.parallel_trainer(transformers.Trainer)
        trainer = _trainer(trainer_class, model, tmp_path, source, fp16=True)
        if DEVICE == "cpu":  # where accelerate makes no scaler
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        if dist.get_rank():  # only now, since the trainer's `model.to` drops a DTensor's hooks
            model.model.layers[0].mlp.up_proj.weight.register_hook(lambda grad: grad * torch.inf)
        trainer.train()
    assert trainer.accelerator.scaler.get_scale() == 2 ** (16 - 3)
    assert_same(tpnorm.full_state_dict(model), before, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_trainer_is_refused(kind, tmp_path):
    source = runs.save_model(tmp_path / "model")
    model = tpnorm.parallelize(builders.load_peer(source), tp_group(kind))
    assert model.tp_size == 2
    with runs.launched(), pytest.raises(TypeError, match=r"use tpnorm\.parallel_trainer"):
        _trainer(transformers.Trainer, model, tmp_path, source)


@pytest.mark.ranks(2)
def test_what_would_be_wrong_is_refused(tmp_path):
    source = runs.save_model(tmp_path / "model")
    model = builders.load_peer(source)

    def build(tp_size=2, **options):
        kind = tpnorm.parallel_trainer(transformers.Trainer, tp_size=tp_size)
        return _trainer(kind, model, tmp_path, source, **options)

    with runs.launched(alone=True), pytest.raises(ValueError, match="see 1 of the 2 processes"):
        build()
    with runs.launched():
        for options, message in [
            ({"tp_size": None}, "pass tp_size"),
            ({"tp_size": 3}, "does not divide the 2 processes"),
            ({"use_liger_kernel": True}, "does not take use_liger_kernel"),
            ({"optim": "adafactor"}, "use an elementwise optimizer"),
            ({"train_sampling_strategy": "batch_rebalance"}, "different batches"),
        ]:
            with pytest.raises(ValueError, match=message):
                build(**options)
        of_the_plain_model = torch.optim.AdamW(model.parameters()), None
        with pytest.raises(ValueError, match="build it after"):
            build(build={"optimizers": of_the_plain_model}).train()
        with pytest.raises(ValueError, match="parallelized over 2 ranks"):
            build(tp_size=1)
        with pytest.raises(FileNotFoundError, match="no folder with a saved model"):
            build().train(str(tmp_path / "checkpoint-9"))
    with pytest.raises(TypeError, match="must be Trainer or a subclass"):
        tpnorm.parallel_trainer(model)
