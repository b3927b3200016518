"""The one loop: test sets and measures in, per-image results out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from robustlit.data import Batch, ImageSet
from robustlit.errors import RobustlitError, SoundnessError
from robustlit.evaluation.examiner import Counterexample, Examined, Examiners, Harder
from robustlit.evaluation.gallery import Gallery
from robustlit.evaluation.journal import Journal, Piece
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.processes import Processes
from robustlit.evaluation.report import Picture
from robustlit.evaluation.results import Predictions, SetResults, Verdicts
from robustlit.evaluation.sets import EvaluationSets, NamedSet
from robustlit.files import replacing
from robustlit.progress import progress_bar
from robustlit.seeding import derive_seed


class Task(NamedTuple):
    """Some rows of sets that share their source images."""

    sets: Sequence[NamedSet]
    start: int
    stop: int
    measure: bool

    @property
    def key(self) -> tuple[object, ...]:
        indices = self.sets[0].images.indices[self.start : self.stop].tolist()
        return [(named.name, named.fingerprint) for named in self.sets], indices, self.measure

    @property
    def size(self) -> int:
        return len(self.sets) * (self.stop - self.start)


class Revisit(NamedTuple):
    """Some measured images of one or more sets, with their results so far."""

    sets: Sequence[NamedSet]
    earlier: Sequence[Verdicts]
    stage: Harder

    @property
    def key(self) -> tuple[object, ...]:
        indices = [own.index.tolist() for own in self.earlier]
        return [(named.name, named.fingerprint) for named in self.sets], indices, self.stage

    @property
    def size(self) -> int:
        return sum(map(len, self.earlier))

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Each set's rows in the batch."""
        return list(pairwise(accumulate(map(len, self.earlier), initial=0)))


Work = TypeVar("Work", Task, Revisit)


