"""Running a user's stage so that an ordinary slip in it cannot spoil a figure."""

from dataclasses import dataclass

from torch import Tensor

from robustlit.analysis.pipeline import Stage
from robustlit.analysis.record import Record
from robustlit.data.imageset import Batch
from robustlit.errors import InputError
from robustlit.modes import as_deployed, lent
from robustlit.seeding import derive_seed


@dataclass
class Guarded(Stage):
    stage: Stage

    def __post_init__(self) -> None:
        self.proves = self.stage.proves

    @property
    def name(self) -> str:
        return self.stage.name

    def run(self, record: Record) -> None:
        if record.open.any():
            with lent(record.classifier.network, derive_seed(record.seed, self.name), record.device):
                self.stage.run(_LentRecord(record, self))


class _LentRecord(Record):
    """Its tensors are copies, and what it is told is checked and passed on to the real one."""

    def __init__(self, record: Record, stage: Stage) -> None:
        vars(self).update(vars(record), _real=record, _stage=stage)
        self.batch, self.prediction = Batch(*(tensor.clone() for tensor in record.batch)), record.prediction.clone()
        self.goals = tuple(goal._replace(classes=goal.classes.clone()) for goal in record.goals)

    _real: Record
    _stage: Stage

    def rule_out(self, pairs: Tensor, by: str, *, within: Tensor | None = None) -> None:
        real, shape = self._real, tuple(self.safe_within.shape)
        self._require(self._stage.proves, "rules classes out, so it must set proves = True")
        self._require(pairs.shape == shape and pairs.dtype == real.open.dtype, f"must rule out a bool mask of {shape}")
        self._require(not (pairs.to(real.device) & ~real.all_but(real.prediction)).any(), "rules out a prediction")
        real.asking(self.threat, self.goals).rule_out(pairs, by, within=within)

    def submit(self, rows: Tensor, parameters: Tensor, by: str) -> Tensor:
        real = self._real.asking(self.threat, self._real.goals)
        self._require(rows.ndim == 1 and rows.dtype == real.prediction.dtype, "must submit rows as (M,) indices")
        rows = rows.to(real.device)
        region = real.threat.around(real.batch.images[rows])
        shape = tuple(region.origin.shape)
        self._require(parameters.shape == shape, f"must submit points of shape {shape}, not {tuple(parameters.shape)}")
        parameters = parameters.detach().to(region.origin)
        inside = bool(region.contains(parameters).all())
        self._require(inside, f"submits points that are NaN or outside the threat ({real.threat}); project them first")
        with as_deployed(real.classifier.network):
            return real.submit(rows, parameters, by)

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise InputError(f"stage {self._stage.name} {otherwise}")
