"""The forward and backward pass of a mixture-of-experts layer in bf16. The defaults are Qwen3-30B-A3B's sizes.

python examples/experts.py
python examples/experts.py --tokens 64 --hidden 32 --inner 16 --experts 8 --top 2
"""

import copy
import functools

import click
import comparing
import torch
from torch import Tensor, nn

import ckiree.torch as ckt
from ckiree.runtime.torch_internals import grouped_mm


class Experts(nn.Module):
    def __init__(self, tokens: int, hidden: int, inner: int, experts: int, top: int) -> None:
        super().__init__()
        # The input and the router's weights are parameters here, so that their gradients are computed and compared.
        self.x = nn.Parameter(torch.randn(tokens, hidden))
        weights, chosen = torch.randn(tokens, experts).topk(top)
        self.weights, self.chosen = nn.Parameter(weights.softmax(1)), nn.Buffer(chosen.int())
        self.up = nn.Parameter(torch.randn(experts, 2 * inner, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, inner) / inner**0.5)

    def forward(self) -> Tensor:
        experts, order = self.chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(1, len(self.up) + 1, device=order.device), out_int32=True)
        tokens, weights = order // self.chosen.shape[1], self.weights.flatten().gather(0, order)
        gate, up = grouped_mm(self.x.index_select(0, tokens), self.up.mT, ends).chunk(2, 1)
        rows = grouped_mm(nn.functional.silu(gate) * up * weights.unsqueeze(1), self.down.mT, ends)
        return torch.zeros_like(self.x).index_add_(0, tokens, rows)


class OurExperts(Experts):
    def forward(self) -> Tensor:
        return ckt.experts(self.x, self.up.mT, self.down.mT, self.chosen, self.weights)


@click.command(help=__doc__)
@click.option("--tokens", default=4096, show_default=True)
@click.option("--hidden", default=2048, show_default=True)
@click.option("--inner", default=768, show_default=True)
@click.option("--experts", default=128, show_default=True)
@click.option("--top", default=8, show_default=True)
def main(**sizes: int) -> None:
    models: dict[str, nn.Module] = {}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        for name, layer in {"stock": Experts, "ckiree": OurExperts}.items():
            torch.manual_seed(0)
            models[name] = layer(**sizes).bfloat16()
        target = torch.randn(sizes["tokens"], sizes["hidden"]).bfloat16()

    def loss(model: nn.Module) -> Tensor:
        return nn.functional.mse_loss(model().float(), target.float())

    def both_passes(model: nn.Module) -> Tensor:
        return torch.autograd.grad(model(), list(model.parameters()), target)[0]

    comparing.report_gradients(models, copy.deepcopy(models["stock"]).float(), loss)
    adam = functools.partial(torch.optim.Adam, lr=0.01 / sizes["hidden"] ** 0.5)
    comparing.report_losses({name: comparing.training_step(model, loss, adam) for name, model in models.items()})
    steps = {name: functools.partial(both_passes, model) for name, model in models.items()}
    comparing.report_times(steps, device.type == "cuda")


if __name__ == "__main__":
    main()
