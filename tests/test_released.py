"""Programs written from the release's user docs keep working, and its state dicts load.

tests/released/record.py took the expected values from the released code, commit 93648f1. A later
version may add names, flags, and arguments that have a default.
"""

import ast
import importlib
import json
import pkgutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests.released import probes
from tpnorm.train.flags import parse_arguments

FOLDER = Path(__file__).parent / "released"
RELEASED = json.loads((FOLDER / "api.json").read_text())


@pytest.fixture(autouse=True)
def _pytorch_path(monkeypatch):
    """The path that a user's CPU takes, and that the record was made on."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def close_to(expected):
    """Equal but for float32's rounding, which differs between processors."""
    return pytest.approx(expected, rel=0, abs=2e-6)


@pytest.mark.parametrize("module_name", RELEASED["names"])
def test_public_names(module_name):
    module = importlib.import_module(module_name)
    names = RELEASED["names"][module_name]
    assert not set(names) - set(module.__all__)
    assert not [name for name in names if not hasattr(module, name)]


def _settings(value):
    """All that a module holds, down to plain values, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return [(key, _settings(item)) for key, item in value.items() if isinstance(key, str)]
    if isinstance(value, list | tuple):
        return [_settings(item) for item in value]
    if isinstance(value, torch.nn.Module) or type(value).__module__.startswith("tpnorm"):
        return type(value), _settings(getattr(value, "__dict__", {}))
    return value if isinstance(value, bool | int | float | str | torch.dtype) else type(value)


def _builder(name, folder):
    """A call of `name` that lacks only its options."""
    if name == "tpnorm:Llama":
        return partial(tpnorm.Llama, probes.config())
    if name in ("tpnorm:Llama.from_pretrained", "tpnorm:Llama.from_config"):
        pytest.importorskip("safetensors")
        probes.build("Llama").save_pretrained(folder)
        return partial(pkgutil.resolve_name(name), folder)
    if name in ("tpnorm:Llama.log_probs", "tpnorm:Llama.hidden_states"):
        return partial(pkgutil.resolve_name(name), probes.build("Llama"), probes.IDS)
    return probes.MODULES[name.removeprefix("tpnorm:")]


def _assert_defaults_of_options(build, defaults):
    """`**options` shows no defaults. Passing the released one must equal passing nothing."""

    def settings(**options):
        torch.manual_seed(0)
        return _settings(build(**options))

    for name, default in defaults.items():
        assert settings(**{name: ast.literal_eval(default)}) == settings(), name


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures(name, tmp_path):
    released = [argument.split(" ", 2) for argument in RELEASED["signatures"][name]]
    current = probes.signature(pkgutil.resolve_name(name))

    positional = [argument for argument in released if argument[1] in ("/", "pos", "*")]
    assert current[: len(positional)] == positional

    later = current[len(positional) :]
    named = {key: default for key, kind, default in later if kind in ("pos", "kw")}
    keywords = {key: default for key, kind, default in released if kind == "kw"}
    for key, default in named.items():
        if key in keywords:
            assert default == keywords[key], f"the default of {key} has changed"
        else:
            assert default != probes.REQUIRED, f"{key} is new, and has no default"

    options = {key: default for key, default in keywords.items() if key not in named}
    if options or any(kind == "**" for _, kind, _ in released):
        assert any(kind == "**" for _, kind, _ in current), f"keywords are gone: {list(options)}"
    if options:
        _assert_defaults_of_options(_builder(name, tmp_path), options)


def test_a_llama_output_is_a_pair():
    assert tpnorm.LlamaOutput._fields == ("loss", "logits")


def test_the_trainers_flags():
    current = probes.trainer_flags()
    assert not RELEASED["flags"].keys() - current.keys()
    for flag, released in RELEASED["flags"].items():
        for field in ("default", "nargs"):
            assert current[flag][field] == released[field], flag
        if current[flag]["choices"] is not None:
            assert released["choices"] and set(released["choices"]) <= set(current[flag]["choices"])


@pytest.mark.parametrize("flags", RELEASED["derived defaults"])
def test_defaults_that_follow_from_other_flags(flags):
    released = RELEASED["derived defaults"][flags]
    args = parse_arguments(["--device", "cpu", *flags.split()])
    assert {name: getattr(args, name) for name in released} == released


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_children_parameters_and_initial_weights(name):
    module = probes.build(name)
    assert probes.parameters(module) == RELEASED["parameters"][name]
    for path, kind in RELEASED["children"][name].items():
        assert isinstance(module.get_submodule(path), getattr(tpnorm, kind)), path

    weights, released = probes.initial_weights(name), RELEASED["initial weights"][name]
    assert list(weights) == list(released)
    for key in released:
        assert weights[key] == close_to(released[key]), key


def test_a_tied_llama_has_no_head():
    assert probes.build("tied Llama").head is None


@pytest.mark.parametrize("name", RELEASED["masks"])
def test_dropout_masks(name):
    assert probes.masked(name) == close_to(RELEASED["masks"][name])


def _assert_released_output(name, module, tp_group=None):
    expected = pytest.approx(RELEASED["outputs"][name], rel=0, abs=1e-5)
    assert probes.output(module, tp_group) == expected, name


@pytest.mark.parametrize("name", RELEASED["outputs"])
def test_state_dicts_load(name):
    states = torch.load(FOLDER / "one_process.pt", weights_only=True)
    module = probes.STORED[name]()
    module.load_state_dict(states[name])
    _assert_released_output(name, module)

    module = probes.STORED[name]()
    tpnorm.load_full_state_dict(module, states[f"full {name}"])
    _assert_released_output(name, module)


@pytest.mark.ranks(2)
def test_each_ranks_state_dict_loads():
    group = dist.new_group(backend="gloo")  # the modules and their inputs are on the CPU
    states = torch.load(FOLDER / f"rank_{dist.get_rank()}_of_2.pt", weights_only=True)
    for name, build in probes.STORED.items():
        module = build(group)
        module.load_state_dict(states[name])
        _assert_released_output(name, module, group)
