"""What the metrics share: a check of their input, and a state of rows for those that cannot be summed."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from robustlit.errors import InputError

_MOST_PARTS = 1000
_WITH_FLOAT64 = ("cpu", "cuda")
"""The devices that are sure to have it. Apple's MPS does not."""


def check_per_image(**tensors: Tensor) -> None:
    """Refuse anything but vectors of one length, which broadcasting would otherwise turn into a wrong count."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise InputError(f"expected one value for each image, but {found}")


def figure_on(device: torch.device, value: float | Tensor) -> Tensor:
    """A result that was worked out on the CPU, as precisely as the device can hold it."""
    return torch.as_tensor(value, dtype=torch.float64 if device.type in _WITH_FLOAT64 else torch.float32).to(device)


class RowMetric(Metric):
    """Keeps a row of float64 numbers for each image; processes join their rows."""

    full_state_update = False
    rows: list[Tensor]

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(**options)
        self.width = width
        self.add_state("rows", [], dist_reduce_fx="cat")

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # For a process with no rows torchmetrics sends a float32 vector, which cannot be gathered with ours.
        if isinstance(self.rows, list) and not self.rows:
            self._keep(torch.zeros(0, self.width))
        super().sync(*args, **kwargs)

    def _keep(self, *columns: Tensor) -> None:
        home = self.device if self.device.type in _WITH_FLOAT64 else "cpu"
        self.rows.append(torch.column_stack([column.detach().to(home).double() for column in columns]))
        if len(self.rows) > _MOST_PARTS:  # a tensor costs far more memory than the row in it
            self.rows[:] = [torch.cat(self.rows)]

    def _table(self) -> Tensor:
        parts = [self.rows] if isinstance(self.rows, Tensor) else self.rows
        return torch.cat([torch.zeros(0, self.width, dtype=torch.float64), *(part.cpu() for part in parts)])

    def _figure(self, value: float | Tensor) -> Tensor:
        return figure_on(self.device, value)
