import os
from pathlib import Path

import pytest
import torch
from torch import nn

REAL_DATA = Path(os.environ.get("ROBUSTLIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip(f"no real data at {REAL_DATA}; set ROBUSTLIT_TEST_DATA")
    return REAL_DATA


@pytest.fixture
def wong_kolter(real_data):
    """The published provably robust MNIST network."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    network.load_state_dict(torch.load(real_data / "wong-kolter-mnist.pth", map_location="cpu", weights_only=True))
    return network.eval()
