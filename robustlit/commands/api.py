"""``robustlit.evaluate``."""

from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from typing import Any

import torch
from torch import nn

from robustlit.commands.finish import build_report, refuse_idle_claims, save
from robustlit.commands.folder import run_folder
from robustlit.commands.identity import Run
from robustlit.evaluation.given import prepared
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import Report
from robustlit.models import LoadedModel
from robustlit.modes import device_of
from robustlit.plugins.importing import forget_edited_code
from robustlit.settings.model import ModelSettings


def evaluate(
    network: nn.Module | LoadedModel,
    data: Any,
    *,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    model: Mapping[str, Any] | ModelSettings | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Report:
    """Evaluate a network from (N, C, H, W) images to logits, and leave it as it was.

    ``network`` may also be one of our LightningModules or what ``load_model`` returns; its threat, noise, classes
    and scenario are then the defaults. ``data`` is ``(images, labels)``, a Dataset, a DataLoader, a path or the name
    of a known set. Files are written only if ``out`` names a folder.

    ``model`` takes the config's keys ``mean``, ``std``, ``classes``, ``shape``, ``resize`` and ``interpolation``.
    Without a normalisation there or in the network's first layer, images are in [0, 1]. With one, a set may be in
    [0, 1] or normalised so, and every radius is still in units of [0, 1].

    ``options`` are the config's keys ``seed``, ``threat``, ``bounds``, ``certify``, ``attack``, ``scenario``,
    ``corruptions``, ``perturbations``, ``claims`` and ``evaluation``, each a dict or its settings object, and:

    - ``shifts``: from names to anything that ``data`` may be, or to the config's description of a shift;
    - ``classes``: the class names, in the order of the logits;
    - ``order`` and ``white``: the config's keys of ``data``, for sets whose class order or scale is unclear;
    - ``normalised``: whether ``data`` is, and any shift whose values leave that open;
    - ``held_out``: None scores the images that the checkpoint was trained on too, which are otherwise left out;
    - ``limit``: the size of a seeded sample to evaluate;
    - ``metrics``: your own torchmetrics, each an instance or as the config names it;
    - ``attacks``: your own attack functions, which join the worst case.
    """
    forget_edited_code()
    loaded, evaluator = prepared(network, data, model=model, **options)
    refuse_idle_claims(evaluator)
    settings = evaluator.plan.settings
    processes = Processes(device_of(loaded.network) if device is None else torch.device(device))
    run = None if out is None else Run.of_evaluation(settings, loaded, evaluator)
    with run_folder(out, run, overwrite=overwrite) if run else nullcontext() as folder:
        findings = evaluator(loaded.network, processes=processes, out=folder)
        report = build_report(findings, loaded, settings, stated=True)
        if folder:
            save(report, folder)
    return report
