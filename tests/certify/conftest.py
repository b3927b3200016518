import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robustlit.models.layers import Normalize, ResidualBlock

SHAPE = (2, 8, 8)


class Functional(nn.Module):
    """Functional forms, in-place operations, a module used twice, and a sum of windows of different sizes."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.head = (
            nn.Conv2d(2, 3, 3, padding=1),
            nn.Conv2d(3, 3, 3, padding=1),
            nn.Linear(6, 4),
        )

    def forward(self, x):
        x -= 0.5
        x = F.relu(self.stem(2 * x), inplace=True)
        out = self.shared(self.shared(x).clamp(min=0))
        out += x
        out.relu_()
        out = torch.cat([out, 1 - out - x], dim=1)
        out = F.dropout(out, 0.3, self.training)
        return F.log_softmax(self.head(out.mean(dim=(2, 3)).view(out.size(0), -1)), dim=1)


def chain(*layers):
    features = nn.Sequential(*layers, nn.Flatten()).eval()(torch.zeros(2, *SHAPE)).shape[1]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 8), nn.ReLU(), nn.Linear(8, 4))


def normalize():
    return Normalize([0.4, 0.5], [0.2, 0.3])


NETWORKS = {
    "mlp": lambda: nn.Sequential(
        normalize(),
        nn.Flatten(),
        nn.Linear(128, 9),
        nn.BatchNorm1d(9),
        nn.ReLU(),
        nn.Linear(9, 7),
        nn.ReLU(),
        nn.Linear(7, 4),
    ),
    "plain": lambda: chain(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 4, 4, 2, 1), nn.ReLU()),
    "batch_norm": lambda: chain(
        *(normalize(), nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU()),
    ),
    "residual": lambda: chain(
        *(normalize(), nn.Conv2d(2, 3, 3, padding=1), nn.ReLU()),
        *(ResidualBlock(3, 3, stride=1), ResidualBlock(3, 4, stride=2), nn.AvgPool2d(2)),
    ),
    "geometry": lambda: chain(
        *(nn.Conv2d(2, 4, (2, 3), padding="same", groups=2), nn.Conv2d(4, 4, 2, padding=(1, 0), dilation=(2, 1))),
        *(nn.ReLU(inplace=True), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, (2, 1), 1, groups=4, bias=False)),
        *(nn.Conv2d(4, 3, 1, padding=1), nn.ReLU(), nn.Identity(), nn.Dropout()),
    ),
    "pooling": lambda: chain(
        *(nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        *(nn.Conv2d(3, 3, 2, padding=1), nn.AdaptiveMaxPool2d(4), nn.ReLU()),
        *(nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(3), nn.Conv2d(3, 5, 1), nn.ReLU()),
        nn.AdaptiveAvgPool2d(1),
    ),
    "functional": Functional,
}


def build(name):
    network = NETWORKS[name]()
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.weight.normal_()  # negative scales swap the ends of an interval
                module.bias.normal_(std=0.3)
                module.running_mean.normal_(std=0.3)
                module.running_var.uniform_(0.5, 2)
    return network.eval()


@pytest.fixture
def zoo():
    """Builds a small random network, by name, for (2, 8, 8) images and 4 classes."""
    return build


@pytest.fixture(params=NETWORKS)
def any_network(request):
    return build(request.param)


@pytest.fixture
def pictures():
    """Many of their pixels are 0 or 1, so that clipping matters."""
    return (torch.rand(3, *SHAPE) * 1.4 - 0.2).clamp(0, 1)


@pytest.fixture
def least_margins():
    """(N, K) margins reached by sampling and by PGD on each margin: no sound bound lies above them."""

    def search(network, images, reference, threat):
        count, classes = network(images.clone()).shape
        around = images.repeat_interleave(classes, dim=0).repeat(2, 1, 1, 1)
        winners = reference.repeat_interleave(classes).repeat(2)[:, None]
        losers = torch.arange(classes).repeat(2 * count)[:, None]
        points, least = around + threat.eps * torch.randn_like(around).sign(), torch.inf
        for step in range(8):
            points = threat.project(points.detach(), around=around).requires_grad_()
            logits = network(points.clone())
            margins = (logits.gather(1, winners) - logits.gather(1, losers))[:, 0]
            least = margins.detach().clamp(max=least)
            (slope,) = torch.autograd.grad(margins.sum(), points)
            length = slope.flatten(1).norm(dim=1).clamp_min(1e-20).view(-1, 1, 1, 1)
            points = points - 2 * threat.eps / (step + 1) * (slope.sign() if threat.norm == "linf" else slope / length)
        return least.view(2, count, classes).amin(dim=0)

    return search
