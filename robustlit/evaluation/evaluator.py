"""The one evaluation path, for the command line, for Python and for the checkpoint callback."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from robustlit.attacks import check_masking
from robustlit.certify import as_deployed
from robustlit.data import ImageSet, Preprocessing, load_shift, match_to_model
from robustlit.errors import InputError
from robustlit.evaluation import baselines, sanity
from robustlit.evaluation.assembly import assemble, versions, write_results
from robustlit.evaluation.attack_record import attack_details, thrown_out_warnings
from robustlit.evaluation.escalation import Escalator
from robustlit.evaluation.examiner import Examiners
from robustlit.evaluation.journal import PROGRESS_FOLDER, Journal
from robustlit.evaluation.loop import Loop
from robustlit.evaluation.perturbations import Sequences
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.pooling import NamedBaseline
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import Findings, MaskingSign
from robustlit.evaluation.sets import EvaluationSets, short_hash
from robustlit.evaluation.user_metrics import user_metrics
from robustlit.models import weights_digest
from robustlit.modes import device_of, seeded_globally
from robustlit.seeding import derive_seed
from robustlit.settings.data import SourceSettings
from robustlit.settings.evaluation import EvaluationSettings, check_set_name

RESULTS_FOLDER = "results"
MASKING_SAMPLE = 64


class Evaluator:
    """Test sets and measures, ready for any number of networks over the classes of ``clean``.

    Whatever is wrong with the sets, the scenarios or the baseline is refused here, before any work.
    ``shifts`` and ``attacks`` join those that the settings name. ``cap`` is for cheap curves: it limits every set to a
    seeded sample, on which the attack does not escalate. ``reused`` keeps generated sets from one network to the next.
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
        self.metrics = user_metrics(self.plan, clean.classes)
        reused = reused or bool(cap) or baselines.names_checkpoint(settings.corruptions.baseline)
        self.suite = EvaluationSets.of(clean, shifted, self.plan, source, preprocessing=fit, cap=cap, reused=reused)
        for game in self.plan.games:
            game.check((clean if cap else self.suite.clean.images).labels)
        self.escalates = settings.attack.escalate and not cap
        self.sequences = None
        if settings.perturbations.source != "none":
            if self.plan.sigma:
                raise InputError("perturbation sequences rank logits, and a smoothed classifier has none")
            self.sequences = Sequences(
                settings.perturbations.source, self.suite.clean.sample, source, seed=settings.seed
            )
        self.baseline = baselines.choose(settings.corruptions.baseline, self.suite)
        """What mCE is relative to. A network is measured at the next evaluation."""
        self._checked: tuple[object, Examiners] | None = None

    def check(self, network: nn.Module, device: torch.device | None = None) -> None:
        """Refuse a network, or a certifier for it, before any work. The next call does not probe it again."""
        device = device or device_of(network)
        with _examined(network, device, self.plan.settings.seed):
            examiners = Examiners(network, self.plan, self.suite.clean.images, device)
        self._checked = (network, device, weights_digest(network)), examiners

    def __call__(
        self,
        network: nn.Module,
        *,
        processes: Processes | None = None,
        out: Path | None = None,
        brief: bool = False,
    ) -> Findings:
        """Evaluate a network, and leave it as it was. All the ``processes`` must call this, and get the findings.

        ``out`` receives the per-image results, and keeps finished work until then. ``brief`` is for a point on a
        curve: it writes no results, and skips the checks for masking.
        """
        plan, suite, clean = self.plan, self.suite, self.suite.clean.images
        processes = processes or Processes(device_of(network))
        checked, self._checked = self._checked, None
        if isinstance(self.baseline, baselines.Unmeasured):
            self.baseline = self._measured(self.baseline, processes, out)
        with _examined(network, processes.device, self.plan.settings.seed):
            same = checked and checked[0] == (network, processes.device, weights_digest(network))
            examiners = checked[1] if checked and same else Examiners(network, plan, clean, processes.device)
            loop = Loop(examiners, suite, processes, journal=self._journal(examiners, out), out=None if brief else out)
            warnings = sanity.softmax(examiners.classifier.traits.probabilities, plan)
            if not plan.provers and (reason := plan.settings.why_unproved):
                warnings.append(f"Nothing was proved: {reason}.")
            started = time.perf_counter()
            results, pictures = loop.run()
            escalator = Escalator(loop, results)
            escalations = escalator.run() if self.escalates else []
            results, seconds = escalator.results, (time.perf_counter() - started) * processes.size
            attack = stability = None
            if plan.attacked_threat:
                signs = [] if brief else processes.from_leader(lambda: self._masking(loop))
                attack = attack_details(loop, results, escalations, signs)
                warnings += thrown_out_warnings(attack)
            if self.sequences:
                imagenet = baselines.is_imagenet(suite)
                stability = self.sequences.measure(network, processes, batch_size=loop.fits, imagenet=imagenet)
            findings = assemble(
                results,
                suite,
                plan,
                baseline=self.baseline,
                metrics=self.metrics,
                certifier=examiners.clean.certifier,
                attack=attack,
                stability=stability,
                pictures=pictures + escalator.pictures,
                warnings=warnings,
            )
        if out and not brief:
            processes.from_leader(lambda: write_results(results, suite, plan, out / RESULTS_FOLDER, seconds=seconds))
        return findings

    def _measured(self, baseline: baselines.Unmeasured, processes: Processes, out: Path | None) -> NamedBaseline:
        (name, network), work = baseline, self.plan.settings.evaluation.model_copy(update={"stages": ()})
        plain = Plan(EvaluationSettings(seed=self.plan.settings.seed, evaluation=work))
        suite = replace(self.suite, sets=[replace(named, measured=0) for named in self.suite.sets])
        with _examined(network, processes.device, self.plan.settings.seed):
            examiners = Examiners(network, plain, suite.clean.images, processes.device)
            results, _ = Loop(examiners, suite, processes, journal=self._journal(examiners, out)).run()
        return baselines.from_report(assemble(results, suite, plain), self.suite, name=name)

    def _journal(self, examiners: Examiners, out: Path | None) -> Journal | None:
        network, plan = examiners.classifier.network, examiners.plan
        # Nothing can tell whether a user's stage is still the one that found the stored results.
        if out is None or plan.runs_users_code:
            return None
        # The same weights and code may be set to act otherwise, and perhaps only on attacked or noisy images.
        probe = self.suite.clean.images.batch(slice(0, 2)).images
        noise = torch.randn(probe.shape, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            behaviour = [network(images.to(examiners.device)).tolist() for images in (probe, noise.sigmoid())]
            behaviour += network((probe + noise).to(examiners.device)).tolist() if plan.sigma else []
        groups = dict.fromkeys(("seed", "threat", "bounds", "certify", "attack", "scenario"), True)
        measures = plan.settings.model_dump(include={**groups, "evaluation": {"stages"}})  # type: ignore[arg-type]
        return Journal(out / PROGRESS_FOLDER, short_hash(weights_digest(network), behaviour, measures, versions()))

    def _masking(self, loop: Loop) -> list[MaskingSign]:
        settings, clean, threat = self.plan.settings, self.suite.clean.images, self.plan.attacked_threat
        assert threat
        examiner = loop.examiner.clean
        batch = clean.sample(MASKING_SAMPLE, seed=settings.seed).batch(slice(None)).to(loop.processes.device)
        own = batch._replace(labels=torch.searchsorted(examiner.competing, batch.labels))
        signs = check_masking(examiner.classifier, own, threat, settings.attack, seed=settings.seed, at_once=loop.fits)
        return [MaskingSign(**sign._asdict()) for sign in signs]


@contextmanager
def _examined(network: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    home = device_of(network)
    with (
        torch.inference_mode(False),
        seeded_globally(derive_seed(seed, "evaluation"), device),
        as_deployed(network.to(device)),
    ):
        try:
            yield
        finally:
            network.to(home)
