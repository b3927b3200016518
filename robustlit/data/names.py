"""What the published sets call their classes, in the order of their labels, and what people call splits."""

import re
from functools import cache
from pathlib import Path

ASSETS = Path(__file__).parent / "assets"

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval"),
}
CIFAR10: tuple[str, ...] = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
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


def split_named(word: str) -> str | None:
    """The split that a folder or a cell stands for, as in ``Test``, ``val``, ``seg_train`` or ``training_set``."""
    bare = re.sub(r"set|data|images?|imgs?|split|seg|[\s_-]", "", word.lower())
    return next((split for split, words in SPLIT_WORDS.items() if bare in words), None)
