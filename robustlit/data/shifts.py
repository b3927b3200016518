"""Shifted test sets: another source, an albumentations pipeline, other class frequencies, or all three."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version

import torch
from torch import Tensor

from robustlit.data.augment import Augmentation
from robustlit.data.classes import find_names, match_to_clean
from robustlit.data.geometry import AS_IT_IS, Preprocessing
from robustlit.data.imageset import ImageSet, short_hash
from robustlit.data.loading import open_test_split
from robustlit.data.matching import fit
from robustlit.errors import InputError, nearest
from robustlit.seeding import derive_seed, generator_for
from robustlit.settings.data import ShiftSettings


@dataclass(frozen=True, eq=False)
class _Augmented:
    source: ImageSet
    augmentation: Augmentation
    recipe: str
    seed: int

    def __call__(self, indices: Tensor) -> Tensor:
        seeds = [derive_seed(self.seed, "shift", index) for index in indices.tolist()]
        return self.augmentation(self.source.read(indices), seeds)

    def digest(self, needed: Tensor | None = None) -> str:
        return short_hash(self.source.digest(needed), self.recipe, self.seed, version("albumentations"))


def load_shift(
    shift: ShiftSettings, clean: ImageSet, *, preprocessing: Preprocessing = AS_IT_IS, seed: int
) -> ImageSet:
    """The whole shifted set, in the classes and the shape of ``clean``."""
    images = clean
    if shift.name or shift.path:
        found = open_test_split(shift, clean.held_out, clean.depth)
        matched = match_to_clean(found, clean, by_position=shift.match == "position")
        images = fit(matched, preprocessing._replace(shape=clean.shape))
    if shift.frequencies:
        images = with_frequencies(images, shift.frequencies, seed=seed)
    if shift.augment:
        reader = _Augmented(images, Augmentation(shift.augment), repr(shift.augment), seed)
        steps = ", ".join(str(step.get("name")) for step in shift.augment)
        images = replace(images, read=reader).with_origin(generated=True)
        images = images.noting(f"generated with albumentations: {steps}")
    return images


def with_frequencies(images: ImageSet, frequencies: Mapping[str, float], *, seed: int) -> ImageSet:
    """The largest seeded subset with these class frequencies. No image is repeated, so intervals still hold."""
    counts = images.labels.bincount(minlength=len(images.classes))
    others = 0.0 if math.isclose(sum(frequencies.values()), 1, abs_tol=1e-6) else 1.0
    weights = (counts > 0).double() * others
    for (name, weight), label in zip(frequencies.items(), find_names(frequencies, images.classes), strict=True):
        if label < 0:
            raise InputError(f"frequencies: there is no class {name!r}; {nearest(name, images.classes)}")
        if weight and not counts[label]:
            raise InputError(f"frequencies: {images.title} has no image of the class {name!r}")
        weights[label] = weight
    if not weights.any():
        raise InputError("frequencies: every class has frequency 0, which leaves an empty set")
    wanted = (weights * (counts / weights)[weights > 0].min()).round().long()
    order = torch.randperm(len(images), generator=generator_for(seed, "frequencies"))
    by_class = order[images.labels[order].argsort(stable=True)].split(counts.tolist())
    rows = torch.cat([rows[:count] for rows, count in zip(by_class, wanted.tolist(), strict=True)]).sort().values
    kept = f"{len(rows):,} of {len(images):,} images, {int(wanted.min()):,} to {int(wanted.max()):,} a class"
    return images.subset(rows).noting(f"class frequencies were changed by keeping {kept}")
