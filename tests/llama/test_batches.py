"""Packed, padded and windowed batches through the whole model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tpnorm
from tests import builders
from tests.parity import DEVICE, assert_same, tp_group, twins

VOCABULARY = 31


def _llama(group=None, window=None, layers=2, **options):
    config = builders.config(
        num_hidden_layers=layers,
        vocab_size=VOCABULARY,
        intermediate_size=16,
        num_attention_heads=2,
        model_type="mistral",
        sliding_window=window,
        initializer_range=0.3,
    )
    return tpnorm.Llama(config, tp_group=group, device=DEVICE, **options)


def _results(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **tpnorm.full_grads(model)}


def _ids(*shape):
    return torch.randint(VOCABULARY, shape, device=DEVICE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_positions", [False, True])
@pytest.mark.parametrize(("window", "seq_dim"), [(None, 0), (4, 1)])
def test_the_flattening_collator_gives_the_documents_one_by_one(with_positions, window, seq_dim):
    transformers = pytest.importorskip("transformers")
    whole, sharded = twins(lambda g: _llama(g, window, seq_dim=seq_dim), tp_group("group"))
    documents = [_ids(1, length) for length in (7, 1, 9, 2)]  # an odd total, so the model pads
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_position_ids=with_positions
    )
    batch = collate([{"input_ids": ids[0].tolist()} for ids in documents])
    batch = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in batch.items()}
    alone = sum(whole(ids, labels=ids, num_items_in_batch=15).loss for ids in documents)
    assert_same(_results(sharded, sharded(**batch).loss), _results(whole, alone))


@pytest.mark.ranks(2)
def test_boundaries_count_along_several_rows():
    whole, sharded = twins(_llama, tp_group("group"))
    ids, boundaries = _ids(2, 5), torch.tensor([0, 2, 5, 9, 10], device=DEVICE)
    positions = torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]], device=DEVICE)
    want = whole(ids, position_ids=positions).logits
    assert_same(sharded(ids, cu_seq_lens_q=boundaries).logits, want)


@pytest.mark.parametrize("ends", [(39, 37), (40, 5), (9, 4)])
@pytest.mark.parametrize("padding_has_targets", [False, True])
def test_padding_on_the_right_is_as_in_transformers(tmp_path, ends, padding_has_targets):
    transformers = pytest.importorskip("transformers")
    model, ids = _llama(), _ids(2, 40)
    model.save_pretrained(tmp_path)
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    mask = torch.arange(40, device=DEVICE) < torch.tensor(ends, device=DEVICE)[:, None]
    labels = ids if padding_has_targets else ids.masked_fill(~mask, -100)
    want = peer(ids, attention_mask=mask, labels=labels)
    want.loss.backward()
    got = _results(model, model(ids, attention_mask=mask, labels=labels).loss)
    assert_same(got["loss"], want.loss)
    assert_same(got["embedding.weight"], peer.model.embed_tokens.weight.grad)
    assert_same(model(ids, attention_mask=mask).logits, want.logits)


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return out


@pytest.mark.parametrize("window", [None, 100])
def test_memory_is_linear_in_the_tokens(window):
    model, largest = _llama(window=window), []
    for length in (256, 2560):
        ids, index = _ids(1, length), torch.arange(length, device=DEVICE)
        options = {"position_ids": index % (length * 3 // 4), "attention_mask": index > 8}
        with _Largest() as mode:
            model(ids, labels=ids, **options).loss.backward()
        largest.append(mode.elements)
    assert largest[1] <= 11 * largest[0] and largest[1] < 2560**2 / 10


@pytest.mark.slow
@pytest.mark.parametrize("how", ["position_ids", "cu_seq_lens_q"])
def test_one_compilation_serves_every_packing(how):
    torch.compiler.reset()
    model, ids = _llama(window=6, layers=1), _ids(1, 12)
    counter = CompileCounterWithBackend("inductor" if how == "position_ids" else "aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    packings = [[12], [5, 7], [1, 2, 9], [3, 3, 3, 3], [2] * 6]
    for padding, lengths in enumerate(packings):
        given = torch.cat([torch.arange(length) for length in lengths])
        if how == "cu_seq_lens_q":
            given = torch.tensor([0, *lengths]).cumsum(0)
        options = {
            how: given.to(DEVICE),
            "attention_mask": torch.arange(12, device=DEVICE) >= padding,
        }
        if how == "cu_seq_lens_q":
            options["max_length_q"] = max(lengths)
        got = _results(model, compiled(ids, labels=ids, **options).loss)
        assert_same(got, _results(model, model(ids, labels=ids, **options).loss))
    # A vector of a second size makes torch compile once more, for all sizes.
    assert counter.frame_count == (1 if how == "position_ids" else 2)


@pytest.mark.ranks(2)
def test_the_models_own_padding_starts_no_document():
    whole, sharded = twins(_llama, tp_group("group"))
    batch = {"attention_mask": [[1, 1, 1, 1, 0]], "position_ids": [[0, 1, 2, 3, 0]]}
    batch |= {"cu_seq_lens_q": [0, 5], "input_ids": [[5, 6, 7, 8, 9]]}
    batch = {name: torch.tensor(value, device=DEVICE) for name, value in batch.items()}
    assert_same(sharded(**batch).logits, whole(**batch).logits)
