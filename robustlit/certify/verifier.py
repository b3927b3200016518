"""Deterministic certificates for one batch: one named bound, or a cascade of them from cheapest to tightest."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from robustlit.analysis import Goal, Pipeline, Record
from robustlit.certify.certificate import Certificate
from robustlit.certify.margins import Margins
from robustlit.certify.selection import make_engine
from robustlit.certify.stages import bound_stages, stages_for
from robustlit.data.imageset import Batch
from robustlit.errors import InputError, SoundnessError, nearest
from robustlit.models.classifier import Classifier, Traits
from robustlit.modes import as_deployed
from robustlit.settings.certify import BoundMethod, EngineName
from robustlit.threat import Threat


class Verifier:
    """Proves that a network's own prediction stays the same throughout a threat.

    It works in eval mode at full precision, whatever mode it is called in, and leaves the network as it was. A class
    is ruled out only by a finite bound that clears the network's own rounding error.
    """

    def __init__(
        self,
        network: nn.Module,
        shape: Sequence[int],
        *,
        method: Literal["auto"] | BoundMethod = "auto",
        engine: EngineName = "auto",
    ) -> None:
        if method not in (choices := ("auto", *get_args(BoundMethod))):
            raise InputError(f"unknown bound method {method!r}; {nearest(method, choices)}")
        self.shape, self.engine = tuple(shape), make_engine(network, shape, engine=engine, training=False)
        self.engine_name = self.engine.name
        # The capture has refused a network that is random.
        self.classifier = Classifier(network, traits=Traits(self.engine.classes))
        built = bound_stages(stages_for(method), self.engine)
        self.stages = [built[name] for name in stages_for(method)]

    def certify(
        self, images: Tensor, threat: Threat, *, radii: Sequence[float] = (), targets: Tensor | None = None
    ) -> Certificate:
        """Certify (N, C, H, W) images at ``threat.eps``, and find the largest of ``radii`` that can be proved.

        ``targets`` (N, K) marks classes worth ruling out even where the image is not certified.
        """
        self._check(images, threat, targets)
        with as_deployed(self.classifier.network):
            rows, goals = torch.arange(len(images)), [] if targets is None else [Goal(targets.to(images.device))]
            record = Record(self.classifier, Batch(images, rows, rows), threat, goals)
            with record.exits:
                record.answer(Margins.recorded(self.engine, record)[0].argmax(dim=1))
                Pipeline(self.stages, threat, radii=radii).run(record)
        if record.contradictions:
            raise SoundnessError(f"a probe broke the certificate of image {record.contradictions[0].row}")
        radius = record.radius.clamp_min(0).to(images.device)
        return Certificate(record.prediction, record.proved, radius, record.ruled_out, record.proved_by[threat.eps])

    def _check(self, images: Tensor, threat: Threat, targets: Tensor | None) -> None:
        if tuple(images.shape[1:]) != self.shape or not images.is_floating_point():
            got = f"{images.dtype} of shape {tuple(images.shape)}"
            raise InputError(
                f"the verifier takes float images of shape (N, {', '.join(map(str, self.shape))}), not {got}"
            )
        if not threat.admits(images.nan_to_num()):
            raise InputError("images must lie in [0, 1] when threat.clip is true; normalise inside the network")
        if targets is not None and (targets.shape != (len(images), self.engine.classes) or targets.dtype != torch.bool):
            raise InputError(f"targets must be a bool mask of shape {(len(images), self.engine.classes)}")
