"""Reading folders of images, beside torchvision's ImageFolder with the same preprocessing and as many cores."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import argument_parser, print_table, race
from robustlit.data import as_image_set

BATCH = 100
SAMPLES = {
    "cifar10-jpeg-sample.zip": ("train", []),
    "imagenet-sample.zip": ("", [transforms.Resize(256), transforms.CenterCrop(224)]),
}


def ours(folder: Path) -> int:
    return sum(len(batch.images) for batch in as_image_set(folder).batches(BATCH))


def theirs(folder: Path, steps: list) -> int:
    dataset = ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor()]))
    cores = torch.get_num_threads()
    return sum(len(images) for images, _ in DataLoader(dataset, BATCH, num_workers=cores if cores > 1 else 0))


def main() -> None:
    data, rows = argument_parser(__doc__).parse_args().data, []
    for archive, (split, steps) in SAMPLES.items():
        with TemporaryDirectory() as scratch:
            shutil.unpack_archive(data / archive, scratch)
            folder = Path(scratch, split)
            seconds = race({"ours": partial(ours, folder), "theirs": partial(theirs, folder, steps)})
            count = len(as_image_set(folder))
        rows.append([archive, count, *(round(count / lap) for lap in seconds.values())])
    print_table("Images read in a second", ["Sample", "Images", "robustlit", "ImageFolder"], rows)


if __name__ == "__main__":
    main()
