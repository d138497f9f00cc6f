import numpy as np
import pytest


@pytest.fixture
def module(torch):
    """Makes a module of `function(*layers, *inputs)`, whose batch norms have statistics that count."""

    class Module(torch.nn.Module):
        def __init__(self, function, *layers):
            super().__init__()
            self.function, self.layers = function, torch.nn.ModuleList(layers)
            self.eval().requires_grad_(False)
            for norm in (each for each in self.modules() if isinstance(each, torch.nn.BatchNorm2d)):
                for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
                    values.uniform_(0.5, 1.5)

        def forward(self, *inputs):
            return self.function(*self.layers, *inputs)

    torch.manual_seed(0)
    return Module


@pytest.fixture
def agree():
    """Compares results one by one. The tolerance is a share of each result's largest element."""

    def check(found, expected, tolerance=1e-5):
        found, expected = (each if isinstance(each, tuple | list) else [each] for each in (found, expected))
        for ours, right in zip(found, expected, strict=True):
            ours, right = (np.asarray(each.double().cpu() if hasattr(each, "cpu") else each) for each in (ours, right))
            assert ours.shape == right.shape
            np.testing.assert_allclose(ours, right, rtol=0, atol=tolerance * np.nanmax(abs(right.astype(float))))

    return check
