"""Files that hold code as well as weights: torch.export, TorchScript and pickled modules."""

import io
import warnings
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robustlit
from robustlit.models import build_network
from robustlit.settings.model import ModelSettings


class Usual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = nn.Conv2d(1, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.Linear(4, 3)
        self.grouped = nn.Conv2d(4, 4, (3, 1), padding=(2, 0), dilation=2, groups=2, bias=False)
        self.scale = torch.tensor([0.3])
        self.bn.running_mean.normal_()

    def forward(self, x):
        x = F.relu(self.bn(self.conv((x - 0.1) / self.scale)), inplace=True)
        y = self.grouped(x)
        y += x
        y = F.avg_pool2d(F.max_pool2d(y, 2), 3, 2, 1, count_include_pad=False).mean((2, 3), keepdim=True)
        return self.fc(F.dropout(y.view(y.size(0), -1), training=self.training))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 3)
        self.scale = torch.tensor([0.3])

    def forward(self, x):
        return self.fc(F.gelu(x * self.scale).view(x.size(0), 64).to(self.scale.device)) + torch.arange(3)


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 3)

    def forward(self, x):
        x = x - 0.5
        flat = x.flatten(1)
        x.relu_()
        return self.fc(flat)


class Folded(nn.Module):
    """Its reshapes have the batch size built in, and do not keep a row for each image."""

    def forward(self, x):
        return x.reshape(x.size(0) * 8, 8).mean(1).view(x.size(0), 8)


@pytest.fixture
def export(tmp_path):
    def export(network, batch=2, dynamic=None, dtype=torch.float32):
        program = torch.export.export(
            network, (torch.rand(batch, 1, 8, 8, dtype=dtype),), dynamic_shapes=dynamic and ({0: dynamic},)
        )
        torch.export.save(program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return export


@pytest.mark.parametrize(
    ("kind", "batch", "dynamic"),
    [
        (Usual, 1, None),
        (Usual, 2, torch.export.Dim.DYNAMIC),
        (Unusual, 1, None),
        (Unusual, 3, None),
        (Unusual, 2, torch.export.Dim.DYNAMIC),
        (Unusual, 4, torch.export.Dim("batch", min=3, max=5)),
        (Aliased, 2, None),
        (Folded, 1, None),
        (Folded, 2, None),
    ],
)
def test_an_exported_program_gives_the_same_logits_and_gradients_at_any_batch_size(kind, batch, dynamic, export, load):
    original = kind().eval()
    loaded = load(export(original, batch, dynamic), trust=True)
    network = loaded.network.train().eval()
    assert loaded.card.shape == (1, 8, 8)
    assert network.batch_sizes == range(1, 2**31) or kind not in (Usual, Aliased)
    for size in (1, 2, 7):
        images = torch.rand(size, 1, 8, 8, requires_grad=True)
        ours, theirs = network(images), original(images)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(z[:, 0].sum(), images) for z in (ours, theirs)))
    assert network.to("meta")(images.to("meta")).device.type == "meta"


@pytest.mark.parametrize(("name", "batch", "dtype"), [("resnet20", 1, torch.float32), ("mlp", 3, torch.float64)])
def test_an_exported_network_takes_whole_batches_and_is_certified_as_the_original(name, batch, dtype, export, load):
    torch.manual_seed(0)
    original, images = (
        build_network(ModelSettings(name=name), shape=(1, 8, 8), classes=3).eval(),
        torch.rand(8, 1, 8, 8),
    )
    network = load(export(original.to(dtype), batch, dtype=dtype), trust=True, mean=0.5).network
    assert network.body.batch_sizes == range(1, 2**31)
    torch.testing.assert_close(logits := network(images), original.float()(images - 0.5))
    options = {"model": {"mean": 0.5}, "threat": {"eps": 1e-6}, "certify": "ibp", "attack": "none"}
    ours, theirs = (
        robustlit.evaluate(one, (images, logits.argmax(1)), normalised=False, **options) for one in (network, original)
    )
    assert ours.metrics["clean/certified_accuracy"].value == theirs.metrics["clean/certified_accuracy"].value
    assert name != "mlp" or ours.metrics["clean/certified_accuracy"].value == 1


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm2d(1)])
def test_a_program_exported_in_training_mode_is_refused(layer, export, refusal):
    assert "training mode" in refusal(export(nn.Sequential(layer, nn.Flatten())), trust=True)


def test_an_exported_program_needs_trust_because_it_can_run_pickled_code(export, tmp_path, refusal):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Touch(), payload := io.BytesIO())
    with zipfile.ZipFile(export(nn.Flatten())) as plain, zipfile.ZipFile(tmp_path / "altered.pth", "w") as altered:
        for name in plain.namelist():
            altered.writestr(name, payload.getvalue() if "sample_inputs" in name else plain.read(name))
    message = refusal(tmp_path / "altered.pth")
    assert "is a torch.export program" in message
    assert "model.trust=true" in message
    assert not (tmp_path / "ran").exists()


def test_pickled_modules_need_trust(save, load, refusal, images):
    network = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 3))
    path = save(network)
    assert "holds a pickled torch.nn.modules.container.Sequential" in refusal(path)
    assert torch.equal(load(path, trust=True).network(images), network.eval()(images))
    path = save({"model": network, "ema": nn.Flatten()})
    assert "model.key=model or model.key=ema" in refusal(path, trust=True)
    assert torch.equal(load(path, trust=True, key="model").network(images), network(images))


def test_torchscript_needs_trust(net, tmp_path, load, refusal, images):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(net, images).save(tmp_path / "model.pt")
    assert "is a TorchScript program" in refusal(tmp_path / "model.pt")
    torch.testing.assert_close(load(tmp_path / "model.pt", trust=True).network(images), net(images))
