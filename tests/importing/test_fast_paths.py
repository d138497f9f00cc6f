"""What the CPU does only for a model: Winograd's method, cheap exponentials and quantised layers."""

from dataclasses import replace

import numpy as np
import pytest

from ckiree.importing import model_of
from ckiree.lowering.module import driver
from ckiree.lowering.schedules.cpu.transforms import transform_of
from ckiree.lowering.targets import find_target
from ckiree.runtime.kernel import Kernel
from tests.lowering.running import schedule_names

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def compiled(model, x, dynamic=None, cores=1):
    """For the same vectors on any host, since plans depend on those."""
    host, program = find_target("cpu"), torch.export.export(model, (x,), dynamic_shapes=dynamic and ((dynamic,),))
    planned = replace(host, cores=cores, vector_bytes=min(host.vector_bytes, 32), cache_bytes=512 << 10)
    return Kernel.from_bytes(driver.lower(model_of(program), planned).compiled(host))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("outputs", [1, 2, 3, 4])
def test_transforms_convolve(outputs, stride):
    for taps in range(1, 12):
        transform, random = transform_of(outputs, taps, stride), np.random.default_rng(taps)
        pixels, weights = random.standard_normal((outputs - 1) * stride + taps), random.standard_normal(taps)
        found = transform.results @ ((transform.weights @ weights) * (transform.inputs @ pixels))
        np.testing.assert_allclose(found, np.correlate(pixels, weights)[::stride], atol=1e-12)


LAYERS = {
    "groups and edges": (lambda: nn.Conv2d(3 * 36, 3 * 44, 3, padding=1, groups=3), (2, 108, 13, 18), 3),
    "deep": (lambda: nn.Conv2d(150, 100, 3, padding=(0, 2)), (1, 150, 29, 9), 2),
    "strided": (lambda: nn.Conv2d(128, 128, 3, 2, 1), (2, 128, 47, 48), 1),
    "one axis": (lambda: nn.Conv2d(64, 72, (1, 7), (2, 1), (0, 3)), (2, 64, 9, 31), 1),
    "volume": (lambda: nn.Conv3d(48, 48, 3, padding=1), (1, 48, 6, 9, 10), 1),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LAYERS)
def test_winograd(module, agree, name):
    layer, shape, cores = LAYERS[name]
    model, x = module(lambda conv, x: conv(x).relu(), layer()), torch.randn(shape)
    kernel = compiled(model, x, cores=cores)
    assert schedule_names(kernel) == ["CpuWinograd"]
    agree(kernel(x), model.double()(x.double()))


def test_winograd_keeps_special_values_local_at_any_size(module, agree):
    model, any_size = module(lambda conv, x: conv(x), nn.Conv2d(40, 32, 3, padding=1)), torch.export.Dim.DYNAMIC
    kernel = compiled(model, torch.randn(2, 40, 9, 9), {0: any_size, 2: any_size, 3: any_size}, cores=2)
    assert schedule_names(kernel) == ["CpuWinograd"]
    for shape in ((1, 40, 3, 2), (3, 40, 45, 71)):
        x = torch.randn(shape)
        agree(kernel(x), model.double()(x.double()))
    x[0, 7, 5, 6], x[1, 0, 44, 0], x[2, 39, 20, 70] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(kernel(x), model(x.double()), atol=3e-5)


def test_exponentials_over_their_whole_range(module):
    x = torch.cat([torch.linspace(-110, 110, 4001), torch.tensor([88.72, 88.73, np.inf, -np.inf, np.nan])])
    model = module(lambda x: (x.exp(), x.sigmoid()))
    for found, expected in zip(compiled(model, x)(x), model(x.double())):
        np.testing.assert_allclose(found, expected.float(), rtol=2e-6, atol=3e-38)


def test_a_computed_factor_meets_packed_weights(module, agree):
    model = module(lambda up, scale, x: F.silu(up(x * scale.weight)), nn.Linear(200, 1000), nn.Linear(200, 1))
    kernel = compiled(model, x := torch.randn(49, 200))
    assert schedule_names(kernel) == ["Vectors", "CpuGemm"]
    agree(kernel(x), model.double()(x.double()))
