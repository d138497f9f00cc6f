"""`ckiree.torch.experts` against a loop over the experts, and inside transformers against its own."""

import copy
import os
import warnings

import pytest

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
F = torch.nn.functional

T, H, I, E, TOP = 19, 16, 8, 4, 2  # noqa: E741
# These compile kernels of their own, which on the CPU takes seconds.
thorough = pytest.mark.skipif("CKIREE_TEST_EFFORT" not in os.environ and not torch.cuda.is_available(), reason="slow")


def looped(index, x, up, down, weights):
    result = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, choices = torch.where(index.cpu() == expert)
        gate, factor = (x[tokens] @ up[expert]).chunk(2, 1)
        result = result.index_add(0, tokens, (F.silu(gate) * factor) @ down[expert] * weights[tokens, choices, None])
    return result


def operands(device, tokens=T):
    """The index, with dropped choices and an expert that none takes, then x, up, down and the weights."""
    index = torch.tensor([0, 1, 1, 3, E, -1])[torch.randint(6, (tokens, TOP))]
    floats = torch.randn(tokens, H), torch.randn(E, 2 * I, H).mT / 2, torch.randn(E, H, I).mT, torch.rand(tokens, TOP)
    return index.to(device), *(each.to(device) for each in floats)


def ours(index):
    return lambda x, up, down, weights: ckt.experts(x, up, down, index, weights)


def theirs(index):
    return lambda *floats: looped(index, *floats)


def test_the_result_and_its_gradients(device, agree):
    index, *floats = operands(device)
    found = agree(ours(index), theirs(index), *floats)
    assert [each.stride() for each in found[2:4]] == [each.stride() for each in floats[1:3]]


@thorough
def test_no_tokens_give_gradients_of_zero(device, agree):
    index, *floats = operands(device, tokens=0)
    agree(ours(index), theirs(index), *floats)


@thorough
def test_frozen_experts_and_leading_axes(device, agree):
    index, x, up, down, weights = operands(device, tokens=18)
    exact = [each.cpu().double() for each in (up, down, weights)]
    agree(
        lambda x: ckt.experts(x, up, down, index.view(3, 6, TOP), weights.view(3, 6, TOP)),
        lambda x: theirs(index)(x.flatten(0, 1), *exact).view(3, 6, H),
        x.view(3, 6, H),
    )


def test_autocast_keeps_the_gradients_wide(device, agree):
    index, *floats = operands(device)
    result, *gradients = agree(
        torch.autocast(device, torch.bfloat16)(ours(index)), theirs(index), *floats, tolerance=0.03
    )
    assert (result.dtype, {each.dtype for each in gradients}) == (torch.bfloat16, {torch.float32})


def test_one_graph_serves_every_token_count(device, agree):
    compiled = torch.compile(ckt.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (T, T + 2):
        index, *floats = operands(device, tokens)
        with torch.compiler.set_stance("default" if tokens == T else "fail_on_recompile"):
            agree(lambda x, up, down, weights: compiled(x, up, down, index, weights), theirs(index), *floats)


def test_the_operators_pass_pytorchs_checks(device):
    index, x, up, down, weights = operands(device)
    floats = [each.requires_grad_() for each in (x, up, down, weights)]
    arguments = (*floats[:3], index, weights, *[None] * 6, "swiglu", None, 7.0, 1.702, None)
    torch.library.opcheck(torch.ops.ckiree.experts_keeping, arguments, test_utils=("test_schema", "test_faketensor"))
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        ours(index)(*floats).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * T * TOP * H * 3 * I


def test_a_second_derivative_is_refused(device):
    index, *floats = operands(device)
    floats = [each.requires_grad_() for each in floats]
    dx, *_ = torch.autograd.grad(ours(index)(*floats).sum(), floats, create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_indices():
    index, *floats = operands("cuda")
    floats = [each.requires_grad_() for each in floats]

    def step():
        return torch.autograd.grad(ours(index)(*floats).sum(), floats)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    index.copy_(torch.randint(E, index.shape))
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


MODELS = {
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": I},
    "mixtral": {"num_local_experts": E},
    "gpt_oss": {"num_local_experts": E, "swiglu_limit": 1.5},
}


def models(kind, device, **changes):
    """A small random model on the stock loop, and the same on ours."""
    transformers = pytest.importorskip("transformers")
    import ckiree.transformers  # noqa: F401

    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, hidden_size=H, intermediate_size=I, num_hidden_layers=1, num_attention_heads=2, head_dim=8,
        num_key_value_heads=2, num_experts_per_tok=TOP, initializer_range=0.5, **MODELS[kind] | changes,
    )  # fmt: skip
    stock, fast = (
        transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), experts_implementation=name).to(device)
        for name in ("eager", "ckiree")
    )
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    fast.load_state_dict(stock.state_dict())
    return stock, fast


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_trains_and_generates_as_on_the_stock_loop(device, kind):
    (stock, fast), ids = models(kind, device), torch.randint(50, (1, T), device=device)

    def results(model):
        output = model(ids, labels=ids)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.logits, gradients, model.generate(ids, max_new_tokens=3, do_sample=False)

    expected = results(stock)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ckiree lacks")
        torch.testing.assert_close(results(fast), expected, rtol=1e-3, atol=1e-4)
        torch.compiler.reset()
        fast.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(results(fast), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_an_unknown_activation_is_left_to_transformers_with_a_warning():
    (stock, fast), ids = models("mixtral", "cpu", hidden_act="mish"), torch.randint(50, (2, 9))
    with pytest.warns(UserWarning, match="lacks the activation of MixtralExperts"):
        torch.testing.assert_close(fast(ids).logits, stock(ids).logits, rtol=1e-3, atol=1e-4)
    fast.bfloat16().model.layers[0].mlp.compile(backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="lacks the activation"):
        fast(ids)


def test_hidden_states_may_have_another_type_than_the_weights(device):
    stock, fast = (each.model.layers[0].mlp.experts for each in models("mixtral", device))
    index, x, *_, weights = operands(device)
    expected = stock(x, index := index.clamp(0, E - 1), weights).double()
    torch.testing.assert_close(fast(x.double(), index, weights), expected, rtol=1e-4, atol=1e-4)


def test_a_checkpoints_fp8_blocks_run_as_they_are(device):
    stock, fast = (each.model.layers[0].mlp.experts for each in models("qwen3_moe", device))
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.integrations.moe import use_experts_implementation

    kind = type("Quantised", (fp8.FP8Experts,), {})
    kind = use_experts_implementation(kind, experts_interface=fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    quantised = kind(fast.config, block_size=(4, 8)).to(device)
    for name in ("gate_up_proj", "down_proj"):
        exact, scale = getattr(stock, name).data, getattr(quantised, f"{name}_scale_inv").data.uniform_(0.5, 2)
        numbers = getattr(quantised, name).data.copy_(exact)
        exact.copy_(numbers.float() * scale.repeat_interleave(4, 1).repeat_interleave(8, 2))
    index, x, *_, weights = operands(device)
    routed = x, index.clamp(0, E - 1), weights
    torch.testing.assert_close(quantised(*routed), stock(*routed), rtol=1e-4, atol=1e-4)
