"""A parallelized model under the calls and tools that the plain one takes."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.parallelize.compare import BOUND, assert_same_results, packed, pair, small, tiny_batch
from tests.parity import (
    DEVICE,
    KINDS,
    assert_replicated,
    assert_same,
    count,
    grid,
    recording,
    tp_group,
)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [*KINDS, "none"])
def test_batches_and_outputs(kind):
    plain, parallel = pair(small(attn_implementation="eager"), kind)
    assert inspect.signature(parallel.forward) == inspect.signature(plain.forward)
    batch = tiny_batch(DEVICE)
    embeddings = plain.get_input_embeddings()(batch["input_ids"]).detach()
    from_embeddings = {"inputs_embeds": embeddings, "labels": batch["labels"]}
    counted = batch | {"num_items_in_batch": torch.tensor(40), "shift_labels": batch["labels"]}
    for given in (packed(), tiny_batch(DEVICE, 1, 4), from_embeddings, counted):
        assert_same_results(parallel, plain, given)

    options = {"output_hidden_states": True, "output_attentions": True, "logits_to_keep": 2}
    results = []
    for model in (parallel, plain):
        model.zero_grad()
        out = model(batch["input_ids"], **options)
        last = model.model(batch["input_ids"][:1, :1]).last_hidden_state
        tensors = [out.logits, *out.hidden_states, *out.attentions, last, model.lm_head(last)]
        assert all(type(tensor) is torch.Tensor for tensor in tensors)
        sum(tensor.sin().sum() for tensor in tensors).backward()
        results.append(dict(enumerate(tensors)) | tpnorm.full_grads(model))
    assert_same(*results, BOUND)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_state_clipping_and_the_first_ranks_weights(kind):
    plain = small(tie_word_embeddings=True)
    parallel = copy.deepcopy(plain)
    parallel.model.norm.weight.data += dist.get_rank()
    parallel.lm_head.weight.data += dist.get_rank()
    before = torch.get_rng_state()
    assert tpnorm.parallelize(parallel, tp_group(kind)) is parallel
    assert torch.equal(torch.get_rng_state(), before)
    assert parallel.lm_head.weight is parallel.model.embed_tokens.weight
    assert_same(tpnorm.full_state_dict(parallel), plain.to(DEVICE).state_dict(), 0)

    assert_same_results(parallel, plain)
    norms = (
        tpnorm.clip_grad_norm_(parallel, 0.1),
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1),
    )
    assert_same(*norms)
    for model in (parallel, plain):
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert_same(tpnorm.full_state_dict(parallel), plain.state_dict(), BOUND)

    halved = {name: tensor / 2 for name, tensor in plain.state_dict().items()}
    parallel.zero_grad()
    twin = copy.deepcopy(parallel)
    for model in (twin, plain):
        model.load_state_dict(halved)
    assert_same_results(twin, plain)


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "dp"), [(2, 1), (4, 2)])
def test_fsdp2_with_checkpoints(world, dp):
    plain, parallel = pair(small("qwen3_moe", mlp_only_layers=[0]), dp=dp)
    tpnorm.checkpoint_layers(parallel)
    first = parallel.model.layers[0]
    parts = first.self_attn.k_proj, first.mlp.up_proj, first.input_layernorm, parallel.lm_head
    for unit in (*parts, *parallel.model.layers, parallel.model, parallel):
        fully_shard(unit, mesh=grid(dp)["dp"])
    for _ in range(2):
        assert_same_results(parallel, plain)
    assert_same(tpnorm.full_state_dict(parallel), plain.state_dict(), 0)


def _saved_shapes(model, batch):
    weights, saved = {tpnorm.to_local(p).data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        if type(tensor) is torch.Tensor and tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tuple(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**batch).loss
    del loss
    return list(saved.values())


@pytest.mark.ranks(2)
def test_what_is_saved_and_sent():
    _, model = pair(small(hidden_size=40, vocab_size=200))
    batch = tiny_batch(DEVICE, rows=2, length=9)
    shapes = _saved_shapes(model, batch)
    assert [s for s in shapes if s[-1:] == (40,)] == [(9, 40)] * 5  # each norm's input
    assert [s for s in shapes if s[-1:] in [(48,), (24,)]] == [(18, 48)] * 2  # gate and up
    assert [s for s in shapes if s[-1:] in [(200,), (100,)]] == [(18, 100)]
    with tpnorm.no_host_reads(), recording() as events:
        model(**batch)
    assert count(events, "allgather") == 2 * 2 + 2  # each sublayer, the head and the loss
    tpnorm.checkpoint_layers(model, offload=DEVICE == "cpu")
    assert not [s for s in _saved_shapes(model, batch) if s[-1:] == (48,)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["tpnorm", "offload", "reentrant", "transformers"])
def test_checkpoints(way):
    model = small("qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    plain, parallel = pair(model.train())
    if way in ("tpnorm", "offload"):
        tpnorm.checkpoint_layers(parallel, offload=way == "offload")
    else:
        parallel.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    batches = tiny_batch(DEVICE), tiny_batch(DEVICE, 2, 5)
    for model in (parallel, plain):  # two forwards of other shapes await their backward
        sum(model(**batch).loss for batch in batches).backward()
    assert_same(tpnorm.full_grads(parallel), tpnorm.full_grads(plain), BOUND)


@pytest.mark.ranks(2)
def test_dropout_and_sampling_on_ranks_with_other_seeds():
    plain, parallel = pair(small("phi3", resid_pdrop=0.3).train())
    assert_same_results(parallel, plain)  # the masks of one process
    _, parallel = pair(small(attention_dropout=0.5, attn_implementation="eager").train())
    ids = tiny_batch(DEVICE)["input_ids"]
    torch.manual_seed(dist.get_rank())
    kept = parallel(ids, output_attentions=True).attentions[0] != 0
    assert not torch.equal(*kept.chunk(2, dim=1))  # each rank's heads have their own masks
    torch.manual_seed(dist.get_rank())
    assert_replicated(parallel.eval().generate(ids, do_sample=True, max_new_tokens=4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "group"), ("gpt_oss", "mesh")])
def test_lora_on_experts_and_their_router(family, kind):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight", "router.weight"]
    models = []
    for model in pair(small(family), kind):
        torch.manual_seed(3)
        config = peft.LoraConfig(
            r=2, target_modules=["v_proj"], target_parameters=targets, init_lora_weights=False
        )
        models.append(peft.get_peft_model(model, config))
    plain, parallel = models
    assert_same_results(parallel, plain)
    merged = tpnorm.full_state_dict(parallel.merge_and_unload())
    assert_same(merged, plain.merge_and_unload().state_dict())


@pytest.mark.ranks(2)
def test_lora_in_bfloat16_with_dropout():
    peft = pytest.importorskip("peft")
    _, model = pair(small().bfloat16())
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    torch.manual_seed(dist.get_rank())
    model(**tiny_batch(DEVICE)).loss.backward()
    grads = [p.grad.to_local().flatten() for p in model.parameters() if p.requires_grad]
    assert all(grad.dtype is torch.float32 and grad.any() for grad in grads)
    assert_replicated(torch.cat(grads))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_no_rank_holds_the_whole_model_on_its_gpu():
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=8, vocab_size=8192, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    whole = sum(parameter.nbytes for parameter in model.parameters())
    _, warm = pair(small())  # cuBLAS takes its workspaces
    warm(**tiny_batch(DEVICE)).loss.backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tpnorm.parallelize(model, tp_group("mesh"))
    assert torch.cuda.max_memory_allocated() - before < 0.6 * whole
    assert model(**tiny_batch(DEVICE)).loss.isfinite()


@pytest.mark.ranks(2)
def test_logits_that_left_the_model_split_act_as_a_plain_tensor():
    plain, parallel = pair(small())
    want = plain(**tiny_batch(DEVICE)).logits.detach()
    for read in (
        lambda logits: logits.float()[:, 1:].softmax(-1),
        lambda logits: torch.tensor(logits.tolist(), device=DEVICE),
        lambda logits: torch.from_numpy(logits.cpu().numpy()).to(DEVICE),
        lambda logits: copy.deepcopy(logits),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: (logits[0].mul_(2), logits.add_(1))[1] * 3,
    ):
        assert_same(read(parallel(**tiny_batch(DEVICE)).logits.detach())[:], read(want.clone()))


@pytest.mark.ranks(2)
def test_autocast():
    plain, parallel = pair(small("qwen3_moe", mlp_only_layers=[0], num_experts_per_tok=4))
    with torch.autocast(DEVICE, torch.bfloat16):
        losses = [model(**tiny_batch(DEVICE)).loss for model in (parallel, plain)]
    sum(losses).backward()
    assert_same(tpnorm.full_grads(parallel), tpnorm.full_grads(plain), 0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "kind", "first"),
    [
        ("llama", "mesh", "parallelize"),
        ("deepseek_v3", "group", "parallelize"),
        ("phi3", "mesh", "peft"),
    ],
)
def test_lora(family, kind, first):
    peft = pytest.importorskip("peft")
    model = small(family, **({"first_k_dense_replace": 2} if family == "deepseek_v3" else {}))
    names = {n.rpartition(".")[2] for n, m in model.named_modules() if type(m) is torch.nn.Linear}

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(
            r=4, target_modules=[*names, "embed_tokens"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    plain, parallel = (
        pair(adapted(model), kind) if first == "peft" else map(adapted, pair(model, kind))
    )
    assert_same(tpnorm.full_state_dict(parallel), plain.state_dict(), 0)
    assert_same_results(parallel, plain)
    for model in (parallel, plain):
        torch.manual_seed(4)
        model.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
        )
        model.set_adapter("other")
    assert_same_results(parallel, plain)
    merged = [model.merge_and_unload(adapter_names=["default"]) for model in (parallel, plain)]
    assert_same(tpnorm.full_state_dict(merged[0]), merged[1].state_dict())
    assert_same_results(*[model.requires_grad_() for model in merged])
    with pytest.raises(ValueError, match="plain LoRA"):
        peft.get_peft_model(merged[0], peft.LoraConfig(target_modules=["o_proj"], use_dora=True))