class Loop:
    """Runs one classifier over the sets. The tasks are the same for any number of processes, and so are the results."""

    def __init__(
        self,
        examiner: Examiners,
        suite: EvaluationSets,
        processes: Processes,
        *,
        journal: Journal | None = None,
        out: Path | None = None,
    ) -> None:
        self.examiner, self.suite, self.processes, self.journal, self.out = examiner, suite, processes, journal, out
        clean, self.plan = suite.clean.images, examiner.plan
        self.batch_size = self.plan.settings.evaluation.batch_size or _default_batch_size(clean.shape, self.plan)
        self.fits = self.batch_size
        self.gallery = Gallery(clean.classes, self.plan.named_games)
        self._read = lru_cache(maxsize=1)(self._read_rows)

    def run(self) -> tuple[dict[str, SetResults], list[Picture]]:
        """Each set's results in the order of its images' indices, on every process."""
        pieces = [piece for share in self.processes.gather(self._run_share) for piece in share]
        parts: dict[str, list[Predictions]] = defaultdict(list)
        for piece in pieces:
            rows = len(piece.results) // len(piece.sets)
            for place, name in enumerate(piece.sets):
                parts[name].append(piece.results[place * rows : (place + 1) * rows])
        results = {named.name: SetResults.of(parts[named.name]) for named in self.suite.sets}
        return results, [picture for piece in pieces for picture in piece.pictures]

    def revisit(self, earlier: Mapping[str, Verdicts], stage: Harder) -> tuple[dict[str, Verdicts], list[Picture]]:
        """Attack some images again. Returns their new results, on every process."""
        revisits, size = list(self._revisits(earlier, stage)), self.processes.size
        mine = revisits[self.processes.rank :: size]
        shares = self.processes.gather(lambda: self._finish(mine, self._run_revisit, "Attacking harder"))
        pieces = [shares[number % size][number // size] for number in range(len(revisits))]
        parts: dict[str, list[Predictions]] = defaultdict(list)
        for revisit, piece in zip(revisits, pieces, strict=True):
            for named, (start, stop) in zip(revisit.sets, revisit.spans, strict=True):
                parts[named.name].append(piece.results[start:stop])
        results = {name: Verdicts.join(found) for name, found in parts.items()}
        return results, [picture for piece in pieces for picture in piece.pictures]

    def _run_share(self) -> list[Piece]:
        chunks = list(self._chunks())
        tasks = [task for chunk in chunks for task in chunk]
        # A process keeps a chunk's tasks together, to decode it once, unless that would leave others idle.
        shares = chunks if len(chunks) >= 8 * self.processes.size else [[task] for task in tasks]
        mine = [task for share in shares[self.processes.rank :: self.processes.size] for task in share]
        return self._finish(mine, self._run_task, "Evaluating")

    def _finish(self, tasks: Sequence[Work], run: Callable[[Work], Piece], title: str) -> list[Piece]:
        pieces = []
        with progress_bar(title, total=sum(task.size for task in tasks), show=self.processes.leads) as bar:
            for task in tasks:
                if (piece := self.journal.load(task.key) if self.journal else None) is None:
                    piece = run(task)
                    if self.journal:
                        self.journal.save(task.key, piece)
                pieces.append(piece)
                bar.update(task.size)
        return pieces

    def _chunks(self) -> Iterator[list[Task]]:
        """The tasks on each run of source images."""
        families: dict[ImageSet, list[NamedSet]] = defaultdict(list)
        for named in self.suite.sets:
            families[named.images].append(named)
        for sets in families.values():
            edges = sorted({0, *(edge for named in sets for edge in (named.measured, named.count))})
            starts = [start for low, high in pairwise(edges) for start in range(low, high, self.batch_size)]
            for start, stop in pairwise([*starts, edges[-1]]):
                measured = [named for named in sets if start < named.measured]
                classified = [named for named in sets if named.measured <= start < named.count]
                tasks = [Task(pack, start, stop, True) for pack in self._packs(measured, stop - start)]
                yield tasks + [Task(classified, start, stop, False)] * bool(classified)

    def _packs(self, sets: Sequence[NamedSet], rows: int) -> list[Sequence[NamedSet]]:
        """Small samples of several sets share a batch."""
        step = max(self.batch_size // rows, 1)
        return [sets[first : first + step] for first in range(0, len(sets), step)]

    def _revisits(self, earlier: Mapping[str, Verdicts], stage: Harder) -> Iterator[Revisit]:
        """Full batches, which sets share as long as the same classes compete in them."""
        sets: list[NamedSet] = []
        parts: list[Verdicts] = []
        for named in (named for named in self.suite.sets if named.name in earlier):
            left = earlier[named.name]
            while len(left):
                room = self.batch_size - sum(map(len, parts))
                if sets and (not room or sets[0].images.competing != named.images.competing):
                    yield Revisit(sets, parts, stage)
                    sets, parts, room = [], [], self.batch_size
                sets.append(named)
                parts.append(left[:room])
                left = left[room:]
        if sets:
            yield Revisit(sets, parts, stage)

    def _run_task(self, task: Task) -> Piece:
        source, rows = task.sets[0].images, task.stop - task.start
        examiner, results, pictures = self.examiner(source.competing), [], []
        for pack in self._packs(task.sets, rows):
            batches = [named.finish(self._read(source, task.start, task.stop)) for named in pack]
            findings = self._examine(
                pack, batches, lambda b, streams, _: examiner.examine(b, streams, measure=task.measure)
            )
            results.append(findings.results)
            pictures += self._keep(pack, batches, findings)
        return Piece([named.name for named in task.sets], type(results[0]).join(results), pictures)

    def _run_revisit(self, revisit: Revisit) -> Piece:
        examiner, earlier = self.examiner(revisit.sets[0].images.competing), Verdicts.join(revisit.earlier)
        batches = []
        for named, own in zip(revisit.sets, revisit.earlier, strict=True):
            indices = torch.tensor(own.index)
            batch = Batch(named.images.read(indices), torch.tensor(own.label), indices)
            batches.append(named.finish(batch.to(self.processes.device)))
        findings = self._examine(
            revisit.sets, batches, lambda b, streams, rows: examiner.revisit(b, streams, earlier[rows], revisit.stage)
        )
        pictures = self._keep(revisit.sets, batches, findings, revisit.stage)
        return Piece([named.name for named in revisit.sets], findings.results, pictures)

    def _examine(
        self, sets: Sequence[NamedSet], batches: Sequence[Batch], work: Callable[[Batch, Tensor, slice], Examined]
    ) -> Examined:
        """Give ``work`` the sets' batches as one, in parts that fit the memory, each with its streams and its rows."""
        # Versions of one image draw apart, so that their smoothing certificates fail independently.
        streams = torch.cat([own.indices + _stream_offset(named) for named, own in zip(sets, batches, strict=True)])
        batch = Batch(*map(torch.cat, zip(*batches, strict=True)))
        parts: list[Examined] = []
        done = 0
        while done < len(streams):
            rows = slice(done, min(done + self.fits, len(streams)))
            try:
                parts.append(work(batch.rows(rows), streams[rows], rows))
                done = rows.stop
            except torch.OutOfMemoryError as error:
                self.fits = (rows.stop - done) // 2
                if not self.fits:
                    raise RobustlitError("the device's memory does not hold the work on even one image") from error
        return Examined.join(parts)

    def _keep(
        self, sets: Sequence[NamedSet], batches: Sequence[Batch], findings: Examined, stage: Harder | None = None
    ) -> list[Picture]:
        pictures, start = [], 0
        for named, own in zip(sets, batches, strict=True):
            part = findings.rows(start, start := start + len(own.labels))
            self._keep_examples(named, own, part.examples, suffix=f"-{stage}" if stage else "")
            pictures += self.gallery.collect(named, own, part, again=bool(stage))
        return pictures

    def _keep_examples(self, named: NamedSet, batch: Batch, examples: list[Counterexample], *, suffix: str) -> None:
        contradictions = [example for example in examples if example.contradicts_proof]
        if contradictions and self.plan.sigma is None:
            first, path = contradictions[0], (self.out or Path()) / "broken_certificate.npz"
            _save_examples(path, batch, contradictions)
            raise SoundnessError(
                f"{first.attack} broke the certificate of image {int(batch.indices[first.row])} in {named.name}, "
                f"so no figure is reported; the example is in {path}"
            )
        if examples and self.out and self.plan.settings.attack.save:
            path = self.out / "examples" / named.name / f"{int(batch.indices[0])}{suffix}.npz"
            _save_examples(path, batch, examples)

    def _read_rows(self, images: ImageSet, start: int, stop: int) -> Batch:
        return images.batch(slice(start, stop)).to(self.processes.device)


def _default_batch_size(shape: tuple[int, int, int], plan: Plan) -> int:
    # A smoothed image is many draws, and a batch is what an interruption loses.
    return max(1, min(2**22 // math.prod(shape), 256 if plan.sigma else 512))


def _stream_offset(named: NamedSet) -> int:
    return 0 if named.kind == "clean" else derive_seed(named.name) % 2**28 << 32


def _save_examples(path: Path, batch: Batch, examples: list[Counterexample]) -> None:
    own = batch.rows(torch.tensor([example.row for example in examples])).to(torch.device("cpu"))
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(
            file,
            index=own.indices.numpy(),
            label=own.labels.numpy(),
            image=own.images.numpy(),
            example=torch.stack([example.image for example in examples]).numpy(),
            prediction=[example.target for example in examples],
            attack=[example.attack for example in examples],
        )
