"""Labelled images from anywhere, as sets that are read on demand and matched to a model."""

from robustlit.data.arrays import from_arrays
from robustlit.data.classes import numbered
from robustlit.data.corrupted import PublishedCorruptions, SequenceSet, load_corrupted_sets, load_perturbations
from robustlit.data.geometry import Preprocessing
from robustlit.data.imageset import Batch, ImageSet
from robustlit.data.loading import TrainingSets, as_image_set, load_test_set, load_training_sets, pin_splits
from robustlit.data.matching import match_to_model
from robustlit.data.shifts import load_shift

__all__ = [
    "Batch",
    "ImageSet",
    "Preprocessing",
    "PublishedCorruptions",
    "SequenceSet",
    "TrainingSets",
    "as_image_set",
    "from_arrays",
    "load_corrupted_sets",
    "load_perturbations",
    "load_shift",
    "load_test_set",
    "load_training_sets",
    "match_to_model",
    "numbered",
    "pin_splits",
]
