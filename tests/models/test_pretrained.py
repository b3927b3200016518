import os
import zipfile
from pathlib import PurePosixPath

import pytest
import torch
from PIL import Image
from torchvision import models, transforms

from robustlit.data import as_image_set, match_to_model
from robustlit.evaluation.given import preprocessing_of
from robustlit.models import load_model
from robustlit.settings.model import ModelSettings


def pixels(loaded, image):
    """What the model's description says to do to a clean image."""
    resize = transforms.Resize(loaded.resize, transforms.InterpolationMode(loaded.interpolation))
    return transforms.ToTensor()(transforms.CenterCrop(loaded.card.shape[1:])(resize(image)))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Put something where torch.hub looks before it downloads."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    return lambda weights, content: torch.save(content, tmp_path / "hub/checkpoints" / PurePosixPath(weights.url).name)


def test_timm_matches_its_own_pipeline_and_names_the_classes(real_data):
    timm = pytest.importorskip("timm")
    loaded = load_model("timm:resnet18", ModelSettings())
    assert loaded.source == "timm:resnet18.a1_in1k"
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    with zipfile.ZipFile(real_data / "imagenet-sample.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".JPEG"))[::20]
        photos = [Image.open(archive.open(name)).convert("RGB") for name in names]
    with torch.no_grad():
        logits = loaded.network(torch.stack([pixels(loaded, photo) for photo in photos]))
        torch.testing.assert_close(logits, theirs(torch.stack([transform(photo) for photo in photos])))
    predicted = [loaded.card.classes[index] for index in logits.argmax(dim=1)]
    assert sum(wnid == PurePosixPath(name).parent.name for wnid, name in zip(predicted, names, strict=True)) >= 6


def test_torchvision_matches_its_own_pipeline_and_says_which_weights_it_took(hub_cache):
    versions = models.MobileNet_V2_Weights
    theirs = models.mobilenet_v2()
    for layer in theirs.modules():
        layer.momentum = 1.0  # without real statistics, an untrained network's logits vanish
    theirs(torch.randn(2, 3, 64, 64))
    for weights in versions:
        hub_cache(weights, theirs.eval().state_dict())
    photo = transforms.ToPILImage()(torch.rand(3, 300, 260))

    default = load_model("torchvision:mobilenet_v2", ModelSettings())
    first = load_model("torchvision:mobilenet_v2/IMAGENET1K_V1", ModelSettings())
    assert (default.source, default.resize) == ("torchvision:mobilenet_v2/IMAGENET1K_V2", 232)
    assert "IMAGENET1K_V1" in default.notes[0]
    assert (first.resize, first.notes) == (256, ())
    assert (len(first.card.classes), first.card.classes[0], first.card.classes[-1]) == (1000, "n01440764", "n15075141")
    with torch.no_grad():
        for loaded, weights in ((default, versions.DEFAULT), (first, versions.IMAGENET1K_V1)):
            expected = theirs(weights.transforms()(photo)[None])
            assert expected.std() > 0.01
            torch.testing.assert_close(loaded.network(pixels(loaded, photo)[None]), expected, atol=1e-4, rtol=1e-4)


def test_cached_weights_are_not_unpickled_freely(hub_cache, tmp_path, refusal):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    hub_cache(models.SqueezeNet1_1_Weights.DEFAULT, Touch())
    assert "cannot download or load" in refusal("torchvision:squeezenet1_1")
    assert not (tmp_path / "ran").exists()
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("torchvision:resnet_50", "did you mean 'resnet50'"),
        ("torchvision:resnet50/V3", "IMAGENET1K_V1, IMAGENET1K_V2"),
        ("torchvision:fcn_resnet50", "has no classifier"),
        ("timm:resnet18.a1_in1kk", "did you mean 'resnet18.a1_in1k'"),
    ],
)
def test_unknown_names_are_refused_before_any_download(source, message, refusal):
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("mode", "share", "size"),
    [
        ("squash", 1.0, (32, 32)),
        ("squash", 0.9, (40, 31)),
        ("border", 1.0, (32, 32)),
        ("border", 0.875, (31, 40)),
        ("center", 1.15, (32, 32)),
        ("center", 0.9, (40, 31)),
        ("center", 0.875, (32, 32)),
    ],
)
def test_every_timm_crop_matches_timms_own_pixel_for_pixel(tmp_path, monkeypatch, mode, share, size):
    timm = pytest.importorskip("timm")
    body = timm.create_model("test_resnet")
    body.pretrained_cfg |= {"crop_mode": mode, "crop_pct": share, "input_size": (3, *size), "mean": (0.4, 0.5, 0.7)}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: body)
    inputs = timm.data.resolve_model_data_config(body)
    transform = timm.data.create_transform(**inputs, normalize=False)
    sizes = [(3, 50, 81), (3, 77, 38), (1, 20, 27), (3, 45, 45), (3, 33, 120)]
    photos = [transforms.ToPILImage()(torch.rand(shape)) for shape in sizes]
    (tmp_path / "a").mkdir()
    for number, photo in enumerate(photos):
        photo.save(tmp_path / "a" / f"{number}.png")

    to = preprocessing_of(load_model("timm:test_resnet"))
    wanted = torch.stack([transform(photo.convert("RGB")) for photo in photos]) / 255
    assert torch.equal(match_to_model(as_image_set(tmp_path), preprocessing=to).batch(slice(None)).images, wanted)
    # Arrays are resampled as floats, which Pillow rounds and clips between its two passes.
    array = match_to_model(as_image_set(([photos[0]], [0])), preprocessing=to).batch(slice(None)).images
    assert (array - wanted[:1]).abs().mean() < 1 / 255
