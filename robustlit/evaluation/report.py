"""The one record from which the terminal table, report.json, report.html and W&B are all made."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer

from robustlit.errors import InputError
from robustlit.measures import Estimate, Measure, measure_of
from robustlit.schema import Schema
from robustlit.threat import Threat

SCHEMA_VERSION = 1
Status = Literal["refuted", "unmet", "proved", "unrefuted", "untested"]
"""Where two evaluations of a claim differ, the earlier of these counts."""
SavedEstimate = Annotated[Estimate, PlainSerializer(Estimate._asdict)]
"""In a file it is a group of keys."""


def _later(default: Any) -> Any:
    """A field that is saved only when it is used, so that an older report is written back as it was read."""
    return Field(default, exclude_if=lambda value: not value)


class CurvePoint(Schema):
    radius: float
    certified_accuracy: SavedEstimate


class ConfusedPair(Schema):
    label: str
    prediction: str
    count: int
    certified: int | None = None
    """How many of these mistakes carry a certificate."""


class PairRisk(Schema):
    """Of ``n`` images of the source, ``reached`` were attacked into the target and ``open`` were not ruled out."""

    source: str
    target: str
    n: int
    reached: int | None
    open: int | None


class GroupDetails(Schema):
    need: int | None
    """None for a lone attacker."""
    reuse: bool = False
    must_include: list[str] = []
    trials: int
    risks: list[PairRisk]


class MaskingSign(Schema):
    """The outcome of one check for masked gradients."""

    check: str
    found: bool
    detail: str


class SetDetails(Schema):
    kind: Literal["clean", "shift", "corruption"]
    origin: dict[str, Any]
    """``name``, ``path``, ``split``, ``notes``, as far as they apply."""
    generated: bool = False
    """Made by robustlit, so its figures are not leaderboard figures."""
    fingerprint: str
    """Equal only for the same images, labels and sample."""
    digest: str = ""
    """Equal for any sample of the same images, and any seed of the same corruption."""
    size: int
    """Images in the whole set; each figure says how many it used."""
    proved_by: dict[str, int] = {}
    broken_by: dict[str, int] = {}
    curve: list[CurvePoint] = []
    class_accuracy: dict[str, SavedEstimate] = {}
    confused_pairs: list[ConfusedPair] = []
    groups: dict[str, GroupDetails] = {}


class ModelDetails(Schema):
    source: str
    """What the user named."""
    sha256: str
    """Of the checkpoint file, or of the weights where there is no file."""
    weights: str | None = None
    """The hash of the network's tensors as it ran, which a normalisation or a choice among weights changes."""
    method: str | None = None
    """The training method, where known."""
    engine: str | None = None
    """The bound engine that trained it, in the report of that training."""
    step: int | None = None


class CertifierDetails(Schema):
    method: str
    """A bound method, ``auto`` for their cascade, or ``smoothing``."""
    engine: str | None = None
    precision: str
    sigma: float | None = None
    n: int | None = None
    alpha: float | None = None


class OutsideAttack(Schema):
    """A custom attack, or the official AutoAttack."""

    name: str
    points: int
    """How many it returned, over all sets."""
    thrown_out: int
    """Those that were NaN or outside the ball."""


class Escalation(Schema):
    """How the survivors of one set, or of the corrupted sets together, fared against stronger searches."""

    set: str
    survivors: int
    """Images with a goal that the default suite had not met and no proof ruled out."""
    sampled: int
    fell: int
    """Those of the sample on which the stronger searches met such a goal."""
    escalated_to: str | None = None
    """The suite that every survivor then met, if enough fell to matter."""
    fell_in_all: int


class AttackDetails(Schema):
    suite: str
    """The one that was asked for. ``name`` says what ran."""
    eps: float
    """The radius of every attacked figure. Past the threat's, they and the certified ones are not one bracket."""
    masking: list[MaskingSign] = []
    ran: str | None = _later(None)
    """In words, where that is not just the suite as documented."""
    outside: list[OutsideAttack] = _later([])
    escalations: list[Escalation] = _later([])

    @property
    def name(self) -> str:
        return self.ran or ("custom" if self.suite == "none" else self.suite)


class CorruptionDetails(Schema):
    source: str
    generated: bool
    partial: bool = False
    """Some of the family's corruptions or severities are missing."""
    categories: dict[str, str] = {}
    """From each corruption that is averaged to its category; extras are absent."""
    baseline: str | None = None


class PerturbationDetails(Schema):
    source: str
    generated: bool
    partial: bool = False


class Verdict(Schema):
    """A claim, and what this evaluation makes of it."""

    claim: dict[str, Any]
    status: Status
    reason: str


class Snapshot(Schema):
    """The figures of one checkpoint of a run."""

    checkpoint: str
    step: int
    metrics: dict[str, SavedEstimate]


class Picture(Schema):
    kind: Literal["corruption", "incorrect_certified", "attack", "impersonation"]
    set: str
    index: int
    label: str
    prediction: str
    png: str
    """Base64."""
    original_png: str | None = None
    """The image before the attack."""
    scenario: str | None = None


class Findings(Schema):
    """What an evaluation measured, whatever the model is called and whatever is claimed of it."""

    metrics: dict[str, SavedEstimate]
    measures: dict[str, Measure] = _later({})
    """Those of the user's metrics and of attacks' costs, by their keys within a set."""
    sets: dict[str, SetDetails]
    classes: list[str]
    threat: Threat | None = None
    certifier: CertifierDetails | None = None
    attack: AttackDetails | None = None
    corruptions: CorruptionDetails | None = None
    perturbations: PerturbationDetails | None = None
    warnings: list[str] = []
    seed: int
    pictures: list[Picture] = Field([], exclude=True)
    """Users' images, kept out of report.json so that it can be shared."""

    def measure(self, key: str) -> Measure:
        return measure_of(key, self.measures)


class Report(Findings):
    schema_version: Literal[1] = Field(1, alias="schema")
    model: ModelDetails
    claims: list[Verdict] = []
    history: list[Snapshot] = []
    config: dict[str, Any] = {}
    versions: dict[str, str] = {}

    @classmethod
    def read(cls, path: Path, pictures: Sequence[Picture] = ()) -> Self:
        """The report in a report.json, or in a run folder. Its pictures are kept elsewhere."""
        file = path / "report.json" if path.is_dir() else path
        try:
            tree = json.loads(file.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is cut off, or is not JSON") from error
        if isinstance(tree, dict):
            if isinstance(version := tree.get("schema"), int) and version > SCHEMA_VERSION:
                raise InputError(f"{file} has the newer format {version}; upgrade robustlit to read it")
            tree["pictures"] = pictures
        return cls.parse(tree, source=f"{file} is not a robustlit report")
