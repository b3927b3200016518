"""One batch through the deployed classifier and the pipeline, and from its record to per-image results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustlit.analysis import Goal, Pipeline, Record, Stage
from robustlit.attacks.stages import suite, trial
from robustlit.attacks.teams import TeamLosses
from robustlit.certify import SmoothedClassifier, make_engine
from robustlit.certify.smoothing.stage import Smoothed, Smoothing
from robustlit.certify.stages import bound_stages
from robustlit.data import Batch, ImageSet
from robustlit.errors import InputError
from robustlit.evaluation.plan import UNTARGETED, Plan
from robustlit.evaluation.report import CertifierDetails
from robustlit.evaluation.results import Predictions, Verdicts
from robustlit.models import check_network
from robustlit.models.classifier import ABSTAIN, Classifier

Harder = Literal["trial", "strong"]
"""A later attack on images that the default suite has left standing."""


class Counterexample(NamedTuple):
    """An ``image`` that the threat allows for the batch's ``row``, and that is classified as ``target``."""

    row: int
    target: int
    image: Tensor
    attack: str
    contradicts_proof: bool


class Examined(NamedTuple):
    results: Predictions
    examples: list[Counterexample]

    @classmethod
    def join(cls, parts: Sequence[Examined]) -> Examined:
        starts = accumulate((len(part.results) for part in parts), initial=0)
        examples = [
            e._replace(row=e.row + start) for part, start in zip(parts, starts, strict=False) for e in part.examples
        ]
        return cls(type(parts[0].results).join([part.results for part in parts]), examples)

    def rows(self, start: int, stop: int) -> Examined:
        examples = [e._replace(row=e.row - start) for e in self.examples if start <= e.row < stop]
        return Examined(self.results[start:stop], examples)


