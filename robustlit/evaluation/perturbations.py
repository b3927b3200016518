"""How steady the predictions are along perturbation sequences, as ImageNet-P measures it."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustlit.corruptions import PERTURBATIONS, perturb
from robustlit.data import ImageSet, load_perturbations
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import PerturbationDetails
from robustlit.measures import Estimate
from robustlit.metrics import ALEXNET_FLIPS, bounded_mean, flip_shares, top_five_distances
from robustlit.progress import progress_bar
from robustlit.settings.data import SourceSettings

_LARGEST = {"flip_probability": 1, "top5_distance": 18, "accuracy": 1}
_FRAMES = 32


class Stability(NamedTuple):
    figures: dict[str, Estimate]
    """Under keys that follow ``perturbations/``."""
    details: PerturbationDetails


class Sequences:
    """The published sequences under ``source``, or generated ones of the ``clean`` images."""

    def __init__(self, source: str, clean: ImageSet, data: SourceSettings, *, seed: int) -> None:
        self.clean, self.seed = clean, seed
        self.published = {}
        self.covered = len(clean.classes)
        """How many classes have a video in each published set, before any sample."""
        if source != "generated":
            found = load_perturbations(source, clean, root=data.root, download=data.download)
            self.covered = min(len(videos.labels.unique()) for videos in found.values())
            self.published = {name: videos.sample(len(clean), seed=seed) for name, videos in found.items()}
        self.names = list(self.published or PERTURBATIONS)
        partial = not set(PERTURBATIONS) <= set(self.names)
        self.details = PerturbationDetails(source=source, generated=not self.published, partial=partial)

    def measure(self, network: nn.Module, processes: Processes, *, batch_size: int, imagenet: bool) -> Stability:
        """Only on all of ImageNet's classes is there an mFR."""
        shares = processes.gather(lambda: self._measure(network, processes, max(batch_size // _FRAMES, 1)))
        figures = {}
        for name in self.names:
            for measure, most in _LARGEST.items():
                values = sorted(value for share in shares for value in share.get((name, measure), ()))
                figures[f"{name}/{measure}"] = bounded_mean(torch.tensor(values, dtype=torch.float64), most=most)
        if flips := {name: figures[f"{name}/flip_probability"] for name in self.names if name in PERTURBATIONS}:
            n = min(flip.n for flip in flips.values())
            figures["mean_flip_probability"] = Estimate(value=fmean(flip.value for flip in flips.values()), n=n)
            if imagenet and self.covered == len(self.clean.classes):
                figures["mfr"] = Estimate(value=fmean(f.value / ALEXNET_FLIPS[name] for name, f in flips.items()), n=n)
        return Stability(figures, self.details)

    @torch.no_grad()
    def _measure(self, network: nn.Module, processes: Processes, step: int) -> dict[tuple[str, str], list[float]]:
        values: dict[tuple[str, str], list[float]] = defaultdict(list)
        total = sum(map(len, self.published.values())) or len(self.clean) * len(self.names)
        with progress_bar("Sequences", total=total // processes.size, unit="sequence", show=processes.leads) as bar:
            for name, frames, labels in self._batches(processes, step):
                logits = network(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
                predictions = logits.argmax(dim=2)
                values[name, "flip_probability"] += flip_shares(name, predictions).tolist()
                values[name, "top5_distance"] += top_five_distances(name, logits).tolist()
                values[name, "accuracy"] += (predictions.cpu() == labels[:, None]).double().mean(dim=1).tolist()
                bar.update(len(labels))
        return dict(values)

    def _batches(self, processes: Processes, step: int) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, videos in self.published.items():
            for row in range(processes.rank, len(videos), processes.size):
                yield name, videos.frames(row)[None].to(processes.device), videos.labels[row : row + 1]
        if not self.published:
            for batch in self.clean.subset(slice(processes.rank, None, processes.size)).batches(step):
                for name in self.names:
                    frames = perturb(batch.images.to(processes.device), name, indices=batch.indices, seed=self.seed)
                    yield name, frames, batch.labels
