import pytest


@pytest.fixture
def big_torch(torch):
    """PyTorch, for a test that takes gigabytes of the GPU, which parallel workers then get back."""
    yield torch
    torch.cuda.empty_cache()
