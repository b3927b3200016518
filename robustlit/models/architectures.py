"""The built-in networks, for any input shape and number of classes.

Each is a flat sequence of plain layers, numbered or named as is customary, so that published weights load.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import ceil

from torch import nn

from robustlit.errors import InputError
from robustlit.models.layers import ResidualBlock
from robustlit.settings.model import Shape


def plain(
    shape: Shape,
    classes: int,
    *,
    convolutions: Sequence[tuple[int, int, int]],
    hidden: Sequence[int],
    norm: bool = False,
) -> nn.Sequential:
    """Convolutions, as (channels, kernel, stride) and padded by 1, then linear layers. ``norm`` is batch norm."""
    (channels, height, width), layers = shape, list[nn.Module]()
    for outputs, kernel, stride in convolutions:
        layers += [nn.Conv2d(channels, outputs, kernel, stride, 1), *[nn.BatchNorm2d(outputs)] * norm, nn.ReLU()]
        channels, height, width = outputs, *((side + 2 - kernel) // stride + 1 for side in (height, width))
        if min(height, width) < 1:
            size = f"{shape[1]}x{shape[2]}"
            raise InputError(f"this network needs images of at least 4x4 pixels, not {size}; try model.name=mlp")
    layers.append(nn.Flatten())
    for inputs, outputs in pairwise((channels * height * width, *hidden)):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], classes))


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
    window = (ceil(height / 4), ceil(width / 4))
    layers.update(avgpool=nn.AvgPool2d(window), flatten=nn.Flatten(), fc=nn.Linear(64, classes))
    network = nn.Sequential(layers)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


small_cnn = partial(plain, convolutions=((16, 4, 2), (32, 4, 2)), hidden=(100,))
cnn7 = partial(plain, convolutions=((64, 3, 1), (64, 3, 1), (128, 3, 2), *[(128, 3, 1)] * 2), hidden=(512,), norm=True)

ARCHITECTURES: dict[str, Callable[[Shape, int], nn.Sequential]] = {
    "small_cnn": small_cnn,
    "small_cnn_bn": partial(small_cnn, norm=True),
    "large_cnn": partial(plain, convolutions=((32, 3, 1), (32, 4, 2), (64, 3, 1), (64, 4, 2)), hidden=(512, 512)),
    "cnn7": cnn7,
    **{f"resnet{depth}": partial(resnet, depth=depth) for depth in (20, 32, 56, 110)},
    "mlp": partial(plain, convolutions=(), hidden=(256, 256)),
}
