"""The whole config of a command."""

from typing import Self

from pydantic import model_validator

from robustlit.settings.data import DataSettings
from robustlit.settings.evaluation import EvaluationSettings, Location
from robustlit.settings.methods import MethodSettings
from robustlit.settings.model import ModelSettings
from robustlit.settings.optimizer import OptimizerSettings
from robustlit.settings.trainer import CheckpointSettings, TrainerSettings
from robustlit.settings.wandb import WandbSettings


class Config(EvaluationSettings):
    out: Location | None = None
    """The run folder; a new one under `runs/` by default. The same command there again resumes it."""
    overwrite: bool = False
    """Replace a different run that is in `out`."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    method: MethodSettings | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    """What is left out takes the training method's own default."""
    trainer: TrainerSettings = TrainerSettings()
    """Passed to Lightning's `Trainer`, which documents them. Those that are left out keep its defaults."""
    checkpoints: CheckpointSettings = CheckpointSettings()
    wandb: WandbSettings = WandbSettings()

    @model_validator(mode="after")
    def _normalisation_is_stated_once(self) -> Self:
        stated = self.model.normalisation or self.data.normalisation
        shifts = {name: shift.expecting(stated) for name, shift in self.shifts.items()}
        vars(self).update(data=self.data.expecting(stated), shifts=shifts)  # frozen from here on
        return self
