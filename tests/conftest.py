import gc
import os
import socket
from pathlib import Path

import pytest
import torch
from torch import nn

import robustlit.commands.train  # noqa: F401

# As the command line does: looking for random generators among the libraries' objects would take a tenth of the time.
gc.freeze()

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


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb_home")
    # Bound but not listening: a server that is down.
    with socket.socket() as server, pytest.MonkeyPatch.context() as patch:
        server.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            patch.setenv(name, str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_X_DISABLE_STATS", "true")
        import wandb

        wandb.teardown()
        yield wandb
        wandb.teardown()
