import pytest
import torch

from xyzflow.models.networks.transformer import Size, Transformer


@pytest.fixture(scope="session")
def random_network():
    """A fresh network has zero gates and a zero output, which would make any comparison pass."""

    def build(grid, size=Size(16, 2, 2), classes=3, history_bias=False, step_embedding=False):  # noqa: B008
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = Transformer(size, grid, classes, history_bias, step_embedding)
            for parameter in network.parameters():
                if parameter.ndim == 2:
                    torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
        return network

    return build
