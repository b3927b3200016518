"""One batch through the deployed classifier, the prover and the attacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustlit.attacks import Victim, is_random, predict
from robustlit.attacks.api import probe, search
from robustlit.attacks.ledger import Ledger
from robustlit.certify import ABSTAIN, Certificate, SmoothedClassifier, Verifier
from robustlit.data import Batch
from robustlit.errors import InputError
from robustlit.evaluation.plan import UNTARGETED, Plan
from robustlit.evaluation.report import CertifierDetails
from robustlit.evaluation.results import Predictions, Verdicts
from robustlit.models import returns_probabilities
from robustlit.threat import Threat

AUDIT_EVERY = 32
"""One certified image in this many is attacked anyway, to test the certificates."""

Stage = Literal["probe", "strong"]
"""A later attack on images that the default suite has left standing."""


class Example(NamedTuple):
    """A point of the ball around the batch's image ``row`` that is classified as ``target``."""

    row: int
    target: int
    image: Tensor
    attack: str
    contradicts_proof: bool = False


class Findings(NamedTuple):
    results: Predictions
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


class Prospects(NamedTuple):
    """What a further attack could change. Its G goals are any mistake, and each of the other games."""

    posed: NDArray[np.bool_]
    """(N, G) the image takes part in that game."""
    undecided: NDArray[np.bool_]
    """(N, G) the goal is neither met nor ruled out."""
    pairs_left: NDArray[np.bool_]
    """(N,) the same holds of a pair that a team or the risk matrix needs."""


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
        own, goals = self._own(batch, streams), self._goals(batch.labels, batch.indices) if measure else {}
        certificate, confidence = self._certify(own, goals, self.plan.certified_threat if measure else None)
        prediction = self.competing[certificate.prediction].masked_fill(certificate.prediction == ABSTAIN, ABSTAIN)
        answers = Predictions(
            *(column.cpu().numpy() for column in (batch.indices, batch.labels, prediction, confidence))
        )
        if not measure:
            return Findings(answers, [])
        return self._attack(own, certificate, goals, self._unattacked(answers, certificate))

    def revisit(self, batch: Batch, streams: Tensor, earlier: Verdicts, stage: Stage) -> Findings:
        """Go on from the batch's ``earlier`` results."""
        goals = self._goals(batch.labels, batch.indices)
        return self._attack(self._own(batch, streams), self._certificate_in(earlier), goals, earlier, stage)

    def prospects(self, measures: Verdicts) -> Prospects:
        labels, indices = self._tensor(measures.label), self._tensor(measures.index)
        games, reached = self._goals(labels, indices), self._reached_in(measures)
        possible, wrong = ~self._impossible(self._certificate_in(measures)), labels[:, None] != self.competing
        goals = [wrong, *games.values()]
        flags = [
            torch.stack([goal.any(dim=1) for goal in goals], dim=1),
            torch.stack([(_unmet(goal, reached) & possible).any(dim=1) for goal in goals], dim=1),
            (self._named_pairs(games, reached) & _moved(reached, wrong) & possible).any(dim=1),
        ]
        return Prospects(*(flag.cpu().numpy() for flag in flags))

    def _own(self, batch: Batch, streams: Tensor) -> Batch:
        return Batch(batch.images, torch.searchsorted(self.competing, batch.labels), streams)

    def _goals(self, labels: Tensor, indices: Tensor) -> dict[str, Tensor]:
        games, seed = [game for game in self.plan.games if game.name != UNTARGETED], self.plan.settings.seed
        return {game.name: game.targets_of(labels, indices, seed=seed)[:, self.competing] for game in games}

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

    def _attack(
        self,
        batch: Batch,
        certificate: Certificate,
        goals: dict[str, Tensor],
        earlier: Verdicts,
        stage: Stage | None = None,
    ) -> Findings:
        plan = self.plan
        if (threat := plan.attacked_threat) is None:
            return Findings(earlier, [])
        settings, seed = plan.settings.attack, plan.settings.seed
        if stage == "strong":
            settings = settings.model_copy(update={"suite": stage})
        look = partial(search, self.victim, settings=settings, seed=seed, custom=() if stage else plan.custom_attacks)
        for_goals = partial(probe, self.victim, settings=settings, seed=seed) if stage == "probe" else look
        wrong, impossible, reached = (
            ~self._one_hot(batch.labels),
            self._impossible(certificate),
            self._reached_in(earlier),
        )
        examples: list[Example] = []
        ledgers: list[Ledger] = []

        def record(ledger: Ledger | None) -> None:
            if ledger is None:
                return
            ledgers.append(ledger)
            for example in _examples(ledger):
                if not reached[example.row, example.target]:
                    reached[example.row, example.target] = True
                    examples.append(example._replace(contradicts_proof=bool(impossible[example.row, example.target])))

        # The probe leaves single pairs to the default suite, which has yet to see those of the images that it moves.
        paired = _moved(reached, wrong) & (stage == "probe")
        breakable = (certificate.prediction == batch.labels) & (wrong & ~impossible).any(dim=1)
        record(for_goals(batch, _unmet(wrong, reached) & breakable[:, None], threat))
        for goal in goals.values():
            record(for_goals(batch, _unmet(goal, reached) & ~impossible, threat))
        moved = (_moved(reached, wrong) | (certificate.prediction == ABSTAIN)[:, None]) & ~paired
        record(look(batch, self._named_pairs(goals, reached) & moved & ~impossible, threat, every_pair=True))
        if plan.certified_threat and not stage:
            audited = certificate.ruled_out & (certificate.certified & (batch.indices % AUDIT_EVERY == 0))[:, None]
            own = batch._replace(labels=certificate.prediction.clamp_min(0))
            if audit := look(own, audited, plan.certified_threat):
                examples += [example._replace(contradicts_proof=True) for example in _examples(audit)]
        return self._findings(self._tallied(earlier, ledgers), examples)

    def _impossible(self, certificate: Certificate) -> Tensor:
        """(N, K) the classes that are proved to be out of the attack's reach."""
        certified, attacked = self.plan.certified_threat, self.plan.attacked_threat
        assert attacked
        holds = (certificate.radius >= attacked.eps) & (certificate.radius > 0)
        impossible = holds[:, None] & ~self._one_hot(certificate.prediction)
        return impossible | certificate.ruled_out if certified and attacked.eps <= certified.eps else impossible

    def _named_pairs(self, goals: dict[str, Tensor], reached: Tensor) -> Tensor:
        """Those not yet reached: teams and the risk matrix need every pair."""
        wanted = torch.zeros_like(reached)
        for game in self.plan.named_games:
            wanted |= goals[game.name]
        return wanted & ~reached

    def _unattacked(self, answers: Predictions, certificate: Certificate) -> Verdicts:
        count, width = len(answers), self.classes if self.plan.games else 0
        ruled_out = np.ones((count, width), dtype=bool)
        if width:
            ruled_out[:, self.competing.cpu().numpy()] = certificate.ruled_out.cpu().numpy()
        no_points = np.zeros((count, len(self.plan.outside_attacks)), dtype=np.int64)
        return Verdicts(
            **vars(answers),
            certified=certificate.certified.cpu().numpy(),
            radius=certificate.radius.cpu().numpy(),
            proved_by=np.array(certificate.proved_by),
            attacked_prediction=answers.prediction,
            broken_by=np.full(count, ""),
            broken=np.zeros(count, dtype=bool),
            contradicted=np.zeros(count, dtype=bool),
            reached=answers.prediction[:, None] == np.arange(width),
            ruled_out=ruled_out,
            offered=no_points,
            thrown_out=no_points,
            stood_in=np.zeros(count, dtype=bool),
        )

    def _certificate_in(self, measures: Verdicts) -> Certificate:
        """As far as they keep it: without a game, not which classes of an uncertified image were ruled out."""
        answers, certified = self._tensor(measures.prediction), self._tensor(measures.certified)
        prediction = torch.searchsorted(self.competing, answers).masked_fill(answers == ABSTAIN, ABSTAIN)
        ruled_out = certified[:, None] & ~self._one_hot(prediction)
        if self.plan.games:
            ruled_out = self._tensor(measures.ruled_out)[:, self.competing]
        return Certificate(prediction, certified, self._tensor(measures.radius), ruled_out, measures.proved_by.tolist())

    def _reached_in(self, measures: Verdicts) -> Tensor:
        if self.plan.games:
            return self._tensor(measures.reached)[:, self.competing]
        answers = self._tensor(np.stack([measures.prediction, measures.attacked_prediction]))
        return (answers[..., None] == self.competing).any(dim=0)

    def _tallied(self, earlier: Verdicts, ledgers: Sequence[Ledger]) -> Verdicts:
        offered, thrown_out, stood_in = earlier.offered.copy(), earlier.thrown_out.copy(), earlier.stood_in.copy()
        for ledger in ledgers:
            stood_in |= ledger.stood_in.cpu().numpy()
            for column, name in enumerate(self.plan.outside_attacks):
                offered[:, column] += ledger.offered[name].cpu().numpy()
                thrown_out[:, column] += ledger.thrown_out[name].cpu().numpy()
        return replace(earlier, offered=offered, thrown_out=thrown_out, stood_in=stood_in)

    def _findings(self, earlier: Verdicts, examples: list[Example]) -> Findings:
        competing = self.competing.cpu().numpy()
        examples = [e._replace(target=int(competing[e.target])) for e in examples]
        reached, ruled_out, contradicted = earlier.reached.copy(), earlier.ruled_out.copy(), earlier.contradicted.copy()
        attacked, broken_by = earlier.attacked_prediction.copy(), earlier.broken_by.tolist()
        for example in examples:
            row = example.row
            contradicted[row] |= example.contradicts_proof
            reached[row, example.target : example.target + 1] = True
            if attacked[row] == earlier.label[row]:
                attacked[row], broken_by[row] = example.target, example.attack
        if self.plan.games:
            ruled_out[np.ix_(contradicted, competing)] = False
        results = replace(
            earlier,
            certified=earlier.certified & ~contradicted,
            radius=earlier.radius * ~contradicted,
            proved_by=np.where(contradicted, "", earlier.proved_by),
            attacked_prediction=attacked,
            broken_by=np.array(broken_by),
            broken=earlier.broken | np.isin(np.arange(len(attacked)), [example.row for example in examples]),
            contradicted=contradicted,
            reached=reached,
            ruled_out=ruled_out,
        )
        return Findings(results, examples)

    def _tensor(self, column: NDArray) -> Tensor:
        return torch.tensor(column, device=self.competing.device)

    def _unproved(self, prediction: Tensor) -> Certificate:
        nothing = torch.zeros_like(self._one_hot(prediction))
        return Certificate(prediction, nothing[:, 0], nothing[:, 0].double(), nothing, [""] * len(prediction))

    def _one_hot(self, classes: Tensor) -> Tensor:
        return classes[:, None] == torch.arange(len(self.competing), device=classes.device)


def _unmet(goal: Tensor, reached: Tensor) -> Tensor:
    return goal & ~(goal & reached).any(dim=1, keepdim=True)


def _moved(reached: Tensor, wrong: Tensor) -> Tensor:
    """(N, 1). An image that nothing has moved so far is not searched pair by pair."""
    return (reached & wrong).any(dim=1, keepdim=True)


def _examples(ledger: Ledger) -> list[Example]:
    return [
        Example(*pair, ledger.examples[pair], "targeted" if ledger.every_pair else ledger.by[pair])
        for pair in sorted(ledger.examples, key=lambda pair: pair[0])
    ]


def _judge(smoothed: SmoothedClassifier, seed: int, images: Tensor, indices: Tensor) -> Tensor:
    return smoothed.predict(images, indices=indices, seed=seed + 1)


def _selector(competing: Tensor, classes: int) -> nn.Module:
    """Picks the competing logits. As a linear layer, every prover and attack can see through it."""
    layer = nn.utils.skip_init(nn.Linear, classes, len(competing), bias=False, device=competing.device)
    layer.weight = nn.Parameter(nn.functional.one_hot(competing, classes).float(), requires_grad=False)
    return layer.eval()
