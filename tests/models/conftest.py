import pytest
import torch

from robustlit.errors import InputError
from robustlit.models import import_function, load_model
from robustlit.settings.model import ModelSettings

NETS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.bn = nn.BatchNorm2d(4)
        self.fc = nn.Linear(4 * 6 * 6, num_classes)

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).relu().flatten(1))

def same_net():
    return Net()

def wide():
    return Net(5)
"""


@pytest.fixture(scope="session")
def nets(tmp_path_factory):
    """The path of a user's file of networks for 1x8x8 images."""
    path = tmp_path_factory.mktemp("user") / "nets.py"
    path.write_text(NETS)
    return path


@pytest.fixture
def net(nets):
    """One of those networks, with batch-norm statistics that differ from a new one's."""
    network = import_function(f"{nets}:Net")()
    network(torch.rand(8, 1, 8, 8))
    return network.eval()


@pytest.fixture
def images():
    return torch.rand(5, 1, 8, 8)


@pytest.fixture
def save(tmp_path):
    def save(content, name="model.pth", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def load():
    return lambda source, **settings: load_model(source, ModelSettings(**settings), shape=(1, 8, 8))


@pytest.fixture
def refusal(load):
    """The one-line message with which a model is refused."""

    def refusal(source, **settings):
        with pytest.raises(InputError) as caught:
            load(source, **settings)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal
