import pytest
import torch
from transformers import ResNetConfig, ResNetModel

from xyzflow.models.fast.convolution import SpaceToDepth, fold_batch_norms


@pytest.mark.parametrize("sides", [(16, 16), (15, 18)])
@pytest.mark.parametrize("kind", ["basic", "bottleneck"])
def test_a_rewritten_resnet_has_the_same_features_and_gradient(kind, sides):
    torch.manual_seed(0)
    resnet = ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], layer_type=kind))
    images = torch.randn(3, 3, *sides, requires_grad=True)
    resnet(3 * images + 1)  # gives the norms statistics

    def outcome():
        features = resnet(images).last_hidden_state
        return features, torch.autograd.grad(features.square().sum(), images)

    resnet.eval()
    plain = outcome()
    fold_batch_norms(resnet)
    resnet.embedder.embedder.convolution = SpaceToDepth(resnet.embedder.embedder.convolution)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in resnet.modules())
    torch.testing.assert_close(outcome(), plain, atol=1e-3, rtol=1e-4)
