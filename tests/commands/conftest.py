from types import SimpleNamespace

import numpy as np
import pytest

from robustlit.cli import main

RECIPE = """
data: {{path: {data}, batch_size: 16}}
model: small_cnn
method: {{name: crown_ibp, warmup: 0.3, kappa_end: 0.5}}
bounds: {{engine: native}}
threat: {{eps: 0.02}}
attack: {{steps: 5}}
trainer: {{max_epochs: 4, accelerator: cpu}}
checkpoints: {{count: 2, sample: 20}}
"""


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """Noisy 8x8 images whose class is the place of a bright bar, with an odd number to test on."""
    folder, random = tmp_path_factory.mktemp("bars"), np.random.default_rng(0)
    labels = random.integers(4, size=241)
    bar = np.arange(8)[None, :, None] // 2 == labels[:, None, None]
    images = (0.3 * random.random((241, 8, 8)) + 0.7 * random.random((241, 1, 1)) * bar).astype(np.float32)
    arrays = {"x_train": images[:180], "y_train": labels[:180], "x_test": images[180:], "y_test": labels[180:]}
    np.savez(data := folder / "bars.npz", **arrays)
    (recipe := folder / "bars.yaml").write_text(RECIPE.format(data=data))
    return SimpleNamespace(data=data, recipe=recipe, arrays=arrays)


@pytest.fixture(scope="session")
def trained(bars, tmp_path_factory):
    """A finished run, not to be changed."""
    out = tmp_path_factory.mktemp("trained")
    assert main(["train", str(bars.recipe), f"out={out}"]) == 0
    return out


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command line, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, error = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, error=error)

    return command
