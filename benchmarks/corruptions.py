"""Our ImageNet-C generators against the imagecorruptions-imaug package: how fast, and how alike."""

import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import imagecorruptions
import numpy as np
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torch import Tensor
from torch.fx.experimental.optimization import fuse
from torchvision.transforms import functional as transforms

from benchmarks.harness import argument_parser, print_table, race
from robustlit.corruptions import FAMILIES, corrupt
from robustlit.corruptions.generate import GENERATORS

CORRUPTIONS = FAMILIES["imagenet_c"]
NETWORK = "resnet18.a1_in1k"


def imagenet_sample(data: Path, side: int = 224) -> tuple[Tensor, Tensor]:
    """Centre crops as (N, 3, side, side) bytes, and their ImageNet classes."""
    wnids = ImageNetInfo().label_names()
    with zipfile.ZipFile(data / "imagenet-sample.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".JPEG"))
        crops = [transforms.center_crop(Image.open(archive.open(name)).convert("RGB"), [224]) for name in names]
    images = torch.stack([transforms.pil_to_tensor(crop.resize((side, side))) for crop in crops])
    return images, torch.tensor([wnids.index(Path(name).parent.name) for name in names])


def ours(images: Tensor, name: str, severity: int, seed: int = 0, elastic: str = "imagecorruptions") -> Tensor:
    """With the peer's own elastic transform, so that like is compared with like."""
    return corrupt(images / 255, name, severity, indices=torch.arange(len(images)), seed=seed, elastic=elastic)


def peer(images: Tensor, name: str, severity: int, seed: int = 0) -> Tensor:
    np.random.seed([seed, severity, *name.encode()])
    results = []
    for image in images.permute(0, 2, 3, 1).contiguous().numpy():
        # These two have generators of their own.
        options = {"seed": np.random.randint(2**31)} if name in ("impulse_noise", "glass_blur") else {}
        results.append(imagecorruptions.corrupt(image, severity, name, **options))
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2) / 255


def all_versions(generate: Callable[..., Tensor], images: Tensor) -> None:
    for name, severities in CORRUPTIONS.items():
        for severity in severities:
            generate(images, name, severity)


def speed(data: Path) -> None:
    rows = []
    for side, count in ((224, 8), (32, 128)):
        images = imagenet_sample(data, side)[0][:count]
        seconds = race({who: partial(all_versions, work, images) for who, work in (("ours", ours), ("peer", peer))})
        mine, theirs = (1000 * seconds[who] / count for who in ("ours", "peer"))
        rows.append((f"{side} x {side}", count, f"{mine:.1f}", f"{theirs:.1f}", f"{theirs / mine:.1f}x"))
    header = ("Size", "Batch", "robustlit, ms", "imagecorruptions, ms", "Speed-up")
    print_table(f"All 75 versions of a colour image (torch threads: {torch.get_num_threads()})", header, rows)


@torch.inference_mode()
def against_a_forward_pass(data: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images = imagenet_sample(data)[0][: 128 if device.type == "cuda" else 8].to(device)
    network = timm.create_model("resnet50").eval().to(device)

    def finished(work: Callable[[], object]) -> None:
        work()
        torch.get_device_module(device).synchronize()

    works = {"ours": partial(all_versions, ours, images), "network": partial(network, images / 255)}
    seconds = race({who: partial(finished, work) for who, work in works.items()})
    mine, forward = 1000 * seconds["ours"] / 75 / len(images), 1000 * seconds["network"] / len(images)
    header = ("Device", "Batch", "Generating (mean of 75), ms", "ResNet-50 in float32, ms")
    print_table("One 224-pixel image, generated and classified", header, [(device.type, len(images), mine, forward)])


@cache
def _network() -> torch.nn.Module:
    return fuse(timm.create_model(NETWORK, pretrained=True).eval()).to(memory_format=torch.channels_last)


@torch.inference_mode()
def mistakes(images: Tensor, labels: Tensor) -> Tensor:
    inputs = transforms.normalize(images, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    inputs = inputs.to(memory_format=torch.channels_last)
    return torch.cat([_network()(part).argmax(1) for part in inputs.split(8)]) != labels


def compare_pixels(images: Tensor) -> None:
    rows = []
    for name, severities in CORRUPTIONS.items():
        if not GENERATORS["imagenet_c"][name].random:
            gaps = torch.cat([(ours(images, name, s) - peer(images, name, s)).abs() * 255 for s in severities])
            rows.append((name, float(gaps.mean()), round(float(gaps.max()))))
    title = f"Deterministic corruptions: grey levels from imagecorruptions, {len(images)} images, 5 severities"
    print_table(title, ("Corruption", "Mean", "Largest"), rows)


def image_errors(images: Tensor, labels: Tensor, repeats: int, generate: Callable[..., Tensor], name: str) -> Tensor:
    """Each image's error in percent, over severities and repeats."""
    runs = [mistakes(generate(images, name, s, seed), labels) for s in CORRUPTIONS[name] for seed in range(repeats)]
    return 100 * torch.stack(runs).float().mean(0)


def compare_errors(images: Tensor, labels: Tensor, repeats: int) -> None:
    error = partial(image_errors, images, labels, repeats)
    random = [name for name in CORRUPTIONS if GENERATORS["imagenet_c"][name].random]
    errors = {name: torch.stack([error(ours, name), error(peer, name)]) for name in random}
    errors["all nine"] = torch.stack(list(errors.values())).mean(0)
    published = error(partial(ours, elastic="published"), "elastic_transform")
    errors['elastic_transform with `elastic="published"`'] = torch.stack([published, errors["elastic_transform"][1]])
    rows = []
    for name, (mine, theirs) in errors.items():
        gaps = mine - theirs
        margin = 1.96 * gaps.std() / len(gaps) ** 0.5
        rows.append((name, f"{mine.mean():.1f}", f"{theirs.mean():.1f}", f"{gaps.mean():+.1f} ± {margin:.1f}"))
    title = f"Random corruptions: error of {NETWORK} in %, {len(images)} images, 5 severities, {repeats} draw(s) each"
    print_table(title, ("Corruption", "robustlit", "imagecorruptions", "Difference, 95% interval"), rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("section", nargs="?", choices=("speed", "fidelity"), help="default: both")
    parser.add_argument("--repeats", type=int, default=1, help="draws of each random corruption of an image")
    arguments = parser.parse_args()
    if arguments.section != "fidelity":
        speed(arguments.data)
        against_a_forward_pass(arguments.data)
    if arguments.section != "speed":
        images, labels = imagenet_sample(arguments.data)
        compare_pixels(images[::10])
        compare_errors(images, labels, arguments.repeats)


if __name__ == "__main__":
    main()
