"""The one evaluation path, for the command line, for Python and for the checkpoint callback."""

from __future__ import annotations

import platform
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustlit.attacks import check_masking
from robustlit.certify import as_deployed, write_cohen_log
from robustlit.data import ImageSet, Preprocessing, load_shift, match_to_model
from robustlit.errors import InputError
from robustlit.evaluation import baselines, sanity
from robustlit.evaluation.figures import set_details, set_figures
from robustlit.evaluation.loop import Loop
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.pooling import NamedBaseline, pool
from robustlit.evaluation.report import AttackDetails, MaskingSign, ModelDetails, Report
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sequences import Sequences
from robustlit.evaluation.store import Store
from robustlit.evaluation.suite import Suite, short_hash
from robustlit.evaluation.world import World
from robustlit.models import check_network, load_model, weights_digest
from robustlit.settings.data import SourceSettings
from robustlit.settings.evaluation import EvaluationSettings, check_set_name
from robustlit.settings.model import ModelSettings

RESULTS_FOLDER = "results"
PROGRESS_FOLDER = ".progress"
MASKING_SAMPLE = 64
_PACKAGES = ("robustlit", "torch", "torchvision", "lightning", "torchmetrics", "auto_lirpa", "numpy", "scipy")


class Evaluator:
    """Test sets and measures, ready for any number of networks over the classes of ``clean``.

    Whatever is wrong with the sets, the scenarios or the baseline is refused here, before any work.
    ``shifts`` and ``attacks`` join those that the settings name. ``cap`` limits every set to a seeded sample, and
    ``reused`` keeps generated sets from one network to the next.
    """

    def __init__(
        self,
        clean: ImageSet,
        settings: EvaluationSettings,
        *,
        source: SourceSettings | None = None,
        preprocessing: Preprocessing | None = None,
        shifts: Mapping[str, ImageSet] | None = None,
        attacks: Sequence[Callable[..., Tensor]] = (),
        cap: int | None = None,
        reused: bool = False,
    ) -> None:
        source, fit = source or SourceSettings(), (preprocessing or Preprocessing())._replace(shape=clean.shape)
        shifted = {
            name: load_shift(shift, clean, preprocessing=fit, seed=settings.seed)
            for name, shift in settings.shifts.items()
        }
        for name, images in (shifts or {}).items():
            check_set_name(name)
            shifted[name] = match_to_model(images, classes=clean.classes, preprocessing=fit)
        self.plan = Plan.of(settings, clean.classes, attacks)
        baseline = settings.corruptions.baseline
        by_checkpoint = baseline not in (None, "none", "alexnet") and not baselines.names_report(baseline or "")
        self.suite = Suite.of(
            clean, shifted, self.plan, source, preprocessing=fit, cap=cap, reused=bool(reused or cap or by_checkpoint)
        )
        for game in self.plan.games:
            game.check((clean if cap else self.suite.clean.images).labels)
        self.sequences = None
        if settings.perturbations.source != "none":
            if self.plan.sigma:
                raise InputError("perturbation sequences rank logits, and a smoothed classifier has none")
            self.sequences = Sequences(
                settings.perturbations.source, self.suite.clean.images, source, seed=settings.seed
            )
        self.baseline: NamedBaseline | None = None
        self._baseline_network: tuple[str, nn.Module] | None = None
        if self.suite.corrupted:
            self._choose_baseline(baseline)

    def _choose_baseline(self, name: str | None) -> None:
        suite, clean = self.suite, self.suite.clean.images
        if name == "alexnet" or (name is None and suite.family == "imagenet_c" and baselines.is_imagenet(suite)):
            self.baseline = baselines.alexnet(suite)
        elif name is None or name == "none":
            return
        elif baselines.names_report(name):
            self.baseline = baselines.from_report(Report.read(Path(name)), suite, name=name)
        else:
            loaded = load_model(name, ModelSettings(), shape=clean.shape, classes=len(clean.classes))
            if loaded.card.classes not in (None, clean.classes) or loaded.card.shape not in (None, clean.shape):
                raise InputError(f"corruptions.baseline: {name} has other classes or another input size")
            self.relate_to(loaded.network, name=name)

    @property
    def has_baseline(self) -> bool:
        return bool(self.baseline or self._baseline_network)

    def relate_to(self, network: nn.Module, *, name: str) -> None:
        """Make mCE relative to this network, which is measured at the next evaluation."""
        self._baseline_network = name, network

    def check(self, network: nn.Module) -> None:
        """Refuse a network, or a certifier for it, before any work."""
        clean = self.suite.clean.images
        check_network(network, clean.shape, len(clean.classes))
        with as_deployed(network):
            Loop(network, self.plan, self.suite, World(device_of(network)), store=None, out=None).examiner(
                clean.competing
            )

    def __call__(
        self,
        network: nn.Module,
        *,
        model: ModelDetails | None = None,
        world: World | None = None,
        out: Path | None = None,
        brief: bool = False,
    ) -> Report:
        """Evaluate a network, and leave it as it was. Every process of ``world`` must call this, and gets the report.

        ``out`` receives the per-image results, and keeps finished work until then. ``brief`` is for a point on a
        curve: it writes no results, and skips the checks for masking.
        """
        plan, suite, clean = self.plan, self.suite, self.suite.clean.images
        world = world or World(device_of(network))
        check_network(network, clean.shape, len(clean.classes))
        self._measure_baseline(world, out)
        with _examined(network, world.device):
            loop = Loop(
                network,
                plan,
                suite,
                world,
                store=self._store(network, plan, world, out),
                out=out if not brief else None,
            )
            certifier = loop.examiner(clean.competing).describe()
            started = time.perf_counter()
            results, pictures = loop.run()
            seconds = time.perf_counter() - started
            warnings = sanity.contradictions(results, plan) + sanity.near_chance(
                results["clean"].answers, len(clean.competing or clean.classes)
            )
            report = self._report(
                results, plan, model or ModelDetails(source=type(network).__name__, sha256=weights_digest(network))
            )
            more: dict[str, Any] = {"certifier": certifier, "warnings": warnings, "pictures": pictures}
            if threat := plan.attacked_threat:
                signs = [] if brief else world.from_leader(lambda: self._masking(loop))
                more["attack"] = AttackDetails(suite=plan.settings.attack.suite, eps=threat.eps, masking=signs)
            if self.sequences:
                found = self.sequences.figures(
                    network, world, batch_size=loop.fits, imagenet=baselines.is_imagenet(suite)
                )
                more["metrics"] = report.metrics | {f"perturbations/{key}": figure for key, figure in found.items()}
                more["perturbations"] = self.sequences.details
        if out and not brief:
            world.from_leader(lambda: self._write_results(results, out, seconds * world.size))
        return report.model_copy(update=more)

    def _report(self, results: Mapping[str, SetResults], plan: Plan, model: ModelDetails) -> Report:
        suite = self.suite
        figures = {named.name: set_figures(named, results[named.name], results["clean"], plan) for named in suite.sets}
        details = {named.name: set_details(named, results[named.name], plan) for named in suite.sets}
        corruptions = None
        if suite.corrupted:
            figures["corruptions"], corruptions, overall = pool(suite, results, figures, plan, self.baseline)
            details |= {"corruptions": overall} if overall else {}
        installed = {
            found.name.lower().replace("-", "_"): found.version
            for found in chain.from_iterable(distributions(name=name) for name in _PACKAGES)
        }
        return Report(
            metrics={f"{name}/{key}": figure for name, found in figures.items() for key, figure in found.items()},
            sets=details,
            classes=list(suite.clean.images.classes),
            model=model,
            threat=plan.settings.threat,
            corruptions=corruptions,
            seed=plan.settings.seed,
            config=plan.settings.model_dump(mode="json"),
            versions={"python": platform.python_version(), **installed},
        )

    def _measure_baseline(self, world: World, out: Path | None) -> None:
        if self._baseline_network is None:
            return
        (name, network), self._baseline_network = self._baseline_network, None
        plain = Plan(EvaluationSettings(seed=self.plan.settings.seed, evaluation=self.plan.settings.evaluation), (), ())
        suite = replace(self.suite, sets=[replace(named, measured=0) for named in self.suite.sets])
        with _examined(network, world.device):
            results, _ = Loop(
                network, plain, suite, world, store=self._store(network, plain, world, out), out=None
            ).run()
        report = self._report(results, plain, ModelDetails(source=name, sha256=weights_digest(network)))
        self.baseline = baselines.from_report(report, self.suite, name=name)

    def _store(self, network: nn.Module, plan: Plan, world: World, out: Path | None) -> Store | None:
        # Nothing can tell whether a user's attack is still the one that found the stored results.
        if out is None or plan.custom_attacks:
            return None
        # The same weights may sit in other code, which only running it shows.
        probe = self.suite.clean.images.batch(slice(0, 2)).images.to(world.device)
        with torch.no_grad():
            behaviour = network(probe).tolist()
        measures = plan.settings.model_dump(include={"seed", "threat", "bounds", "certify", "attack", "scenario"})
        versions = [found.version for name in _PACKAGES for found in distributions(name=name)]
        return Store(out / PROGRESS_FOLDER, short_hash(weights_digest(network), behaviour, measures, versions))

    def _masking(self, loop: Loop) -> list[MaskingSign]:
        settings, clean, threat = self.plan.settings, self.suite.clean.images, self.plan.attacked_threat
        assert threat
        examiner = loop.examiner(clean.competing)
        batch = (
            clean.sample(min(MASKING_SAMPLE, loop.fits), seed=settings.seed).batch(slice(None)).to(loop.world.device)
        )
        own = batch._replace(labels=torch.searchsorted(examiner.competing, batch.labels))
        signs = check_masking(examiner.victim, own, threat, settings.attack, seed=settings.seed)
        return [MaskingSign(**sign._asdict()) for sign in signs]

    def _write_results(self, results: Mapping[str, SetResults], out: Path, seconds: float) -> None:
        plan = self.plan
        for name, found in results.items():
            path = out / RESULTS_FOLDER / f"{name}.csv"
            found.write_csv(path, certified=bool(plan.certified_threat), attacked=bool(plan.attacked_threat))
            if plan.sigma and plan.certified_threat and (measures := found.measures) is not None:
                columns = map(torch.from_numpy, (measures.index, measures.label, measures.prediction, measures.radius))
                each = seconds / sum(len(found.answers) for found in results.values())
                named = dict(zip(("indices", "labels", "prediction", "radius"), columns, strict=True))
                write_cohen_log(path.with_suffix(".tsv"), **named, seconds=each)


def forget_progress(out: Path) -> None:
    """Drop the finished pieces, once the report that they led to is written."""
    shutil.rmtree(out / PROGRESS_FOLDER, ignore_errors=True)


def device_of(network: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), torch.device("cpu"))


@contextmanager
def _examined(network: nn.Module, device: torch.device) -> Iterator[None]:
    home = device_of(network)
    with torch.inference_mode(False), as_deployed(network.to(device)):
        try:
            yield
        finally:
            network.to(home)
