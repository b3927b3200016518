"""The data sets that have names. One whose files come in a layout that ``data.path`` reads needs only an entry here."""

from typing import Literal, NamedTuple

DEFAULT_ROOT = "~/.cache/robustlit"


class Remote(NamedTuple):
    url: str
    checksum: str | None
    """``md5:...`` or ``sha256:...``. Only a zip may go without, since it checks each of its own members."""


class PublishedSet(NamedTuple):
    description: str
    folder: str | None = None
    """Where it lies under the root: the folder that its archive unpacks to. Without one, it ships in the package."""
    remotes: tuple[Remote, ...] = ()
    torchvision: str | None = None
    """The class that downloads and reads it, in place of ``remotes``, so that existing copies serve."""
    role: Literal["data", "shift", "corruptions", "perturbations"] = "data"
    """All of a shift is its test split. The last two are the config's groups whose ``source`` takes the name."""


def _zenodo(record: int, **md5: str) -> tuple[Remote, ...]:
    return tuple(Remote(f"{_ZENODO}/{record}/files/{name}.tar", f"md5:{md5[name]}") for name in md5)


def _one(url: str, checksum: str | None) -> tuple[Remote, ...]:
    return (Remote(url, checksum),)


_ZENODO = "https://zenodo.org/record"
_BERKELEY = "https://people.eecs.berkeley.edu/~hendrycks"
_CIFAR10_1 = "https://github.com/modestyachts/CIFAR-10.1/blob/master/datasets/cifar10.1_v6_{}.npy?raw=true"

CATALOGUE = {
    "digits": PublishedSet("5,000 MNIST digits, 28x28, 4,000 + 1,000; embedded"),
    "badges": PublishedSet("two-digit ID badges 00 to 59 made from those digits, 16x32; embedded"),
    "mnist": PublishedSet("handwritten digits, 28x28, 60,000 + 10,000", "MNIST", torchvision="MNIST"),
    "fashion_mnist": PublishedSet(
        "10 kinds of clothing, 28x28, 60,000 + 10,000", "FashionMNIST", torchvision="FashionMNIST"
    ),
    "cifar10": PublishedSet("10 kinds of object, 32x32, 50,000 + 10,000", "cifar-10-batches-py", torchvision="CIFAR10"),
    "cifar100": PublishedSet("100 kinds of object, 32x32, 50,000 + 10,000", "cifar-100-python", torchvision="CIFAR100"),
    "gtsrb": PublishedSet("43 German traffic signs, brought to 48x48", "gtsrb", torchvision="GTSRB"),
    "imagenet": PublishedSet("ImageNet-1k, as ROOT/imagenet/val/WNID/; no download", "imagenet"),
    "cifar10_1": PublishedSet(
        "a shift of CIFAR-10: 2,000 newly collected test images (v6)",
        "CIFAR-10.1",
        _one(_CIFAR10_1.format("data"), "sha256:2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6")
        + _one(_CIFAR10_1.format("labels"), "sha256:ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448"),
    ),
    "cinic10": PublishedSet(
        "a shift of CIFAR-10: ImageNet images at 32x32, without those from CIFAR-10 itself",
        "CINIC-10",
        _one(
            "https://datashare.ed.ac.uk/bitstream/handle/10283/3192/CINIC-10.tar.gz",
            "md5:6ee4d0c996905fe93221de577967a372",
        ),
    ),
    "imagenet_a": PublishedSet(
        "a shift of ImageNet: 7,500 naturally hard images of 200 classes",
        "imagenet-a",
        _one(f"{_BERKELEY}/imagenet-a.tar", "md5:c3e55429088dc681f30d81f4726b6595"),
        role="shift",
    ),
    "imagenet_r": PublishedSet(
        "a shift of ImageNet: 30,000 renditions of 200 classes",
        "imagenet-r",
        _one(f"{_BERKELEY}/imagenet-r.tar", "md5:a61312130a589d0ca1a8fca1f2bd3337"),
        role="shift",
    ),
    "imagenet_sketch": PublishedSet(
        "a shift of ImageNet: 50,889 sketches of all classes",
        "sketch",
        _one("https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip", None),
        role="shift",
    ),
    "mnist_c": PublishedSet(
        "MNIST's test set under 15 corruptions",
        "mnist_c",
        _one(
            f"{_ZENODO}/3239543/files/mnist_c.zip",
            "sha256:af9ee8c6a815870c7fdde5af84c7bf8db0bcfa1f41056db83871037fba70e493",
        ),
        role="corruptions",
    ),
    "cifar10_c": PublishedSet(
        "CIFAR-10's test set under 15 + 4 corruptions at 5 severities",
        "CIFAR-10-C",
        _one(
            f"{_ZENODO}/2535967/files/CIFAR-10-C.tar",
            "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
        ),
        role="corruptions",
    ),
    "cifar100_c": PublishedSet(
        "CIFAR-100's test set under 15 + 4 corruptions at 5 severities",
        "CIFAR-100-C",
        _one(f"{_ZENODO}/3555552/files/CIFAR-100-C.tar", "md5:11f0ed0f1191edbf9fa23466ae6021d3"),
        role="corruptions",
    ),
    "imagenet_c": PublishedSet(
        "ImageNet's validation set under 15 + 4 corruptions at 5 severities",
        "ImageNet-C",
        _zenodo(
            2235448,
            noise="e80562d7f6c3f8834afb1ecf27252745",
            blur="2d8e81fdd8e07fef67b9334fa635e45c",
            weather="33ffea4db4d93fe4a428c40a6ce0c25d",
            digital="89157860d7b10d5797849337ca2e5c03",
            extra="d492dfba5fc162d8ec2c3cd8ee672984",
        ),
        role="corruptions",
    ),
    "imagenet_p": PublishedSet(
        "ImageNet's validation set as short videos of small perturbations",
        "ImageNet-P",
        _zenodo(
            3565846,
            noise="619b37b5139ce764f77ce3bed3aee837",
            blur="869b2d2fb1604d1baa4316b5ecc9fdea",
            weather="a597ff6db8c6fb0dbcd6eb12ed620002",
            digital="8c1f73e4912812788e2fdb637cd55372",
        ),
        role="perturbations",
    ),
}


def sets_for(*roles: str) -> dict[str, str]:
    """The names of the sets in these roles, with their descriptions."""
    return {name: entry.description for name, entry in CATALOGUE.items() if entry.role in roles}


KNOWN_SETS = sets_for("data", "shift")
"""What `data.name` and `shifts.NAME.name` accept."""
