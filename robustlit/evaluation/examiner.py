"""One batch through the deployed classifier, the prover and the attacks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.attacks import Outcome, Victim, attack, is_random, predict, reach
from robustlit.certify import ABSTAIN, Certificate, SmoothedClassifier, Verifier
from robustlit.data import Batch
from robustlit.errors import InputError
from robustlit.evaluation.plan import UNTARGETED, Plan
from robustlit.evaluation.report import CertifierDetails
from robustlit.evaluation.results import Answers, Measures
from robustlit.models import returns_probabilities
from robustlit.threat import Threat

AUDIT_EVERY = 32
"""One certified image in this many is attacked anyway, to test the certificates."""


class Example(NamedTuple):
    """A point of the ball around the batch's image ``row`` that is classified as ``target``."""

    row: int
    target: int
    image: Tensor
    attack: str
    contradicts_proof: bool = False


class Findings(NamedTuple):
    results: Answers
    examples: list[Example]

    @classmethod
    def join(cls, parts: Sequence[Findings]) -> Findings:
        starts = accumulate((len(part.results) for part in parts), initial=0)
        examples = [
            e._replace(row=e.row + start) for part, start in zip(parts, starts, strict=False) for e in part.examples
        ]
        return cls(type(parts[0].results).join([part.results for part in parts]), examples)

    def rows(self, start: int, stop: int) -> Findings:
        examples = [e._replace(row=e.row - start) for e in self.examples if start <= e.row < stop]
        return Findings(self.results[start:stop], examples)


