"""What tiny models of transformers compute. Ranks read the results, and never import it."""

import resource
from contextlib import contextmanager

import torch
import torch.distributed as dist

import tpnorm
from tests import builders
from tests.parity import DEVICE, assert_same
from tpnorm.hf import files
from tpnorm.models.families import FAMILIES
from tpnorm.parallel.state import entries

SIZES = {"vocab_size": 37, "hidden_size": 48, "intermediate_size": 36, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
TINY = {
    "llama2": ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_theta": 99.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 3, "rope_theta": 50.0}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": (
        "qwen3",
        {"tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
}


def batch(vocabulary, device="cpu"):
    """Ids, and the rest of a batch in which one row is padded at each end."""
    ids = torch.randint(vocabulary, (2, 11), generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones_like(ids)
    mask[0, -3:] = mask[1, :2] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[1, 2] = -100  # padding would predict it
    return ids, {"labels": labels, "attention_mask": mask}


def record(peer, path):
    ids, rest = batch(peer.config.get_text_config().vocab_size)
    loss = peer(ids, **rest).loss
    loss.backward()
    grads = {
        name.replace("language_model.", ""): parameter.grad
        for name, parameter in peer.named_parameters()
        if parameter.grad is not None  # a vision tower has none
    }
    torch.save((peer(ids).logits.detach(), loss.detach(), grads), path)


def write_tiny(name, root):
    family, fields = TINY[name]
    peer = builders.peer(family, **SIZES, **fields)
    peer.save_pretrained(root / name, max_shard_size="30KB" if family == "qwen2" else "1GB")
    record(peer, root / f"{name}.pt")


def under_our_names(tensors, model):
    family = FAMILIES[model.config.model_type]
    parts = {entry.name: files.parts(entry, family, stacked=True) for entry in entries(model)}
    return {name: torch.cat([tensors[part] for part in parts[name]]) for name in parts}


def assert_matches_record(model, path, bound=1e-5):
    logits, loss, grads = torch.load(path, DEVICE, mmap=True)
    ids, rest = batch(model.config.vocab_size, DEVICE)
    with torch.no_grad():
        assert_same(model(ids).logits, logits, bound)
    got = model(ids, **rest).loss
    assert_same(got, loss, bound)
    got.backward()
    got = tpnorm.full_grads(model)
    if dist.is_initialized() and dist.get_rank():  # all ranks have the same, and it may be large
        return
    want = under_our_names(grads, model)
    assert sum(map(torch.numel, want.values())) == sum(map(torch.numel, grads.values()))
    assert_same(got, want, bound)


def assert_same_weights(model, other):
    got, want = tpnorm.full_state_dict(model), tpnorm.full_state_dict(other)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@contextmanager
def full_disk(room):
    """In the block, a write past `room` bytes of any file fails, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
