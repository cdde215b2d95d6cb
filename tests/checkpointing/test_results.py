"""`checkpoint_layers` changes no output, gradient or dropout mask."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.checkpointing.models import Block, Stack, tiles_of, twin_stacks
from tests.fp8.test_ranks import WHOLE_MODEL
from tests.interleave.models import batch, llama, step
from tests.parity import DEVICE, assert_same, grid, own, randn, run, tp_group

pytestmark = [
    pytest.mark.filterwarnings("error:tpnorm runs"),
    pytest.mark.usefixtures("without_interpreter"),
]


def checkpointed(group, **options):
    model = llama(group, **options)
    tpnorm.checkpoint_layers(model, offload=True)
    return model


def tiled_step(model, inputs, tokens=10):
    with tiles_of(tokens):
        return step(model, inputs)


@pytest.mark.parametrize("tokens", [10, 1000])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"residual_dropout": 0.0},
        {"norm_placement": "sandwich"},
        {"norm_placement": "post"},
        {"norm_placement": "post", "residual_dropout": 0.0},
    ],
    ids=str,
)
def test_llama(config, tokens):
    whole, model = llama(None, config=config), checkpointed(None, config=config)
    for inputs in (batch(1), batch(3, kind="padded")):
        assert_same(tiled_step(model, inputs, tokens), step(whole, inputs))
    with tiles_of(tokens), torch.inference_mode():
        ids = inputs["input_ids"]
        assert_same(model.eval()(ids).logits, whole.eval()(ids).logits)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind", "options"),
    [
        (2, "group", {}),
        (2, "mesh", {"seq_dim": 1}),
        (2, "group", {"sequence_parallel": False}),
        (2, "mesh", {"config": {"norm_placement": "sandwich"}}),
        (3, "group", {}),
    ],
)
def test_any_group(world, kind, options):
    whole = llama(None, config=options.get("config", ()))
    model = checkpointed(tp_group(kind), **options)
    for inputs in (batch(1), batch(3)):
        assert_same(tiled_step(model, inputs), step(whole, inputs))
    tpnorm.coalesce_grad_reduce(model)
    assert_same(tiled_step(model, batch(2)), step(whole, batch(2)))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_overlap():
    model = checkpointed(tp_group("mesh"), overlap=True)
    assert_same(tiled_step(model, batch(2)), step(llama(None), batch(2)))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_float32_residual(autocast, dropout):
    config = {"residual_in_fp32": True, "residual_dropout": dropout}
    options = {"config": config, "dtype": None if autocast else torch.bfloat16}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        want = step(llama(None, **options), batch(2))
        assert_same(step(checkpointed(None, **options), batch(2)), want, 1e-6)
        assert_same(tiled_step(checkpointed(None, **options), batch(2)), want, 0.05)


def _with_lora(model):
    torch.manual_seed(3)
    tpnorm.add_lora(model, rank=2, alpha=4)
    state = tpnorm.full_state_dict(model)
    adapters = {name: 0.1 * torch.randn_like(w) for name, w in state.items() if "adapter" in name}
    tpnorm.load_full_state_dict(model, state | adapters)
    return model


def _trained(results):
    return {name: value for name, value in results.items() if value is not None}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (True, {}),
        (True, {"fp8": True}),
        (False, {"fp8": True}),
        (False, {"fp8": True, "fp8_gate_up": True}),
        (False, {"main_grad": True}),
        (False, {"main_grad": True, "fp8": True}),
    ],
    ids=str,
)
def test_lora_fp8_and_main_grad(lora, options):
    found = []
    for build in (llama, checkpointed):
        model = build(tp_group("group"), **options)
        model = _with_lora(model) if lora else model
        for weight in model.layers.parameters() if "main_grad" in options else ():
            if weight.dim() > 1:
                weight.main_grad = torch.zeros_like(weight)
        found.append(_trained(tiled_step(model, batch(2))))
    assert_same(found[1], found[0], WHOLE_MODEL if "fp8" in options else 1e-5)


@pytest.mark.parametrize("trained", ["1.mlp.sublayer.down", "gate_up.bias", "qkv", "add_norm"])
def test_frozen_weights(trained):
    found = []
    for build in (llama, checkpointed):
        model = build(None)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        found.append(_trained(tiled_step(model, batch(2))))
    assert_same(*found)


def test_part_of_a_backward_and_then_all_of_it_twice():
    found = []
    for build in (llama, checkpointed):
        model = build(None)
        torch.manual_seed(1)
        with tiles_of(10):
            loss = model(**batch(2)).loss
            weight = model.layers[1].mlp.sublayer.down.weight
            (part,) = torch.autograd.grad(loss, weight, retain_graph=True)
            loss.backward(retain_graph=True)
            loss.backward()
        found.append({"part": part, **tpnorm.full_grads(model)})
    assert_same(*found)


@pytest.mark.ranks(2)
def test_interleaving():
    whole, model = llama(None), checkpointed(tp_group("group"), interleave=True)
    for rows in (1, 2):
        assert_same(step(model, batch(rows)), step(whole, batch(rows)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(tiled_step(model, batch(2)), step(whole, batch(2)))
    (said,) = [str(warning.message) for warning in caught if "tpnorm runs" in str(warning.message)]
    assert "without interleaving where checkpoint_layers runs a sublayer in tiles" in said


@pytest.mark.ranks(4)
@pytest.mark.parametrize("lora", [False, True])
def test_fsdp(lora):
    prepare = _with_lora if lora else lambda model: model
    config = {"residual_in_fp32": True}
    model = prepare(checkpointed(tp_group("mesh", dp=2), config=config))
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=grid(2)["dp"], mp_policy=MixedPrecisionPolicy())
    want = step(prepare(llama(None, config=config)), batch(3))
    assert_same(_trained(tiled_step(model, batch(3))), _trained(want))


@pytest.mark.ranks(2)
def test_ddp():
    model = DistributedDataParallel(checkpointed(None))
    for _ in range(2):
        assert_same(tiled_step(model, batch(2)), step(llama(None), batch(2)))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("compiled", "dropout"), [("the model", 0.0), ("each layer", 0.0), ("each layer", 0.1)]
)
def test_compiled(compiled, dropout):
    torch.compiler.reset()
    found = []
    for checkpoints in (False, True):
        model = llama(tp_group("group"), config={"residual_dropout": dropout})
        # The reference is eager, unless it has masks, which compiled code draws in another way.
        how = compiled if checkpoints or dropout else "eager"
        for layer in model.layers if how == "each layer" else ():
            layer.forward = tpnorm.compile_forward(layer, backend="aot_eager")
        if checkpoints:
            tpnorm.checkpoint_layers(model, offload=compiled == "each layer")
        if how == "the model":
            model = torch.compile(model, fullgraph=True, backend="aot_eager")
        found.append(tiled_step(model, batch(2)))
    assert_same(*found)


def test_tracing_it_with_dropout_is_refused():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="dropout, checkpoint_layers cannot be traced"):
        torch.compile(checkpointed(None), backend="eager")(**batch(2, kind="whole"))


class _Wrapped(Block):
    """It does something of its own before or after its blocks."""

    def __init__(self, group, how):
        super().__init__(group)
        self.how = how

    def forward(self, x, residual=None):
        if self.how == "scales x":
            return super().forward(2 * x, residual)
        if self.how == "returns its residual":
            out, h = super().forward(x, residual)
            return out + h, x if residual is None else residual
        if self.how == "gates":
            return self.mlp(*self.attention(x, residual, row_scale=torch.rand(2, device=DEVICE)))
        if self.how == "starts with the MLP":
            return self.attention(*self.mlp(x, residual))
        if self.how == "draws first":
            noise = torch.rand((), device=DEVICE)
            out, h = super().forward(x, residual)
            return out * noise, h
        if self.how == "catches errors":
            scale = 1.0
            with contextlib.suppress(Exception):
                scale = x.abs().mean()
            out, h = super().forward(x, residual)
            return out * scale, h
        if self.how == "checkpoints its attention":
            return self.mlp(*checkpoint(self.attention, x, residual, use_reentrant=False))
        if self.how == "checkpoints its MLP":
            return checkpoint(self.mlp, *self.attention(x, residual), use_reentrant=False)
        if self.how == "uses its first norm again":
            return self.attention.add_norm(*super().forward(x, residual))
        if self.how == "uses its first block again":
            return self.attention(*super().forward(x, residual))
        if self.how == "gives x to another block":
            return self.attention(x, residual)[0], self.mlp(x, residual)[0]
        if self.how == "logs x first, on one rank" and dist.get_rank() == 0:
            self.logged = x.detach().norm()
        if self.how == "logs x on one rank":
            out, h = self.attention(x, residual)
            self.logged = x.detach().norm() if dist.get_rank() == 0 else None
            return self.mlp(out, h)
        out, h = super().forward(x, residual)
        if self.how == "adds to its residual":
            return out, residual.add_(h)
        return (out * x, h) if self.how == "reads x at its end" else (out.tanh(), h)


class _Dropping(tpnorm.Sublayer):
    mixes_tokens = False

    def __init__(self, group):
        super().__init__()
        self.up = tpnorm.ColumnParallelLinear(32, 64, tp_group=group, device=DEVICE)
        self.down = tpnorm.RowParallelLinear(64, 32, tp_group=group, device=DEVICE)
        self.per_head = tpnorm.replicate(nn.LayerNorm(8, device=DEVICE), group)
        self.p = 0.0

    def linears(self):
        return self.up, self.down

    def inner(self, features, layout):
        heads = F.dropout(features.sin(), self.p, self.training).unflatten(-1, (-1, 8))
        return self.per_head(heads).flatten(-2)


def _own_sublayer(group):
    return tpnorm.PreNorm(tpnorm.AddRMSNorm(32, tp_group=group, device=DEVICE), _Dropping(group))


def _assert_twins_agree(plain, twin, **options):
    x, upstream = randn(2, 12, 2, 32)
    if dist.is_initialized():
        x, upstream = own(x), own(upstream)
    with tiles_of(8):
        for _ in range(2):
            results = (run(stack, x, upstream, **options) for stack in (twin, plain))
            for got, want in zip(*results, strict=True):
                assert_same(got, want)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_users_blocks(by_keyword):
    twins = twin_stacks(lambda g: [Block(g), Block(g)], tp_group("mesh"), by_keyword=by_keyword)
    _assert_twins_agree(*twins, position_ids=torch.arange(12, device=DEVICE) % 5)


@pytest.mark.ranks(2)
def test_prenorms_and_interleaved_stacks_as_layers():
    def layers(group):
        first, second = Block(group), Block(group)
        stack = tpnorm.Interleaved(second.attention, Block(group).attention)
        return [first.attention, first.mlp, stack, _own_sublayer(group)]

    _assert_twins_agree(*twin_stacks(layers, tp_group("group")))


@pytest.mark.parametrize(
    "how",
    [
        "scales x",
        "returns its residual",
        "gates",
        "starts with the MLP",
        "reads x at its end",
        "saves more after its MLP",
        "draws first",
        "catches errors",
        "checkpoints its attention",
        "uses its first norm again",
        "uses its first block again",
        "gives x to another block",
    ],
)
def test_blocks_that_do_more_than_call_their_prenorms(how):
    _assert_twins_agree(*twin_stacks(lambda g: [_Wrapped(g, how) for _ in range(3)]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["logs x on one rank", "logs x first, on one rank"])
def test_a_block_that_reads_x_on_one_rank(how):
    twins = twin_stacks(lambda g: [_Wrapped(g, how) for _ in range(2)], tp_group("group"))
    _assert_twins_agree(*(stack.eval() for stack in twins))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.ranks(2)
def test_with_dropout_that_is_refused_on_all_ranks():
    how = "logs x first, on one rank"
    _, stack = twin_stacks(lambda g: [_Wrapped(g, how) for _ in range(2)], tp_group("group"))
    with pytest.raises(RuntimeError, match="needs all ranks to read"):
        stack(randn(12, 2, 32))


def test_an_mlp_inside_another_checkpoint_runs_whole():
    with pytest.warns(UserWarning, match="inside another checkpoint"):
        how = "checkpoints its MLP"
        _assert_twins_agree(*twin_stacks(lambda g: [_Wrapped(g, how) for _ in range(2)]))


def test_a_block_that_changes_its_input_in_place_is_refused():
    how = "adds to its residual"
    _, stack = twin_stacks(lambda g: [Block(g), _Wrapped(g, how)])
    with pytest.raises(RuntimeError, match="must not change x or the residual in place"):
        stack(randn(12, 2, 32))


def test_a_block_whose_first_prenorm_runs_in_tiles():
    def layers(group):
        blocks = [Block(group), Block(group)]
        for block in blocks:
            block.attention = Block(group).mlp
        return blocks

    _assert_twins_agree(*twin_stacks(layers))


@pytest.mark.parametrize("change", ["a shared norm", "a wrapped attention block"])
def test_a_changed_decoder_layer(change):
    found = []
    for build in (llama, checkpointed):
        model = build(None)
        layer = model.layers[1]
        if change == "a shared norm":
            layer.mlp.add_norm = layer.attention.add_norm
        else:
            layer.attention = _Doubling(layer.attention)
        found.append(tiled_step(model, batch(2)))
    assert_same(*found)


class _Doubling(nn.Sequential):
    def forward(self, x, residual, **options):
        return self[0](2 * x, residual, **options)


def test_eval_between_forward_and_backward():
    stack = Stack([Block(None), Block(None), _own_sublayer(None)])
    stack.layers[2].sublayer.p = 0.5
    tpnorm.checkpoint_layers(stack.layers)
    x, upstream = randn(12, 2, 32).requires_grad_(), randn(12, 2, 32)
    found = []
    for training in (True, False):
        torch.manual_seed(1)
        with tiles_of(8):
            out = stack.train()(x)
            stack.train(training)
            grads = torch.autograd.grad(out, [x, *stack.parameters()], upstream)
        found.append(dict(enumerate(grads)))
    assert_same(*found)
    assert not any(module.training for module in stack.modules())


def test_keyword_arguments_are_saved_like_the_others():
    block = Block(None)
    tpnorm.checkpoint_layers([block])
    x = randn(12, 2, 32)
    out, _ = block(x=x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tile_recomputes_with_the_random_numbers_that_it_drew():
    stack = Stack([_own_sublayer(None)]).double()
    stack.layers[0].sublayer.p = 0.5
    tpnorm.checkpoint_layers(stack.layers)

    def seeded(x):
        torch.manual_seed(1)
        return stack(x)

    with tiles_of(2):
        x = randn(6, 1, 32, dtype=torch.float64).requires_grad_()
        assert torch.autograd.gradcheck(seeded, x, fast_mode=True)


def test_modulation():
    plain, twin = twin_stacks(lambda g: [Block(g).mlp, Block(g).mlp])
    gate, scale, shift = randn(3, 2, 32)
    _assert_twins_agree(plain, twin, scale=scale, shift=shift)
    _assert_twins_agree(plain, twin, gate=gate)


@pytest.mark.parametrize("hooked", ["attention", "attention.add_norm", "mlp.sublayer.down"])
def test_a_hook_sees_its_true_input(hooked):
    seen = []
    for build in (llama, checkpointed):
        model = build(None)
        module = model.layers[1].get_submodule(hooked)
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        torch.manual_seed(1)
        with tiles_of(10), warnings.catch_warnings(record=True, action="always") as caught:
            model(**batch(2))
    assert_same(*seen)
    assert any("not in tiles" in str(warning.message) for warning in caught) == ("mlp" in hooked)


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.ranks(2)
def test_a_hook_on_one_ranks_mlp_is_refused_on_all():
    model = checkpointed(tp_group("group"))
    if dist.get_rank() == 0:
        model.layers[0].mlp.sublayer.down.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="only some ranks can tile"):
        tiled_step(model, batch(2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_hook_on_one_ranks_first_norm(dropout):
    config = {"residual_dropout": dropout}
    model = checkpointed(tp_group("group"), config=config)
    if dist.get_rank() == 0:
        model.layers[1].attention.add_norm.register_forward_hook(lambda *_: None)
    if not dropout:
        assert_same(tiled_step(model, batch(2)), step(llama(None, config=config), batch(2)))
    elif DEVICE != "cuda":  # where an assertion ends the process
        with pytest.raises(RuntimeError, match="needs all ranks to read"):
            tiled_step(model, batch(2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["group", "mesh"])
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_bfloat16_biases_and_norms_in_tiles(kind, sequence_parallel):
    options = {"dtype": torch.bfloat16, "sequence_parallel": sequence_parallel}
    options["config"] = {"norm_placement": "sandwich"}
    want = step(llama(tp_group(kind), **options), batch(2))
    assert_same(tiled_step(checkpointed(tp_group(kind), **options), batch(2)), want, 0.05)


def test_copies_exports_and_a_second_call(tmp_path):
    pytest.importorskip("safetensors")
    model, want = checkpointed(None), step(llama(None), batch(2))
    tpnorm.checkpoint_layers(model)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.layers[0].mlp.sublayer.down.weight)
    assert_same(tiled_step(twin, batch(2)), want)
    checkpointed(None, config={"qk_norm": False}).save_pretrained(tmp_path)


def test_refusals():
    with pytest.raises(TypeError, match="Llama or a list of modules, got Linear"):
        tpnorm.checkpoint_layers(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="offload"):
        tpnorm.checkpoint_layers([], offload="yes")
    with pytest.raises(ValueError, match="compile_forward before checkpoint_layers"):
        tpnorm.compile_forward(checkpointed(None).layers[0])
