"""Stages, and running a list of them over a record."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from robustlit.analysis.record import Goal, Record
from robustlit.threat import Threat

AUDIT_EVERY = 32
"""One certified image in this many is attacked anyway, to test the certificates."""


class Stage(ABC):
    """One step that moves some of a record's open pairs to ruled out or reached. The network is in eval mode."""

    proves = False
    """It serves the certified figures, and so runs at their sizes of the threat. Otherwise it is an attack."""
    predicts = False
    """It finds the predictions and every size's certificates at once, and so comes first and runs once."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def run(self, record: Record) -> None: ...


@dataclass(frozen=True)
class Pipeline:
    """Asks whether each image's prediction can be changed, beside the record's own goals."""

    stages: Sequence[Stage]
    certified: Threat | None = None
    """The threat of the stages that prove."""
    attacked: Threat | None = None
    """That of the others."""
    radii: Sequence[float] = ()
    """Further sizes to prove."""

    @property
    def predicts(self) -> bool:
        return bool(self.stages) and self.stages[0].predicts

    def run(self, record: Record) -> None:
        provers = {place: stage for place, stage in enumerate(self.stages) if stage.proves and not stage.predicts}
        with record.exits:
            for place, stage in enumerate(self.stages):
                if stage.proves:
                    stage.run(self.proving(record))
                else:
                    self._attack(stage, self.attacking(record))
                if place == max(provers, default=None):
                    self._decide_radii(self.proving(record), list(provers.values()))

    def proving(self, record: Record) -> Record:
        """Every target is worth ruling out, whatever becomes of the others."""
        assert self.certified
        targets = Goal(record.union([goal.classes for goal in record.goals]), every_pair=True)
        return record.asking(self.certified, [record.change(), targets])

    def attacking(self, record: Record) -> Record:
        """A wrong prediction is attacked only where that tells a broken image from an open one."""
        assert self.attacked
        contested = (record.prediction == record.batch.labels) | (self.attacked == self.certified)
        return record.asking(self.attacked, [record.change(contested), *record.goals])

    def _decide_radii(self, record: Record, provers: Sequence[Stage]) -> None:
        def bisect(rows: Tensor, radii: list[float]) -> None:
            """A proof covers all smaller radii, and after a failure no larger one is tried."""
            if radii and rows.any():
                middle = len(radii) // 2
                asked = record.asking(record.threat.at(radii[middle]), [record.change(rows)])
                for stage in provers:
                    stage.run(asked)
                bisect(rows & asked.proved, radii[middle + 1 :])
                bisect(rows & ~asked.proved, radii[:middle])

        proved, eps = record.proved, record.threat.eps
        bisect(proved, sorted({radius for radius in self.radii if radius > eps}))
        bisect(~proved, sorted({radius for radius in self.radii if 0 < radius < eps}))

    def _attack(self, stage: Stage, record: Record) -> None:
        """With the audit of the proofs so far, which shares the stage's batches if their threats are the same."""
        proofs = record.asking(self.certified or record.threat, [])
        audited = proofs.proved & (record.batch.indices % AUDIT_EVERY == 0)
        if self.certified == self.attacked:
            games = [goal._replace(classes=goal.classes & ~audited[:, None]) for goal in record.goals[1:]]
            proofs = record.asking(record.threat, [record.goals[0], *games])
        else:
            stage.run(record)
            proofs = proofs.asking(proofs.threat, [record.change(audited)])
        with proofs.doubting(audited) as doubted:
            stage.run(doubted)
