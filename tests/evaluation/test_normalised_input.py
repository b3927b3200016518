"""A network that expects normalised images, against the same network wrapped by hand."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import robustlit
from robustlit.errors import InputError
from robustlit.models import Card, LoadedModel, Normalize
from robustlit.models.normalising import normalising
from robustlit.settings.model import Normalisation

STATED = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
normalize = transforms.Normalize(**STATED)
IMAGES = torch.randint(256, (24, 3, 4, 4), generator=torch.Generator().manual_seed(0)) / 255
SHIFTED = IMAGES.flip(3)


class Inside(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, images):
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in STATED.values())
        return self.body((images - mean) / std)


@pytest.fixture(scope="module")
def body():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def results(body, tmp_path_factory):
    labels = body(normalize(IMAGES)).argmax(1)

    def of(network, change=torch.clone, shift=torch.clone, **options):
        out, loader = tmp_path_factory.mktemp("run"), DataLoader(TensorDataset(change(IMAGES), labels), 5)
        measures = {"threat": {"eps": 0.01}, "certify": "crown", "attack": "fgsm"}
        robustlit.evaluate(
            network, loader, shifts={"flipped": (shift(SHIFTED), labels)}, out=out, **measures, **options
        )
        return [(out / "results" / f"{name}.csv").read_text() for name in ("clean", "flipped")]

    return of


@pytest.fixture(scope="module")
def by_hand(body, results):
    return results(Inside(body))


@pytest.mark.parametrize("change", [normalize, torch.clone])
@pytest.mark.parametrize("shift", [normalize, lambda x: np.moveaxis(normalize(x).numpy(), 1, 3), torch.clone])
def test_a_stated_normalisation_serves_either_kind_of_set(body, results, by_hand, change, shift):
    assert results(body, change, shift, model=STATED) == by_hand


@pytest.mark.parametrize("stated", [None, STATED])
@pytest.mark.parametrize("first", [Normalize(**STATED), normalize])
def test_a_network_that_normalises_is_not_normalised_twice(body, results, by_hand, first, stated):
    loaded = LoadedModel(nn.Sequential(first, body), Card(), "")
    assert results(loaded, normalize, model=stated) == by_hand


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_a_normalisation_inside_forward_is_seen(body, results, by_hand):
    assert results(Inside(body), normalize, model=STATED) == by_hand
    for hidden in (torch.compile(Inside(body), backend="aot_eager"), torch.jit.trace(Inside(body), IMAGES)):
        assert normalising(hidden, Normalisation(**STATED), (3, 4, 4)) is hidden


def test_bright_images_need_the_switch_and_a_shift_keeps_its_own_reading(body):
    bright, halves = (IMAGES * 127).round().add(128) / 255, {"mean": 0.5, "std": 0.5}
    labels = body(2 * bright - 1).argmax(1)
    with pytest.raises(InputError, match="normalised=True or False"):
        robustlit.evaluate(body, (2 * bright - 1, labels), model=halves)
    shifts = {"plain": (bright, labels), "alike": (2 * bright - 1, labels)}
    sets = robustlit.evaluate(body, (2 * bright - 1, labels), model=halves, normalised=True, shifts=shifts).sets
    assert len({details.digest for details in sets.values()}) == 1


def test_the_other_keys_describe_the_input_and_the_classes(body):
    small = transforms.Compose([transforms.Resize(6), transforms.CenterCrop(4), normalize])
    large = IMAGES.repeat_interleave(2, 2).repeat_interleave(2, 3)
    names = [["z", "y", "x"][label] for label in body(small(large)).argmax(1)]
    model = {**STATED, "classes": ["z", "y", "x"], "shape": (3, 4, 4), "resize": 6}
    assert robustlit.evaluate(body, (normalize(large), names), model=model).metrics["clean/accuracy"].value == 1


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        (nn.Identity(), {}, r"state it .* model=\{'mean'"),
        (nn.Identity(), {"normalised": True}, "True needs model="),
        (nn.Identity(), {"model": {"maen": 0.5}}, "did you mean 'model.mean'"),
        (nn.Identity(), {"model": {"name": "mlp"}}, "give it to load_model"),
        (nn.Identity(), {"model": STATED, "normalised": False}, "outside"),
        (Normalize([0.5], [0.5]), {"model": STATED}, "normalises by itself, with other values"),
    ],
)
def test_what_cannot_be_right_is_refused(body, first, options, message):
    with pytest.raises(InputError, match=message):
        robustlit.evaluate(nn.Sequential(first, body), (normalize(IMAGES), [0, 1, 2] * 8), **options)