class Examiner:
    """Examines batches with one network. ``competing`` names the only classes that it may answer."""

    def __init__(
        self, network: nn.Module, plan: Plan, *, shape: tuple[int, int, int], classes: int, competing: Tensor
    ) -> None:
        self.plan, self.classes, self.competing = plan, classes, competing
        self.network = network if len(competing) == classes else nn.Sequential(network, _selector(competing, classes))
        settings, certify = plan.settings, plan.settings.certify
        self.smoothed: SmoothedClassifier | None = None
        self.verifier: Verifier | None = None
        self.victim = Victim(self.network)
        self.random = plan.sigma is None and is_random(network, torch.full((1, *shape), 0.5, device=competing.device))
        self.ends_in_softmax = returns_probabilities(network, shape)
        if self.random and plan.certified_threat:
            raise InputError("the network is random even in eval mode, so no bound holds; set certify.method=none")
        if plan.sigma is not None:
            options = certify.model_dump(include={"n", "alpha", "stop_early", "precision"})
            self.smoothed = SmoothedClassifier(self.network, sigma=plan.sigma, **options)
            if plan.certified_threat:
                self.smoothed.check(plan.certified_threat, shape, radii=certify.radii, targets=bool(plan.games))
            judge = partial(_judge, self.smoothed, settings.seed)
            self.victim = Victim(self.network, sigma=plan.sigma, judge=judge)
        elif plan.certified_threat and certify.method not in ("none", "smoothing"):
            self.verifier = Verifier(self.network, shape, method=certify.method, engine=settings.bounds.engine)

    def describe(self) -> CertifierDetails | None:
        certify = self.plan.settings.certify
        if self.smoothed:
            noise = {"sigma": certify.sigma, "n": certify.n, "alpha": certify.alpha}
            return CertifierDetails(method="smoothing", precision=self.smoothed.precision, **noise)
        if self.verifier:
            return CertifierDetails(method=certify.method, engine=self.verifier.engine_name, precision="float32")
        return None

    def examine(self, batch: Batch, streams: Tensor, *, measure: bool) -> Findings:
        """Classify, and with ``measure`` certify and attack. ``streams`` seeds each image's randomness."""
        plan = self.plan
        own = Batch(batch.images, torch.searchsorted(self.competing, batch.labels), streams)
        games = [game for game in plan.games if measure and game.name != UNTARGETED]
        goals = {
            g.name: g.targets_of(batch.labels, batch.indices, seed=plan.settings.seed)[:, self.competing] for g in games
        }
        certificate, confidence = self._certify(own, goals, plan.certified_threat if measure else None)
        prediction = self.competing[certificate.prediction].masked_fill(certificate.prediction == ABSTAIN, ABSTAIN)
        answers = Answers(*(column.cpu().numpy() for column in (batch.indices, batch.labels, prediction, confidence)))
        if not measure:
            return Findings(answers, [])
        return self._findings(answers, certificate, self._attack(own, certificate, goals))

    def _certify(self, batch: Batch, goals: dict[str, Tensor], threat: Threat | None) -> tuple[Certificate, Tensor]:
        seed, radii = self.plan.settings.seed, self.plan.settings.certify.radii
        targets = torch.stack(list(goals.values())).any(dim=0) if goals else None
        confidence = torch.full((len(batch.labels),), torch.nan)
        if self.random:
            return self._unproved(predict(self.victim, batch, seed=seed)), confidence
        if self.smoothed:
            if threat:
                proved = self.smoothed.certify(
                    batch.images, threat, indices=batch.indices, seed=seed, radii=radii, targets=targets
                )
                return proved, confidence
            return self._unproved(self.smoothed.predict(batch.images, indices=batch.indices, seed=seed)), confidence
        with torch.no_grad():
            logits = self.network(batch.images).float()
        shares = logits / logits.sum(dim=1, keepdim=True) if self.ends_in_softmax else logits.softmax(dim=1)
        confidence = shares.amax(dim=1)
        prediction = logits.argmax(dim=1).masked_fill(logits.isnan().any(dim=1), ABSTAIN)
        if not (self.verifier and threat):
            return self._unproved(prediction), confidence
        return self.verifier.certify(batch.images, threat, radii=radii, targets=targets), confidence

    def _attack(self, batch: Batch, certificate: Certificate, goals: dict[str, Tensor]) -> list[Example]:
        plan = self.plan
        if (threat := plan.attacked_threat) is None:
            return []
        options: dict[str, Any] = {
            "settings": plan.settings.attack,
            "seed": plan.settings.seed,
            "custom": plan.custom_attacks,
        }
        predicted, wrong = self._one_hot(certificate.prediction), ~self._one_hot(batch.labels)
        impossible = ((certificate.radius >= threat.eps) & (certificate.radius > 0))[:, None] & ~predicted
        if plan.certified_threat and threat.eps <= plan.certified_threat.eps:
            impossible |= certificate.ruled_out
        examples: list[Example] = []
        reached = predicted.clone()

        def record(found: list[Example]) -> None:
            for example in found:
                if not reached[example.row, example.target]:
                    reached[example.row, example.target] = True
                    examples.append(example._replace(contradicts_proof=bool(impossible[example.row, example.target])))

        breakable = (certificate.prediction == batch.labels) & (wrong & ~impossible).any(dim=1)
        record(_examples(attack(self.victim, batch, wrong & breakable[:, None], threat, **options)))
        for goal in goals.values():
            unmet = ~(goal & reached).any(dim=1, keepdim=True)
            record(_examples(attack(self.victim, batch, goal & unmet & ~impossible, threat, **options)))
        if plan.named_games:
            # Teams and the risk matrix need every pair. An image that nothing has moved so far has none.
            wanted = torch.stack([goals[game.name] for game in plan.named_games]).any(dim=0)
            moved = (reached & wrong).any(dim=1, keepdim=True) | (certificate.prediction == ABSTAIN)[:, None]
            found = reach(self.victim, batch, wanted & moved & ~reached & ~impossible, threat, **options)
            record([Example(row, target, image, "targeted") for (row, target), image in found.examples.items()])
        if plan.certified_threat:
            audited = certificate.ruled_out & (certificate.certified & (batch.indices % AUDIT_EVERY == 0))[:, None]
            own = batch._replace(labels=certificate.prediction.clamp_min(0))
            outcome = attack(self.victim, own, audited, plan.certified_threat, **options)
            examples += [example._replace(contradicts_proof=True) for example in _examples(outcome)]
        return examples

    def _findings(self, answers: Answers, certificate: Certificate, examples: list[Example]) -> Findings:
        competing, labels, prediction = self.competing.cpu().numpy(), answers.label, answers.prediction
        examples = [e._replace(target=int(competing[e.target]), image=e.image.detach().cpu()) for e in examples]
        width = self.classes if self.plan.games else 0
        reached = prediction[:, None] == np.arange(width)
        ruled_out = np.ones_like(reached)
        attacked, broken_by = prediction.copy(), [""] * len(labels)
        contradicted = np.zeros(len(labels), dtype=bool)
        for example in examples:
            row = example.row
            contradicted[row] |= example.contradicts_proof
            reached[row, example.target : example.target + 1] = True
            if attacked[row] == labels[row]:
                attacked[row], broken_by[row] = example.target, example.attack
        if width:
            ruled_out[:, competing] = certificate.ruled_out.cpu().numpy() & ~contradicted[:, None]
        results = Measures(
            **vars(answers),
            certified=certificate.certified.cpu().numpy() & ~contradicted,
            radius=certificate.radius.cpu().numpy() * ~contradicted,
            proved_by=np.where(contradicted, "", certificate.proved_by),
            attacked_prediction=attacked,
            broken_by=np.array(broken_by),
            contradicted=contradicted,
            reached=reached,
            ruled_out=ruled_out,
        )
        return Findings(results, examples)

    def _unproved(self, prediction: Tensor) -> Certificate:
        nothing = torch.zeros_like(self._one_hot(prediction))
        return Certificate(prediction, nothing[:, 0], nothing[:, 0].double(), nothing, [""] * len(prediction))

    def _one_hot(self, classes: Tensor) -> Tensor:
        return classes[:, None] == torch.arange(len(self.competing), device=classes.device)


def _examples(outcome: Outcome) -> list[Example]:
    rows = outcome.won.nonzero().flatten().tolist()
    return [Example(row, int(outcome.prediction[row]), outcome.examples[row], outcome.by[row]) for row in rows]


def _judge(smoothed: SmoothedClassifier, seed: int, images: Tensor, indices: Tensor) -> Tensor:
    return smoothed.predict(images, indices=indices, seed=seed + 1)


def _selector(competing: Tensor, classes: int) -> nn.Module:
    """Picks the competing logits. As a linear layer, every prover and attack can see through it."""
    layer = nn.utils.skip_init(nn.Linear, classes, len(competing), bias=False, device=competing.device)
    layer.weight = nn.Parameter(nn.functional.one_hot(competing, classes).float(), requires_grad=False)
    return layer.eval()
