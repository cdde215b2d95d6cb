"""What eager code refuses or gets right, compiled code does not get wrong."""

from functools import partial

import pytest
import torch
import torch._functorch.config
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

import tpnorm
from tests.parity import DEVICE, assert_same, randn, saved_bytes, tp_group
from tpnorm.testing import assert_gradient_parity

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
on_cpu_only = pytest.mark.skipif(DEVICE == "cuda", reason="a device assertion ends the process")
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _two_masks(x):
    return [tpnorm.add_rms_norm(x, None, dropout_p=0.5)[1] for _ in range(2)]


def _assert_backward_uses_the_masks_of_forward(function):
    masks = []
    for _ in range(2):
        x = torch.ones(16, 32, device=DEVICE, requires_grad=True)
        first, second = function(x)
        (first + 4 * second).sum().backward()
        assert torch.equal(x.grad, first + 4 * second)
        masks += [first, second]
    assert len(torch.stack(masks).detach().unique(dim=0)) == 4


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("budget", [0, 0.01, 1])
@pytest.mark.slow
def test_no_memory_budget_draws_a_seed_again(compiler, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _assert_backward_uses_the_masks_of_forward(compiled(_two_masks, backend=compiler))


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs torch 2.13"
)
@pytest.mark.slow
def test_nor_does_the_budget_of_a_region():
    def function(x):
        with torch.autograd.graph.region_activation_memory_budget(0):
            return _two_masks(x)

    _assert_backward_uses_the_masks_of_forward(compiled(function))


@on_cpu_only
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.slow
def test_an_additive_attention_mask_is_refused(compiler):
    attention = compiled(tpnorm.ParallelAttention(8, 2), backend=compiler)
    x, mask = randn(3, 1, 8), torch.tensor([[1.0, 1.0, 0.0]])
    assert attention(x, attention_mask=mask).isfinite().all()
    with pytest.raises(RuntimeError, match="attention_mask must be 1 for tokens"):
        attention(x, attention_mask=(mask - 1) * 1e9)


@on_cpu_only
@pytest.mark.slow
def test_bad_ids_labels_and_counts_are_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = compiled(tpnorm.Llama(tpnorm.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)))
    ids, count = torch.tensor([[1, 2, 3]]), torch.tensor(2)
    for arguments, message in [
        ((ids - 2, ids, count), "input_ids has an id outside"),
        ((ids, ids + 5, count), "labels has an id outside"),
        ((ids, ids, -count), "num_items_in_batch must be at least 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model(arguments[0], labels=arguments[1], num_items_in_batch=arguments[2])


@torch.no_grad()
@pytest.mark.slow
def test_buffers_that_share_memory_are_refused():
    @partial(compiled, fullgraph=False)
    def function(x, memory, offset):
        tpnorm.add_rms_norm(x, x, out=memory[:4], residual_out=memory[offset : offset + 4])

    x, memory = randn(4, 8), randn(8, 8)
    function(x, memory, 4)
    assert_same(memory, torch.cat([tpnorm.rms_norm(2 * x), 2 * x]))
    for offset in (0, 2):
        with pytest.raises(ValueError, match="share memory"):
            function(x, memory, offset)


@pytest.mark.parametrize("op", [tpnorm.rms_norm, tpnorm.swiglu])
def test_tangents_are_refused(op):
    x, message = randn(2, 8), "forward-mode AD"
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: torch.func.jvp(op, (x,), (x,)), fullgraph=False)(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
        compiled(lambda x: op(forward_ad.make_dual(x, x)), fullgraph=False)(x)


@pytest.mark.ranks(2)
def test_ddp_over_the_tensor_parallel_ranks_is_refused():
    torch.compiler.reset()
    mlp = tpnorm.SwiGLUMLP(8, 16, tp_group=tp_group("group"), device=DEVICE)
    with pytest.raises(Exception, match=r"DDP takes ranks \[0, 1\] for replicas"):
        DistributedDataParallel(compiled(mlp))(randn(2, 8))


class _Collectives(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        group, ranks = self.group, 1 if self.group is None else self.group.size()
        x = tpnorm.gather_sequence(x.sin(), group, grad="slice").sin()
        x = tpnorm.reduce_from_group(tpnorm.copy_to_group(x, group) / ranks, group)
        x = tpnorm.gather_sequence(tpnorm.scatter_sequence(x.sin(), group), group, grad="sum")
        return tpnorm.reduce_scatter_sequence(x / ranks, group)


def _tiny_llama(group):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    options = {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    config = tpnorm.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes, **options)
    return tpnorm.Llama(config, tp_group=group, device=DEVICE)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_gradients_are_those_of_eager_code(compiler):
    """Two compiled models can agree on a gradient of zero, so the reference is not compiled."""

    def compiled_if_sharded(build):
        torch.compiler.reset()
        return lambda group: compiled(build(group), backend=compiler) if group else build(group)

    ids = torch.randint(8, (2, 4), device=DEVICE)
    assert_gradient_parity(compiled_if_sharded(_Collectives), randn(4, 8))
    calls = [{}, {"labels": ids, "num_items_in_batch": 5}]
    for kwargs in calls if compiler == "eager" else [{"labels": ids}]:
        assert_gradient_parity(compiled_if_sharded(_tiny_llama), ids, kwargs=kwargs)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_norm", [True, False])
def test_compiled_code_saves_no_more_than_eager_code(with_norm):
    torch.compiler.reset()
    place = {"tp_group": tp_group("group"), "device": DEVICE}
    block = tpnorm.SwiGLUMLP(64, 16, **place)
    if with_norm:
        block = tpnorm.PreNorm(tpnorm.AddRMSNorm(64, **place), block)
    totals = []
    for call in (block, compiled(block)):
        with saved_bytes(block) as sizes:
            call(randn(32, 2, 64).requires_grad_())
        totals.append(sum(sizes.values()))
    stand_in = block.add_norm.weight.nbytes if with_norm else 0  # a copy here, and a view there
    assert totals[1] <= totals[0] + stand_in
