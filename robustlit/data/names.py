"""The class names of the published sets, in the order of their labels."""

from functools import cache
from pathlib import Path

ASSETS = Path(__file__).parent / "assets"

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FASHION_MNIST = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


@cache
def wnids(subset: str = "imagenet") -> tuple[str, ...]:
    """The sorted WordNet ids of ``imagenet`` (1,000), ``imagenet_a`` or ``imagenet_r`` (200 each)."""
    rows = (line.split() for line in (ASSETS / "wnids.txt").read_text(encoding="ascii").splitlines())
    return tuple(wnid for wnid, *subsets in rows if subset == "imagenet" or subset in subsets)


def are_wnids(names: tuple[str, ...]) -> bool:
    """Whether each name is one of ImageNet-1k's."""
    return set(names) <= set(wnids())
