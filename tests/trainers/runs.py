"""Tiny runs of transformers' and TRL's trainers, on all ranks or as one plain process."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests import builders
from tests.parity import DEVICE, assert_same

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.1},
}
_TEMPLATE = "{% for message in messages %}{{ message.content[:9] }}</s>{% endfor %}"
# What depends on the clock, or on the rounding of a count of parameters.
_UNCOMPARED = ("runtime", "per_second", "time", "total_flos")


def save_model(folder, family="llama"):
    """Write a tiny model with its tokenizer, once, and return the folder's name."""
    if dist.get_rank() == 0:
        ids = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
        builders.peer(family, **builders.SIZES, **ids, **FAMILIES[family]).save_pretrained(folder)
        tokenizer = builders.byte_tokenizer(["<pad>"], pad_token="<pad>", chat_template=_TEMPLATE)
        tokenizer.save_pretrained(folder)
    dist.barrier()
    return str(folder)


def texts(count, seed=0):
    """Words of different lengths, so that batches have padding and different numbers of tokens."""
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefgh", k=draw.randint(3, 12))) for _ in range(count)]


@contextmanager
def launched(*, alone=False):
    """The environment in which accelerate sees all ranks, or takes this one for the only one."""
    with mock.patch.dict(os.environ, CI="1", TQDM_DISABLE="1"):  # CI stops TRL's telemetry
        if alone:
            del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        elif DEVICE == "cuda":  # accelerate takes it for a GPU's number, and ranks may share one
            os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
        yield


def arguments(kind, folder, *, batch=4, **options):
    """Arguments for three logged steps in float32, on `batch` rows for each replica."""
    defaults = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or the rounding of a tiny gradient would decide its update
        "max_grad_norm": 0.05,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
    }
    made = kind(output_dir=str(folder), **defaults | options)
    made._n_gpu = min(made._n_gpu, 1)  # alone, it would use all GPUs
    return made


def in_parallel_and_alone(run, trainer_class, skipped=()):
    """Return `run(trainer_class, replicas)` on all ranks, and on the first also of a plain run."""
    with launched():
        parallel_class = tpnorm.parallel_trainer(trainer_class, tp_size=2)
        parallel = run(parallel_class, dist.get_world_size() // 2)
    weights = dict(tpnorm.iter_full_weights(parallel.model))
    if dist.get_rank():
        return parallel, None
    with launched(alone=True):
        alone = run(trainer_class, 1)
    assert_same_logs(parallel, alone, skipped)
    assert_same(weights, dict(tpnorm.iter_full_weights(alone.model)), 1e-4)
    return parallel, alone


def assert_same_logs(got, want, skipped=()):
    """All figures of the two trainers' logs agree: losses, norms, counts and metrics."""
    assert any(line.get("grad_norm", 0) > got.args.max_grad_norm for line in got.state.log_history)
    for ours, theirs in zip(got.state.log_history, want.state.log_history, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            if not name.endswith((*_UNCOMPARED, *skipped)):
                assert ours[name] == pytest.approx(theirs[name], rel=2e-4, abs=2e-5), (
                    name,
                    ours,
                    theirs,
                )
