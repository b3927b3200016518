"""Mirroring a run to Weights & Biases. The local files are the record, so no failure here ends a run."""

import io
import logging
import os
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from uuid import uuid4

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from robustlit.evaluation.report import Report, Snapshot
from robustlit.reporting import details, tables, wording
from robustlit.reporting.table import Table
from robustlit.settings.wandb import WandbSettings

if TYPE_CHECKING:
    from wandb import Run

STEP = "trainer/global_step"
_log = logging.getLogger(__name__)


def is_first_process() -> bool:
    """Known before the Trainer has started the others."""
    return bool(rank_zero_only(lambda: True)())


@contextmanager
def _survived(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.warning("W&B could not %s (%s); the run goes on, and its files are unaffected", action, _brief(error))


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


class _ForgivingLogger(WandbLogger):
    """Stops logging at the first failure, which would otherwise repeat at every step."""

    working = True

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.working:
            self.working = False
            with _survived("log metrics"):
                super().log_metrics(metrics, step)
                self.working = True

    def log_hyperparams(self, params: Any) -> None:
        with _survived("log hyperparameters"):
            super().log_hyperparams(params)


class Tracker:
    """One W&B run. Every method does nothing without a project, or in a process other than the first.

    With ``resume``, training continues the W&B run that ``out`` last logged to.
    """

    def __init__(
        self,
        settings: WandbSettings,
        out: Path,
        config: Mapping[str, Any],
        job: Literal["train", "evaluate"] = "train",
        *,
        resume: bool = False,
    ) -> None:
        self.settings, self.out, self.config, self.job = settings, out, dict(config), job
        self.logger: Logger | Literal[False] = False
        """For the Trainer. Every process gets one or none does, so that they all reduce the same metrics."""
        self._run: Run | None = None
        mode = settings.mode or os.environ.get("WANDB_MODE", "online")
        if settings.project is None or mode in ("off", "disabled"):
            return
        self.logger = DummyLogger()
        if is_first_process():
            with _survived("start"):
                self._run = self._start(online=mode not in ("offline", "dryrun"), resume=resume)
                self._run.define_metric(STEP)
                self._run.define_metric("*", step_metric=STEP, step_sync=True)
                self.logger = _ForgivingLogger(experiment=self._run, project=settings.project, save_dir=out)
                _log.info("W&B run id: %s", self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish(failed=kind is not None)

    @property
    def id(self) -> str | None:
        """What ``wandb.id`` takes to attach to this run."""
        return self._run.id if self._run else None

    def _start(self, *, online: bool, resume: bool) -> "Run":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.out.mkdir(parents=True, exist_ok=True)
        # Folders are named [offline-]run-DATE_TIME-ID.
        earlier = sorted(self.out.glob("wandb/*run-*/run-*.wandb"), key=lambda file: file.stat().st_mtime)
        ids = [file.stem.removeprefix("run-") for file in earlier]
        offline_ids = [name for name, file in zip(ids, earlier, strict=True) if file.parent.name.startswith("offline")]
        wanted = self.settings.id or os.environ.get("WANDB_RUN_ID") or (ids[-1] if resume and ids else None)
        continues = wanted is not None and (self.job == "evaluate" or wanted in ids)
        if online:
            try:
                if not wandb.login(prompt=False, verify=False):
                    raise wandb.errors.AuthenticationError("no API key; run `wandb login`")
                return self._init("online", wanted, sibling=wanted in offline_ids)
            except Exception as error:
                _log.warning(
                    "W&B is offline (%s). Upload later with `wandb sync` on %s", _brief(error), self.out / "wandb"
                )
                continues = wanted is not None
        return self._init("offline", wanted, sibling=continues)

    def _init(self, mode: Literal["online", "offline"], wanted: str | None, *, sibling: bool) -> "Run":
        """A ``sibling`` has an id of its own, since syncing an offline run overwrites any other with its id."""
        import wandb

        settings, config = self.settings, self.config
        attached = settings.id is not None and not sibling and self.job == "evaluate"
        if sibling:
            config = config | {"attached_to": wanted}
        return wandb.init(
            project=settings.project,
            entity=settings.entity,
            dir=self.out,
            mode=mode,
            id=uuid4().hex[:8] if sibling else wanted,
            resume=None if mode == "offline" else "must" if attached else "allow",
            # The training run keeps its own name, job type and config.
            name=settings.name or (None if attached else self.out.resolve().name),
            job_type=None if attached else self.job,
            config={"evaluation": config} if attached else config,
            group=settings.group or (wanted if sibling else None),
            tags=settings.tags or None,
            reinit="create_new",
            settings=wandb.Settings(
                init_timeout=settings.timeout, finish_timeout=settings.upload_timeout, console="off", quiet=True
            ),
        )

    def log_snapshot(self, snapshot: Snapshot) -> None:
        """Add a checkpoint's figures to the curves, at the step at which it was saved."""
        if self._run is not None:
            with _survived("log a checkpoint's figures"):
                self._run.log({key: figure.value for key, figure in snapshot.metrics.items()} | {STEP: snapshot.step})

    def log_report(self, report: Report) -> None:
        """Put the figures in the summary under their own keys, and log the tables, the charts and the page."""
        if self._run is None:
            return
        with _survived("log the report's figures"):
            summary: dict[str, Any] = {key: figure.value for key, figure in report.metrics.items()}
            generated = [
                name for name in [*wording.main_sets(report), "perturbations"] if wording.is_generated(report, name)
            ]
            self._run.summary.update(summary | {"generated_sets": generated, "model_sha256": report.model.sha256})
        with _survived("log the report's tables"):
            self._run.log(_tables(report))
        with _survived("log the report's charts"):
            self._run.log(_media(report if self.settings.images else report.model_copy(update={"pictures": []})))

    def log_checkpoint(self, path: Path, *, best: bool = False) -> None:
        """Keep a checkpoint as a version of the run's model artifact, if the settings ask for that."""
        if self._run is not None and self.settings.checkpoints:
            with _survived(f"keep {path.name}"):
                aliases = ["latest", "best"] if best else ["latest"]
                self._run.log_artifact(path, name=f"model-{self.id}", type="model", aliases=aliases)

    def finish(self, *, failed: bool = False) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            with _survived("finish"):
                run.finish(exit_code=int(failed))


def _tables(report: Report) -> dict[str, Any]:
    import wandb

    found = tables.main_tables(report) | {
        "corruptions": tables.accuracy_table(report, wording.corrupted_sets(report)),
        "confused_pairs": details.confused_pairs(report, "clean"),
        "masking": details.masking_table(report),
    }
    logged = {f"tables/{key}": wandb.Table([*table.columns], _values(table)) for key, table in found.items() if table}
    figures = [[key, f.value, f.n, *(f.interval or (None, None))] for key, f in report.metrics.items()]
    return logged | {"tables/metrics": wandb.Table(["metric", "value", "n", "low", "high"], figures)}


def _values(table: Table) -> list[list[Any]]:
    numeric = table.numeric
    return [
        [cell.value if number else cell.text for cell, number in zip(row, numeric, strict=True)] for row in table.rows
    ]


def _media(report: Report) -> dict[str, Any]:
    import wandb
    from PIL import Image

    from robustlit.reporting.charts import report_charts
    from robustlit.reporting.page import report_page

    def image(png: bytes, caption: str) -> wandb.Image:
        return wandb.Image(Image.open(io.BytesIO(png)), caption=caption)

    media: dict[str, Any] = {"report": wandb.Html(report_page(report), inject=False, data_is_not_path=True)}
    for name, chart in report_charts(report).items():
        media[f"charts/{name}"] = image(chart.render("png"), chart.title)
    for picture in report.pictures:
        caption = f"{wording.set_label(report, picture.set)}: {picture.label} as {picture.prediction}"
        media.setdefault(f"images/{picture.kind}", []).append(image(b64decode(picture.png), caption))
    return media
