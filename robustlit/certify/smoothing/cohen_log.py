"""The tab-separated file that the scripts of Cohen et al. write and analyse."""

from datetime import timedelta
from decimal import ROUND_DOWN, Context
from pathlib import Path

import torch
from torch import Tensor

from robustlit.files import write_text

_THREE_DIGITS_DOWN = Context(prec=3, rounding=ROUND_DOWN)


def write_cohen_log(
    path: str | Path,
    *,
    indices: Tensor,
    labels: Tensor,
    prediction: Tensor,
    radius: Tensor | None = None,
    seconds: Tensor | float = 0.0,
) -> None:
    """Write a row for each image: ``idx label predict radius correct time``.

    An abstention is -1. Radii have three significant digits, rounded down; without them the column is left out, as
    for PREDICT. ``seconds`` is the time of each image.
    """
    columns = {"idx": indices.tolist(), "label": labels.tolist(), "predict": prediction.tolist()}
    if radius is not None:
        columns["radius"] = [float(_THREE_DIGITS_DOWN.create_decimal(repr(value))) for value in radius.tolist()]
    columns["correct"] = (prediction.cpu() == labels.cpu()).int().tolist()
    times = torch.as_tensor(seconds, dtype=torch.float64).expand(len(labels))
    columns["time"] = [_clock(time) for time in times.tolist()]
    rows = [columns, *zip(*columns.values(), strict=True)]
    write_text(Path(path), "".join("\t".join(map(str, row)) + "\n" for row in rows))


def _clock(seconds: float) -> str:
    time = timedelta(seconds=seconds)
    return str(time) if time.microseconds else f"{time}.000000"
