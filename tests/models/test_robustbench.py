"""`load_resnet` against RobustBench's own classes. These need torch and robustbench."""

import numpy as np
import pytest
import safetensors.numpy

from advjax import InputError, models
from tests.models.test_against_pytorch import (
    assert_same_logits,
    channels_first,
    images_of,
    scramble,
)

pytestmark = pytest.mark.slow
UNNORMALISED = {"mean": 0, "std": 1}
CIFAR10 = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
SWISH = {"activation": "swish", **CIFAR10}
NETWORKS = {
    "trades": (lambda zoo: zoo.WideResNet(16, 10, 2, sub_block1=True), UNNORMALISED),
    "no bias": (
        lambda zoo: zoo.WideResNet(10, 7, 1, bias_last=False),
        {"head": "linear", **UNNORMALISED},
    ),
    "Rice2020": (lambda zoo: zoo.Rice2020OverfittingNet(10, 3), {}),
    "Hendrycks2019": (lambda zoo: zoo.Hendrycks2019UsingNet(10, 2), {"mean": 0.5, "std": 0.5}),
    "Ding2020": (lambda zoo: zoo.Ding2020MMANet(10, 2), {"standardize": True}),
    "Pang2020": (lambda zoo: zoo.BoostingWideResNet(10, 2), {"head": "cosine"}),
    "Wong2020": (lambda zoo: zoo.Wong2020FastNet(), {"shortcut": "raw"}),
    "Rice2020 L2": (lambda zoo: zoo.Rice2020OverfittingNetL2(), {"shortcut": "activated"}),
    "deepmind wide": (lambda zoo: zoo.DMWideResNet(10, 16, 2, zoo.Swish), SWISH),
    "deepmind padded": (
        lambda zoo: zoo.DMWideResNet(10, 10, 2, zoo.Swish, padding=2),
        {"input_padding": 2, **SWISH},
    ),
    "deepmind 18": (lambda zoo: zoo.DMPreActResNet(10, 18, 0, zoo.Swish), SWISH),
    "deepmind 34": (lambda zoo: zoo.DMPreActResNet(100, 34), {"activation": "relu", **CIFAR10}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_logits_match_once_the_required_options_are_given(name, tmp_path):
    torch = pytest.importorskip("torch")
    build_network, options = NETWORKS[name]
    network = scramble(torch, build_network(pytest.importorskip("robustbench.model_zoo.cifar10")))
    arrays = {key: np.array(tensor.numpy()) for key, tensor in network.state_dict().items()}
    safetensors.numpy.save_file(arrays, path := tmp_path / "model")
    if options:
        with pytest.raises(InputError, match="weights do not show"):
            models.load_resnet(path)
    images = images_of(32 - 2 * options.get("input_padding", 0))
    expected = network(channels_first(torch, images))
    assert_same_logits(models.load_resnet(path, **options), images, expected)
