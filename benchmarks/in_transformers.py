"""Wall time of mixtures of experts in transformers, with its own expert layers and with ours.

python benchmarks/in_transformers.py train --model qwen3_moe --tokens 4096
python benchmarks/in_transformers.py generate --model mixtral --layers 4

The weights are random, in bf16. "train" times both passes of one layer's router and experts, and "generate" greedy
decoding at batch 1. Each row has milliseconds, and the first row's time over them.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import click
import torch
import transformers

import ckiree.transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"head_dim": 128},  # Qwen3-30B-A3B.
    "mixtral": {},  # Mixtral-8x7B.
    "gpt_oss": {"num_local_experts": 32},  # gpt-oss-20b.
}
_ROUNDS, _STEPS, _PROMPT, _NEW_TOKENS = 5, 10, 16, 32
Ways = dict[str, Callable[[], Any]]


def build(kind: str, layers: int) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **MODELS[kind])
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def training(kind: str, tokens: int) -> Ways:
    model = build(kind, 1)
    layer, config = model.model.layers[0].mlp, model.config
    x, dy = torch.randn(2, 1, tokens, config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    leaves, compiled = [x.requires_grad_(), *layer.parameters()], torch.compile(layer)

    def way(name: str, forward: Any) -> Callable[[], Any]:
        def steps() -> Any:
            config._experts_implementation = name
            for _ in range(_STEPS):
                result = forward(x)
                gradients = torch.autograd.grad(result[0] if isinstance(result, tuple) else result, leaves, dy)
            return gradients

        return steps

    names, forms = ("grouped_mm", ckiree.transformers.NAME), {"compiled": compiled, "eager": layer}
    ways = {f"{name}, {form}": way(name, forward) for name in names for form, forward in forms.items()}
    expected, *others = (each() for each in ways.values())
    for found in others:
        # A compiled router rounds less, so it sends a few tokens to other experts.
        assert all(torch.dist(*pair) < 0.25 * pair[0].norm() for pair in zip(expected, found)), "the gradients differ"
    return ways


def generating(kind: str, layers: int) -> Ways:
    model = build(kind, layers).eval()
    prompt, stock = (
        torch.randint(model.config.vocab_size, (1, _PROMPT), device=DEVICE),
        model.config._experts_implementation,
    )

    def way(name: str) -> Callable[[], Any]:
        def generate() -> Any:
            model.config._experts_implementation = name
            return model.generate(prompt, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)

        generate()
        return generate

    return {f"stock ({stock})": way(stock), ckiree.transformers.NAME: way(ckiree.transformers.NAME)}


def report(ways: Ways, repeats: int) -> None:
    """The ways take turns. Each call does its work so many times."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_ROUNDS):
        for name, way in ways.items():
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            way()
            torch.get_device_module(DEVICE).synchronize()
            times[name].append((time.perf_counter() - start) * 1e3 / repeats)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in medians.items():
        print(f"| {name} | {each:.2f} | {next(iter(medians.values())) / each:.2f} |", flush=True)


@click.command(help=__doc__)
@click.argument("job", type=click.Choice(["train", "generate"]))
@click.option("--model", type=click.Choice(list(MODELS)), default="qwen3_moe", show_default=True)
@click.option("--tokens", default=4096, show_default=True, help="Of a training step.")
@click.option("--layers", default=8, show_default=True, help="Of the model that generates.")
def main(job: str, model: str, tokens: int, layers: int) -> None:
    transformers.logging.set_verbosity_error()
    if job == "train":
        report(training(model, tokens), _STEPS)
    else:
        report(generating(model, layers), _NEW_TOKENS)


if __name__ == "__main__":
    main()
