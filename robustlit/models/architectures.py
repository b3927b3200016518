"""The built-in networks, for any input shape and number of classes.

Each is a flat sequence of plain layers, numbered or named as is customary, so that published weights load.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import nn

from robustlit.errors import InputError
from robustlit.models.layers import ResidualBlock
from robustlit.settings.model import Shape


def small_cnn(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(32 * _quartered_area(shape), 100), nn.ReLU()),
        nn.Linear(100, classes),
    )


def small_cnn_bn(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(32 * _quartered_area(shape), 100), nn.BatchNorm1d(100), nn.ReLU()),
        nn.Linear(100, classes),
    )


def large_cnn(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 32, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2d(64, 64, 4, 2, 1), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(64 * _quartered_area(shape), 512), nn.ReLU()),
        *(nn.Linear(512, 512), nn.ReLU()),
        nn.Linear(512, classes),
    )


def cnn7(shape: Shape, classes: int) -> nn.Sequential:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for outputs, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (128, 1)):
        layers += [nn.Conv2d(channels, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        channels = outputs
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        *(nn.Linear(channels * _halved(height) * _halved(width), 512), nn.BatchNorm1d(512), nn.ReLU()),
        nn.Linear(512, classes),
    )


def resnet(shape: Shape, classes: int, *, depth: int) -> nn.Sequential:
    channels, height, width = shape
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(channels, 16, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(16), relu=nn.ReLU()
    )
    for stage, (inputs, outputs, stride) in enumerate(((16, 16, 1), (16, 32, 2), (32, 64, 2)), start=1):
        layers[f"layer{stage}"] = nn.Sequential(
            ResidualBlock(inputs, outputs, stride=stride),
            *(ResidualBlock(outputs, outputs, stride=1) for _ in range((depth - 2) // 6 - 1)),
        )
    # A fixed window, because verifiers cover plain pooling better than adaptive pooling.
    window = (_halved(_halved(height)), _halved(_halved(width)))
    layers.update(avgpool=nn.AvgPool2d(window), flatten=nn.Flatten(), fc=nn.Linear(64, classes))
    network = nn.Sequential(layers)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


def mlp(shape: Shape, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(shape[0] * shape[1] * shape[2], 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU()),
        nn.Linear(256, classes),
    )


ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Sequential]] = {
    "small_cnn": small_cnn,
    "small_cnn_bn": small_cnn_bn,
    "large_cnn": large_cnn,
    "cnn7": cnn7,
    **{f"resnet{depth}": partial(resnet, depth=depth) for depth in (20, 32, 56, 110)},
    "mlp": mlp,
}


def _halved(side: int) -> int:
    """The side after a padded 3x3 convolution of stride 2."""
    return (side + 1) // 2


def _quartered_area(shape: Shape) -> int:
    """The area after two padded 4x4 convolutions of stride 2."""
    _, height, width = shape
    if min(height, width) < 4:
        raise InputError(f"this network needs images of at least 4x4 pixels, not {height}x{width}; try model.name=mlp")
    return (height // 4) * (width // 4)
