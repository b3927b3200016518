import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import affine

from robustlit.corruptions import PERTURBATIONS, perturb
from robustlit.errors import InputError


def frames(image, name):
    sequence = perturb(torch.from_numpy(image) / 255, name, indices=torch.tensor([0]), seed=0)
    return (sequence[0, :, 0] * 255).round().numpy()


@pytest.mark.parametrize(("side", "unusual"), [(32, {"motion_blur": 21, "translate": 16}), (128, {"translate": 41})])
def test_sequences_have_the_published_lengths_and_keep_moving(pictures, side, unusual):
    for name in PERTURBATIONS:
        sequence = frames(pictures(1, 1, side, side), name)
        assert len(sequence) == unusual.get(name, 31)
        assert len(np.unique(sequence.reshape(len(sequence), -1), axis=0)) > len(sequence) / 2


@pytest.mark.parametrize(("name", "deviation"), [("gaussian_noise", 0.03), ("shot_noise", (0.4 / 300) ** 0.5)])
def test_noise_starts_clean_and_is_drawn_afresh(name, deviation):
    sequence = frames(np.full((1, 1, 128, 128), 102, np.uint8), name)
    assert (sequence[0] == 102).all()
    assert sequence[1:].var(axis=0, ddof=1).mean() ** 0.5 == pytest.approx(255 * deviation, rel=0.02)


@pytest.mark.parametrize(("name", "frame"), [("brightness", 15), ("rotate", 15), ("translate", 7), ("zoom_blur", 0)])
def test_sequences_pass_through_the_clean_image(pictures, name, frame):
    image = pictures(1, 1, 32, 30)
    assert np.array_equal(frames(image, name)[frame], image[0, 0])


@pytest.mark.parametrize(
    ("name", "frame", "change"),
    [
        ("rotate", 2, {"angle": -13}),
        ("translate", 40, {"translate": [20, 0]}),
        ("translate", 3, {"translate": [-17, 0]}),
        ("scale", 0, {"scale": 0.4}),
        ("scale", 30, {"scale": 1.15}),
    ],
)
def test_warps_are_torchvisions_on_a_mirrored_margin(pictures, name, frame, change):
    image = pictures(1, 1, 224, 224)
    larger = Image.fromarray(np.pad(image[0, 0], 16, mode="symmetric"))
    arguments = {"angle": 0, "translate": [0, 0], "scale": 1, "shear": 0} | change
    expected = np.asarray(affine(larger, **arguments, interpolation=InterpolationMode.BILINEAR))[16:-16, 16:-16]
    # The two may differ within half a pixel of where the picture turns black.
    assert (abs(frames(image, name)[frame] - expected) > 1).mean() < 0.001


def test_tilt_is_a_pinhole_view_of_a_turned_plane(pictures):
    image, angle, focus = pictures(1, 1, 32, 32), np.radians(0.75 * 15), 32 * 2**0.5
    turn = cv2.Rodrigues(np.array([angle, 0, 0]))[0] @ cv2.Rodrigues(np.array([0, -angle, 0]))[0]
    corners = np.float32([[0, 0], [31, 0], [0, 31], [31, 31]])
    points = np.c_[corners - 15.5, np.ones(4)] @ turn.T
    seen = np.float32(focus * points[:, :2] / (points[:, 2:] + focus) + 15.5)
    expected = cv2.warpPerspective(image[0, 0], cv2.getPerspectiveTransform(corners, seen), (32, 32))
    assert abs(frames(image, "tilt")[30] - expected)[4:-4, 4:-4].max() <= 2


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'rotate'"):
        perturb(torch.zeros(1, 1, 8, 8), "rotation", indices=torch.tensor([0]), seed=0)
