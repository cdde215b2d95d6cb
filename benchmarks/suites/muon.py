"""One update of Llama-3.2-1B's float32 weights, from random gradients.

torch's Muon gets q, k, v, gate and up as separate tensors, and a fused AdamW takes the rest.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import tpnorm
from benchmarks.case import Case, Work
from benchmarks.timing import DEVICE
from tpnorm.train.presets import PRESETS

_LR = 3e-4


def _give_gradients(parameters: list[Tensor]) -> list[Tensor]:
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _with_torch(config: tpnorm.LlamaConfig) -> Work:
    assert config.head_dim is not None and config.num_key_value_heads is not None
    keys, matrices, rest = config.num_key_value_heads * config.head_dim, [], []
    for name, weight in tpnorm.full_state_dict(tpnorm.Llama(config, device=DEVICE)).items():
        if name.endswith("qkv.weight"):
            matrices += [
                part.clone() for part in weight.split([len(weight) - 2 * keys, keys, keys])
            ]
        elif name.endswith("gate_up.weight"):
            matrices += [part.clone() for part in weight.chunk(2)]
        elif name.startswith("layers.") and weight.dim() == 2:
            matrices.append(weight)
        else:
            rest.append(weight)
    muon = torch.optim.Muon(_give_gradients(matrices), _LR, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(_give_gradients(rest), _LR, fused=True)
    return Work(lambda: (muon.step(), adamw.step()))


def _with_tpnorm(config: tpnorm.LlamaConfig) -> Work:
    model = tpnorm.Llama(config, device=DEVICE)
    _give_gradients(list(model.parameters()))
    return Work(tpnorm.Muon(model, _LR).step)


def _adamw_alone(config: tpnorm.LlamaConfig) -> Work:
    parameters = _give_gradients(list(tpnorm.Llama(config, device=DEVICE).parameters()))
    return Work(torch.optim.AdamW(parameters, _LR, fused=True).step)


def cases(tiny: bool) -> dict[str, Case]:
    config = replace(PRESETS["small"], num_hidden_layers=1) if tiny else PRESETS["llama3-1b"]
    builders = {"torch": _with_torch, "tpnorm": _with_tpnorm, "adamw": _adamw_alone}
    stacks = {name: partial(build, config) for name, build in builders.items()}
    return {"update": Case("one update of Llama-3.2-1B", stacks, rounds=7, steps=2, warm_ups=1)}
