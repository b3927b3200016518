"""ImageNet-P as it unpacks: a short video of each image under each perturbation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustlit.data.classes import match_classes
from robustlit.data.corrupted import files_in_classes, published_folders, subfolders
from robustlit.data.digests import Listing
from robustlit.data.geometry import Shape, with_channels
from robustlit.data.imageset import ImageSet, short_hash
from robustlit.data.matching import check_published_size
from robustlit.data.storage import Folder
from robustlit.errors import InputError
from robustlit.settings.catalogue import DEFAULT_ROOT

MAX_FRAMES = 256


@dataclass(frozen=True, eq=False)
class _VideoReader:
    folder: Folder
    names: tuple[str, ...]
    shape: Shape

    def __call__(self, indices: Tensor) -> Tensor:
        """The first frames."""
        return torch.stack([self.frames(index)[0] for index in indices.tolist()])

    def frames(self, index: int) -> Tensor:
        import cv2

        path = self.folder.path / self.names[index]
        frames: list[np.ndarray] = []
        video = cv2.VideoCapture(str(path))
        try:
            promised = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
            while len(frames) <= MAX_FRAMES and (frame := video.read()[1]) is not None:
                check_published_size(str(path), frame.shape[:2], self.shape[1:])
                frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        finally:
            video.release()
        if len(frames) > MAX_FRAMES:
            raise InputError(f"{path} is longer than the limit of {MAX_FRAMES} frames")
        if len(frames) < max(promised, 2):
            raise InputError(f"cannot read {path}: only {len(frames)} of its frames could be decoded")
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous()
        return with_channels(pixels / 255, self.shape[0])

    def digest(self, needed: Tensor | None = None) -> str:
        return short_hash(self.shape, Listing(self.folder, self.names).digest(needed))


@dataclass(frozen=True, eq=False)
class SequenceSet(ImageSet):
    """Its images are the first frames."""

    read: _VideoReader

    def frames(self, row: int) -> Tensor:
        """(F, C, H, W) float32 in [0, 1], decoded now."""
        return self.read.frames(int(self.indices[row]))


def load_perturbations(
    source: str, clean: ImageSet, *, root: str = DEFAULT_ROOT, download: bool = False
) -> dict[str, SequenceSet]:
    """Every ``NAME/CLASS/*.mp4`` below a folder or ``imagenet_p``, harder noise (``NAME_2``, ``NAME_3``) included."""
    if not (found := published_folders(source, "perturbations", _holds_videos, root=root, download=download)):
        raise InputError(f"{source} holds no perturbation sequences; expected NAME/CLASS/*.mp4")
    sets = {}
    for name, place in found.items():
        files, labels, classes = files_in_classes(place, lambda file: file.endswith(".mp4"))
        reader = _VideoReader(Folder(place), files, clean.shape)
        origin = {"name": "imagenet_p", "path": str(place), "split": "test"}
        videos = SequenceSet(reader, labels, torch.arange(len(files)), classes, clean.shape, origin)
        sets[name] = match_classes(videos, clean.classes)
        sets[name].frames(0)  # the wrong size is refused before any work
    return sets


def _holds_videos(folder: Path) -> bool:
    return any(next(inner.glob("[!.]*.mp4"), None) for inner in subfolders(folder))
