"""`Muon` in one process."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

import tpnorm
from tests.builders import llama, random_llama
from tests.optim.reference import (
    assert_matches_torch,
    llama_matrices,
    our_changes,
    random_grads,
    torch_changes,
)
from tests.parity import DEVICE, assert_same

pytestmark = pytest.mark.usefixtures("without_interpreter")


def _names(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for parameter in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adjust_lr_fn": "original", "weight_decay": 0.0},
        {"nesterov": False, "momentum": 0.5, "ns_steps": 3, "weight_decay": 3.0},
    ],
)
def test_the_update_is_torchs(options):
    model = random_llama(fields={"attention_bias": True})
    weights, matrices_of = tpnorm.full_state_dict(model), partial(llama_matrices, model.config)
    steps = random_grads(weights, 3)
    want = torch_changes(weights, steps, matrices_of, **options)
    assert_matches_torch(our_changes(model, steps, **options), want, matrices_of)


def test_which_weights_of_a_model_of_your_own_it_takes():
    layers = nn.ModuleList([nn.Linear(8, 8), tpnorm.ColumnParallelLinear(8, 8), nn.Linear(8, 8)])
    layers[2].requires_grad_(False)
    model = nn.Sequential(nn.Embedding(5, 8), layers, nn.Conv1d(8, 8, 1), nn.Linear(8, 3))
    assert _names(model, tpnorm.Muon(model)) == ["1.0.weight", "1.1.weight"]
    assert _names(model, tpnorm.Muon(model, adamw=[layers[0]])) == ["1.1.weight"]
    assert _names(model, tpnorm.Muon([model[:2], model[2:]])) == ["1.0.weight", "1.1.weight"]
    assert _names(model, tpnorm.Muon(model[1:])) == ["1.0.weight", "1.1.weight"]  # a last stage
    assert _names(model, tpnorm.Muon(model[3])) == ["3.weight"]
    optimizer = tpnorm.Muon(model, 0.5, adamw_lr=0.25)
    rates = [(o["lr"], o["weight_decay"], len(o["params"])) for o in optimizer.param_groups]
    assert rates == [(0.5, 0.1, 2), (0.25, 0.1, 3), (0.25, 0.0, 4)]


def test_state_dicts_copies_and_schedulers():
    model = random_llama()
    first, second = random_grads(tpnorm.full_state_dict(model))
    optimizer = tpnorm.Muon(model, 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    our_changes(model, [first], optimizer)
    scheduler.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed, copied = copy.deepcopy(model), copy.deepcopy((model, optimizer))
    loaded = tpnorm.Muon(resumed, 1.0)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    want = our_changes(model, [second], optimizer)
    assert_same(our_changes(resumed, [second], loaded), want, 0)
    assert_same(our_changes(copied[0], [second], copied[1]), want, 0)
    assert {options["lr"] for options in loaded.param_groups} == {0.005}


def test_a_weight_without_a_gradient_stays_as_it_is():
    model = llama()
    before, optimizer = tpnorm.full_state_dict(model), tpnorm.Muon(model, 0.01)
    ids = torch.randint(259, (2, 8), device=DEVICE)

    def closure():
        (loss := model(ids, labels=ids).loss).backward()
        model.layers[0].zero_grad()
        return loss

    assert optimizer.step(closure).isfinite()
    for name, weight in tpnorm.full_state_dict(model).items():
        assert torch.equal(weight, before[name]) == name.startswith("layers.0."), name


def test_bfloat16_weights_under_autocast():
    torch.manual_seed(0)
    layer = nn.Linear(64, 32, bias=False, device=DEVICE, dtype=torch.bfloat16)
    weights = {"weight": layer.weight.detach().zero_().clone()}
    steps, matrices_of = random_grads(weights), lambda name, tensor: [tensor]
    with torch.autocast(DEVICE, torch.bfloat16):
        got = our_changes(layer, steps)
    assert_matches_torch(got, torch_changes(weights, steps, matrices_of), matrices_of)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1.0}, ValueError, "lr"),
        ({"adamw_lr": float("nan")}, ValueError, "lr"),
        ({"momentum": 1.0}, ValueError, "momentum"),
        ({"betas": (0.9,)}, ValueError, "betas"),
        ({"ns_steps": 0}, ValueError, "ns_steps"),
        ({"adjust_lr_fn": "rms"}, ValueError, "adjust_lr_fn"),
        ({"adamw": ["head"]}, TypeError, "modules or parameters, got str"),
        ({"adamw": [nn.Linear(2, 2)]}, ValueError, "not the model's"),
        ({"dp_group": 2}, TypeError, "dp_group must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tpnorm.Muon(llama(), **options)


def test_models_that_it_would_not_train():
    model = llama()
    with pytest.raises(TypeError, match="Module itself"):
        tpnorm.Muon(model.parameters())
    tpnorm.add_lora(model, rank=2, alpha=2)
    with pytest.raises(ValueError, match="as with LoRA"):
        tpnorm.Muon(model)

    layer = tpnorm.ColumnParallelLinear(8, 8, main_grad=True, device=DEVICE)
    layer.weight.main_grad = torch.ones_like(layer.weight)
    with pytest.raises(ValueError, match="main_grad and no grad"):
        tpnorm.Muon(layer).step()

    layer = nn.Linear(8, 8, device="meta")
    optimizer = tpnorm.Muon(layer)
    layer.to_empty(device=DEVICE)
    with pytest.raises(ValueError, match="after fully_shard and to_empty"):
        optimizer.step()
    layer.weight.tensor_model_parallel = True
    with pytest.raises(ValueError, match="weight is marked as one rank's shard"):
        tpnorm.Muon(layer).step()
