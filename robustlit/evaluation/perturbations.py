"""How steady the predictions are along perturbation sequences, as ImageNet-P measures it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustlit.corruptions import PERTURBATIONS, perturb
from robustlit.data import ImageSet, load_perturbations
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import PerturbationDetails
from robustlit.measures import Estimate
from robustlit.metrics import ALEXNET_FLIPS, FlipProbability, FrameAccuracy, TopFiveDistance
from robustlit.progress import progress_bar
from robustlit.settings.data import SourceSettings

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
        baseline = ALEXNET_FLIPS if imagenet and self.covered == len(self.clean.classes) else None
        found: dict[str, Estimate] = {}
        parts = processes.gather(lambda: self._metrics(network, processes, max(batch_size // _FRAMES, 1), baseline))
        for metric, *others in zip(*parts, strict=True):
            for other in others:
                metric.merge_state(other)
            found |= metric.estimates()
        keys = {key: key for name in self.names for key in (f"{name}/{metric.key}" for metric in parts[0])}
        keys |= {"mean_flip_probability": "flip_probability", "mfr": "mfr"}
        return Stability({key: found[theirs] for key, theirs in keys.items() if theirs in found}, self.details)

    @torch.no_grad()
    def _metrics(
        self, network: nn.Module, processes: Processes, step: int, baseline: Mapping[str, float] | None
    ) -> tuple[FlipProbability, TopFiveDistance, FrameAccuracy]:
        """Of this process's share of the sequences."""
        flips = FlipProbability(self.names, baseline, averaged=PERTURBATIONS, sync_on_compute=False)
        ranks = TopFiveDistance(self.names, sync_on_compute=False)
        accuracy = FrameAccuracy(self.names, sync_on_compute=False)
        total = sum(map(len, self.published.values())) or len(self.clean) * len(self.names)
        with progress_bar("Sequences", total=total // processes.size, unit="sequence", show=processes.leads) as bar:
            for name, frames, labels in self._batches(processes, step):
                logits = network(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
                flips.update(name, predictions := logits.argmax(dim=2))
                ranks.update(name, logits)
                accuracy.update(name, predictions, labels)
                bar.update(len(labels))
        return flips, ranks, accuracy

    def _batches(self, processes: Processes, step: int) -> Iterator[tuple[str, Tensor, Tensor]]:
        for name, videos in self.published.items():
            for row in range(processes.rank, len(videos), processes.size):
                yield name, videos.frames(row)[None].to(processes.device), videos.labels[row : row + 1]
        if not self.published:
            for batch in self.clean.subset(slice(processes.rank, None, processes.size)).batches(step):
                for name in self.names:
                    frames = perturb(batch.images.to(processes.device), name, indices=batch.indices, seed=self.seed)
                    yield name, frames, batch.labels
