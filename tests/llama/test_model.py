"""Llama against transformers, and on several ranks against one."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import tpnorm
from tests.ops.accuracy import needs_triton
from tests.ops.paths import kernels_only
from tests.parity import DEVICE, KINDS, assert_same, randomise, tp_group, twins

SIZES = {"vocab_size": 33, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}


def _llama(group=None, options=None, **fields):
    config = tpnorm.LlamaConfig(**{**SIZES, **fields})
    return tpnorm.Llama(config, tp_group=group, device=DEVICE, **(options or {}))


def _ids(*shape):
    return torch.randint(33, shape, device=DEVICE)


def _from_hugging_face(tensors):
    """Hugging Face's tensors under tpnorm's names."""
    ours = {"embedding.weight": ["embed_tokens.weight"], "norm.weight": ["norm.weight"]}
    ours["head.weight"] = ["lm_head.weight"]
    sources = {
        "attention.add_norm": ["input_layernorm"],
        "attention.sublayer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attention.sublayer.out": ["self_attn.o_proj"],
        "mlp.add_norm": ["post_attention_layernorm"],
        "mlp.sublayer.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.sublayer.down": ["mlp.down_proj"],
    }
    for layer, kind in [(i, kind) for i in range(2) for kind in ("weight", "bias")]:
        for name, parts in sources.items():
            ours[f"layers.{layer}.{name}.{kind}"] = [f"layers.{layer}.{p}.{kind}" for p in parts]
    tensors = {name.removeprefix("model."): value for name, value in tensors.items()}
    return {k: torch.cat([tensors[p] for p in v]) for k, v in ours.items() if v[0] in tensors}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True, "pad_token_id": 3, "rope_parameters": LLAMA3},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
        {"rms_norm_eps": 0.1, "rope_parameters": LINEAR},
    ],
)
def test_matches_transformers(fields):
    transformers = pytest.importorskip("transformers")
    fields = {**fields, "num_attention_heads": 4, "num_key_value_heads": 2}
    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | fields)).to(DEVICE)
    randomise(peer)
    model = _llama(**fields)
    tpnorm.load_full_state_dict(model, _from_hugging_face(dict(peer.named_parameters())))
    ids, mask = _ids(2, 9), torch.ones(2, 9, dtype=torch.long, device=DEVICE)
    assert_same(model(ids).logits, peer(ids).logits)
    mask[0, -3:] = 0
    mask[1, 2] = 0  # padding at the end alone would be hidden by the causal mask
    batch = {"labels": ids.masked_fill(mask == 0, -100), "attention_mask": mask}
    got, want = model(ids, **batch), peer(ids, **batch)
    assert got.logits is None
    assert_same(got.loss, want.loss)
    (got.loss + want.loss).backward()
    grads = _from_hugging_face({name: p.grad for name, p in peer.named_parameters()})
    assert_same(tpnorm.full_grads(model), grads)


def test_config_has_the_defaults_of_transformers():
    peer = pytest.importorskip("transformers").LlamaConfig().to_dict()
    peer |= peer.pop("rope_parameters")
    ours = dataclasses.asdict(tpnorm.LlamaConfig())
    shared = ours.keys() & peer.keys()
    assert len(shared) >= 20
    assert {key: ours[key] for key in shared} == {key: peer[key] for key in shared}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind"), [*itertools.product([1, 2, 3], KINDS), (4, "mesh"), (8, "group")]
)
def test_any_batch_and_length_on_any_number_of_ranks(world, kind):
    heads = {"num_key_value_heads": 3 if world == 3 else 4}
    for shape, tied, options in [
        ((3, 13), True, {}),
        ((1, 2), False, {"seq_dim": 1}),
        ((2, 5), False, {"sequence_parallel": False}),
    ]:
        fields = {"tie_word_embeddings": tied, "residual_dropout": 0.1, **heads}
        models = twins(lambda g, o=options, f=fields: _llama(g, g and o, **f), tp_group(kind))
        ids, labels, positions = _ids(3, *shape)
        batch = {"attention_mask": labels > 3, "position_ids": positions.cumsum(1) % 100}
        upstream, results = torch.randn(*shape, 33, device=DEVICE) / 100, []
        for model in models:
            torch.manual_seed(1)
            loss, logits = model(ids, labels=labels).loss, model(ids, **batch).logits
            (loss + (logits * upstream).sum()).backward()
            results.append((loss, logits, tpnorm.full_grads(model)))
        for want, got in zip(*results, strict=True):
            assert_same(got, want)
        assert ("head.weight" in results[1][2]) != tied


def test_residual_dropout_drops_each_sublayer_and_not_the_embeddings():
    model, undropped, ids = _llama(residual_dropout=1.0), _llama(), _ids(2, 5)
    weights = randomise(model)
    tpnorm.load_full_state_dict(undropped, weights)
    y = F.rms_norm(weights["embedding.weight"][ids], (48,), weights["norm.weight"], eps=1e-6)
    assert_same(model(ids).logits, F.linear(y, weights["head.weight"]))
    assert_same(model.eval()(ids).logits, undropped(ids).logits)


@pytest.mark.ranks(2)
def test_packed_documents_do_not_see_each_other():
    model, ids = _llama(tp_group("group")), _ids(1, 7)
    randomise(model)
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2]], device=DEVICE)).logits
    assert_same(packed, torch.cat([model(ids[:, :4]).logits, model(ids[:, 4:]).logits], 1))


@pytest.mark.ranks(2)
def test_micro_batches_with_1_and_9_targets_add_up_to_one_batch():
    whole, sharded = twins(_llama, tp_group("group"))
    ids, labels = _ids(2, 2, 10)
    labels[0, 2:] = -100
    want = whole(ids, labels=labels).loss
    got = sum(sharded(ids[[i]], labels=labels[[i]], num_items_in_batch=10).loss for i in range(2))
    (got + want).backward()
    assert_same(got, want)
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
def test_micro_batches_without_any_target_have_a_loss_of_zero():
    model, ids = _llama(tp_group("group")), _ids(1, 4)
    for count in (0, torch.tensor(0, device=DEVICE)):
        loss = model(ids, labels=torch.full_like(ids, -100), num_items_in_batch=count).loss
        loss.backward()
        assert loss == 0 and not any(grad.any() for grad in tpnorm.full_grads(model).values())


@needs_triton
@pytest.mark.ranks(2, interpret=True)
@pytest.mark.slow
def test_the_kernels_run_on_every_rank():
    fields = {"num_attention_heads": 4, "num_key_value_heads": 2, "residual_dropout": 0.1}
    whole, sharded = twins(
        lambda g: _llama(g, {"backend": "triton" if g else "torch"}, **fields), tp_group("group")
    )
    ids = _ids(2, 5)
    torch.manual_seed(1)
    whole(ids, labels=ids).loss.backward()
    torch.manual_seed(1)
    with kernels_only() as launched:
        sharded(ids, labels=ids).loss.backward()
    assert launched == {
        "norm_forward",
        "norm_backward",
        "gated_forward",
        "gated_backward",
        "rotary",
        "logit_stats",
        "logit_grad",
    }
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
def test_bad_arguments():
    with pytest.raises(ValueError, match=r"num_attention_heads=1 .* each rank needs a query head"):
        _llama(tp_group("group"), num_attention_heads=1, num_key_value_heads=1)
    for field in ({"attention_dropout": 0.1}, {"hidden_act": "relu"}, {"vocab_size": 0}):
        with pytest.raises(ValueError, match=next(iter(field))):
            _llama(**field)
    model, ids = _llama(tp_group("group")), _ids(2, 4)
    for given, labels, message in [
        (ids + 33, None, "input_ids must be from 0 to 32"),
        (ids[0], None, r"input_ids must be \[batch, length\]"),
        (ids, ids - 40, "labels must be from 0 to 32 or -100"),
        (ids, ids[:1], "labels must have the shape"),
        (ids.to("meta"), None, "input_ids is on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(given, labels=labels)
    with pytest.raises(ValueError, match="num_items_in_batch must be one number"):
        model(ids, labels=ids, num_items_in_batch=ids[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tied", [False, True])
def test_main_grad_for_the_vocabulary(tied):
    whole, sharded = twins(lambda group: _llama(group, tie_word_embeddings=tied), tp_group("group"))
    ids = _ids(2, 6)
    sharded.use_main_grad_for_vocabulary()
    with pytest.raises(ValueError, match=r"needs weight\.main_grad"):
        sharded(ids, labels=ids)

    tables = [layer.weight for layer in (sharded.embedding, sharded.head) if layer is not None]
    for weight in tables:
        weight.main_grad = torch.zeros_like(weight)
    for model in (whole, sharded):
        model(ids, labels=ids).loss.backward()
    assert all(weight.grad is None for weight in tables)
    got = tpnorm.full_grads(sharded)
    for name, want in tpnorm.full_grads(whole).items():
        assert_same(got[name], want)
    with pytest.raises(ValueError, match="not a mesh"):
        _llama(tp_group("mesh")).use_main_grad_for_vocabulary()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("vocab_size", [33, 1])  # with one token, a rank has no rows
def test_a_bfloat16_vocabulary_takes_a_float32_main_grad(vocab_size):
    model = _llama(tp_group("group"), {"dtype": torch.bfloat16}, vocab_size=vocab_size)
    ids, upstream = _ids(2, 6) % vocab_size, torch.randn(2, 6, vocab_size, device=DEVICE)
    want = model(ids).logits
    want.backward(upstream)
    tables = {layer.weight: layer.weight.grad for layer in (model.embedding, model.head)}
    model.use_main_grad_for_vocabulary()
    for weight in tables:
        weight.grad, weight.main_grad = None, torch.zeros_like(weight, dtype=torch.float32)
    got = model(ids).logits
    got.backward(upstream)
    assert torch.equal(got, want)
    table = model.embedding.weight
    assert_same(table.main_grad, tables[table].float(), 0.02)  # bfloat16 rounds each sum