class Examiner:
    """Examines batches with one classifier. ``competing`` names the only classes that it may answer.

    Its records number those classes alone; batches and results number all of the model's.
    """

    def __init__(self, classifier: Classifier, plan: Plan, shape: Sequence[int], competing: Tensor) -> None:
        self.plan, self.competing, self.classes = plan, competing, classifier.traits.classes
        self.classifier, certify = classifier.among(competing), plan.settings.certify
        network, names = self.classifier.network, [stage for stage in plan.stages if isinstance(stage, str)]
        provers: dict[str, Stage] = {}
        details: dict[str, object] = {"method": plan.certifier, "precision": "float32"}
        if plan.sigma:
            options = certify.model_dump(include={"sigma", "n", "alpha", "stop_early", "precision"})
            vote = SmoothedClassifier(network, **options)
            self.classifier = Smoothed(network, plan.sigma, traits=self.classifier.traits, vote=vote)
            details |= certify.model_dump(include={"sigma", "n", "alpha"}) | {"precision": vote.precision}
            if names and plan.certified_threat:
                vote.check(plan.certified_threat, shape, radii=certify.radii, targets=bool(plan.games))
                provers[Smoothing.name] = Smoothing(vote, certify.radii)
        elif plan.certified_threat and classifier.traits.random:
            way_out = "list no prover" if plan.settings.evaluation.stages else "set certify.method=none"
            raise InputError(f"the network is random even in eval mode, so no bound holds; {way_out}")
        elif names:
            engine = make_engine(network, shape, engine=plan.settings.bounds.engine)
            provers, details["engine"] = bound_stages(names, engine), engine.name
        self.certifier = CertifierDetails.parse(details) if plan.sigma or plan.certified_threat else None
        stages = [provers[stage] if isinstance(stage, str) else stage for stage in plan.stages]
        self.pipeline = Pipeline(stages, plan.certified_threat, plan.attacked_threat, certify.radii)

    def examine(self, batch: Batch, streams: Tensor, *, measure: bool) -> Examined:
        """Classify, and with ``measure`` run the stages. ``streams`` seeds each image's randomness."""
        if measure and self.pipeline.predicts:
            prediction, confidence = torch.full_like(batch.labels, ABSTAIN), torch.full((len(streams),), torch.nan)
        else:
            prediction, confidence = self.classifier.predict(batch.images, streams, seed=self.plan.settings.seed)
        if measure:
            record = self._record(batch, streams, prediction)
            self.pipeline.run(record)
            prediction = record.prediction
        prediction = self.competing[prediction].masked_fill(prediction == ABSTAIN, ABSTAIN)
        answers = Predictions(*map(_column, (batch.indices, batch.labels, prediction, confidence)))
        return self._findings(self._proofs(answers, record), record) if measure else Examined(answers, [])

    def revisit(self, batch: Batch, streams: Tensor, earlier: Verdicts, how: Harder) -> Examined:
        """Go on from the batch's ``earlier`` results."""
        record, settings = self.restored(earlier, batch.images, streams), self.plan.settings.attack
        if how == "strong":
            unsettled = torch.tensor(self.plan.unsettled(earlier) | earlier.survived, device=record.device)
            record = record.asking(record.threat, [record.change(unsettled), *record.goals[1:]])
            suite(settings.model_copy(update={"suite": how})).run(record)
        else:
            unmoved = ~record.moved[:, None]
            trial(settings).run(record.asking(record.threat, [goal for goal in record.goals if not goal.every_pair]))
            # Single pairs are the default suite's, which has yet to see those of the images that the trial moved.
            pairs = [goal._replace(classes=goal.classes & unmoved) for goal in record.goals if goal.every_pair]
            suite(settings).run(record.asking(record.threat, pairs))
        return self._findings(earlier, record)

    def restored(self, found: Verdicts, images: Tensor | None = None, streams: Tensor | None = None) -> Record:
        """The attacks' view of a record, as far as results keep it. Without ``images`` it can only be read."""
        labels, indices, answers, attacked = (
            torch.tensor(column, device=self.competing.device)
            for column in (found.label, found.index, found.prediction, found.attacked_prediction)
        )
        batch = Batch(labels.new_zeros(len(labels), 0) if images is None else images, labels, indices)
        own = torch.searchsorted(self.competing, answers).masked_fill(answers == ABSTAIN, ABSTAIN)
        record = self._record(batch, indices if streams is None else streams, own)
        radius, columns = torch.tensor(found.radius), _column(self.competing)
        proved = torch.tensor(found.certified | (found.radius > 0))[:, None]
        record.rule_out(record.all_but(own).cpu() & proved, "", within=radius)
        reached = (attacked[:, None] == self.competing).cpu()
        if self.plan.games:
            record.rule_out(torch.tensor(found.ruled_out[:, columns]), "")
            reached |= torch.tensor(found.reached[:, columns])
        record = Pipeline((), attacked=self.plan.attacked_threat).attacking(record)
        record.reached_within[reached & ~record.reached.cpu()] = record.threat.eps
        return record

    def _record(self, batch: Batch, streams: Tensor, prediction: Tensor) -> Record:
        plan, seed = self.plan, self.plan.settings.seed
        games = {
            game.name: game.targets_of(batch.labels, batch.indices, seed=seed)[:, self.competing]
            for game in plan.games
            if game.name != UNTARGETED
        }
        goals = [Goal(targets) for targets in games.values()]
        if named := [games[game.name] for game in plan.named_games]:  # teams and the risk matrix need every pair
            goals.append(Goal(torch.stack(named).any(dim=0), every_pair=True))
        own = Batch(batch.images, torch.searchsorted(self.competing, batch.labels), streams)
        threat = plan.certified_threat or plan.attacked_threat
        assert threat
        record = Record(self.classifier, own, threat, goals, seed=seed)
        record.answer(prediction)
        return record

    def _proofs(self, answers: Predictions, record: Record) -> Verdicts:
        """The results as they would be had nothing been found."""
        count, width = len(answers), self.classes if self.plan.games else 0
        ruled_out = np.ones((count, width), dtype=bool)
        if width:
            ruled_out[:, _column(self.competing)] = _column(record.ruled_out)
        losses = np.zeros((count, self.classes, 2 * (TeamLosses.name in record.notes)), dtype=np.float32)
        if losses.size:
            losses[:, _column(self.competing)] = _column(record.notes[TeamLosses.name])
        no, no_points = np.zeros(count, dtype=bool), np.zeros((count, len(self.plan.outside_attacks)), dtype=np.int64)
        return Verdicts(
            **vars(answers),
            certified=_column(record.proved),
            radius=_column(record.radius.clamp_min(0)),
            proved_by=np.array(record.proved_by[record.threat.eps]),
            attacked_prediction=answers.prediction,
            broken_by=np.full(count, ""),
            broken=no,
            contradicted=no,
            reached=answers.prediction[:, None] == np.arange(width),
            ruled_out=ruled_out,
            team_losses=losses,
            gradients=np.zeros(count, dtype=np.int64),
            offered=no_points,
            thrown_out=no_points,
            stood_in=no,
        )

    def _findings(self, earlier: Verdicts, record: Record) -> Examined:
        """``earlier`` with the record's examples and tallies. A proof that one of them contradicts is withdrawn."""
        plan, competing, contradictions = self.plan, _column(self.competing), set(record.contradictions)
        reached, broken, contradicted = earlier.reached.copy(), earlier.broken.copy(), earlier.contradicted.copy()
        attacked, broken_by, examples = earlier.attacked_prediction.copy(), earlier.broken_by.tolist(), {}
        for found in record.examples:
            row, target = found.row, int(competing[found.target])
            counts = plan.attacked_threat and found.eps <= plan.attacked_threat.eps
            contradicted[row] |= (contradicts := found in contradictions)
            if plan.certified_threat and found.eps <= plan.certified_threat.eps and target != earlier.prediction[row]:
                broken[row] = True
            if contradicts or (counts and target != earlier.label[row]):
                point = record.points[row, found.target]  # that of the pair's last example, at the smallest size
                examples[row, target] = Counterexample(row, target, point, found.by, contradicts)
            if counts or contradicts:
                reached[row, target : target + 1] = True
                if attacked[row] == earlier.label[row]:
                    attacked[row], broken_by[row] = target, found.by
        ruled_out = earlier.ruled_out.copy()
        if plan.games:
            ruled_out[np.ix_(contradicted, competing)] = False

        def tally(what: str) -> NDArray:
            counts = [_column(record.tallies[what, name]) for name in plan.outside_attacks]
            return np.array(counts, dtype=np.int64).reshape(-1, len(earlier)).T

        results = replace(
            earlier,
            certified=earlier.certified & ~contradicted,
            radius=earlier.radius * ~contradicted,
            proved_by=np.where(contradicted, "", earlier.proved_by),
            attacked_prediction=attacked,
            broken_by=np.array(broken_by),
            broken=broken,
            contradicted=contradicted,
            reached=reached,
            ruled_out=ruled_out,
            gradients=earlier.gradients + _column(record.tallies["gradients", ""]),
            offered=earlier.offered + tally("offered"),
            thrown_out=earlier.thrown_out + tally("thrown out"),
            stood_in=earlier.stood_in | (_column(record.tallies["stood in", ""]) > 0),
        )
        return Examined(results, list(examples.values()))


class Examiners:
    """One network, checked and probed once, with an examiner for each choice of competing classes."""

    def __init__(self, network: nn.Module, plan: Plan, clean: ImageSet, device: torch.device) -> None:
        check_network(network, clean.shape, len(clean.classes))
        self.plan, self.shape, self.device = plan, clean.shape, device
        self.classifier = Classifier(network).probed(clean.batch(slice(0, 1)).images.to(device))
        self._built: dict[tuple[int, ...] | None, Examiner] = {}
        self.clean = self(clean.competing)

    def __call__(self, competing: tuple[int, ...] | None) -> Examiner:
        if competing not in self._built:
            chosen = torch.tensor(sorted(competing or range(self.classifier.traits.classes)), device=self.device)
            self._built[competing] = Examiner(self.classifier, self.plan.among(competing), self.shape, chosen)
        return self._built[competing]


def _column(values: Tensor) -> NDArray:
    return values.cpu().numpy()
