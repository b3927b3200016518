"""Group-based robustness: the attacks, the team strategies and the two defences, each against its baseline."""

import logging
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from torch import Tensor, nn

from benchmarks.harness import argument_parser, print_table
from benchmarks.passes import count_passes
from robustlit.attacks import Outcome, Victim, attack, reach
from robustlit.attacks.baselines import every_target, one_search, random_target
from robustlit.attacks.teams import STRATEGIES, attempt_costs, attempts_to_win, success_prior
from robustlit.certify import Verifier
from robustlit.data import Batch, ImageSet, load_test_set, load_training_sets, pin_splits
from robustlit.data.datamodule import ImageDataModule
from robustlit.metrics import GroupRobustness
from robustlit.models import build_network
from robustlit.modules import build_module
from robustlit.scenario import Game, load_scenario
from robustlit.settings.attack import AttackSettings
from robustlit.settings.certify import BoundsSettings
from robustlit.settings.data import DataSettings
from robustlit.settings.methods import Adversarial, CrownIbp, GroupAdversarial, GroupCertified, Method
from robustlit.settings.model import ModelSettings
from robustlit.threat import Threat

SEEDS = (0, 1, 2)
TRAINING_ATTACK_STEPS = 5
SEARCH_STEPS = 50
WEIGHTS = (1.0, 3.0, 9.0)
PAPER: dict[str, Any] = {"penalty": "mdtrain", "nudge": 0, "target_weight": 1, "target_margin": 0, "weight": 0.5}


class Source(NamedTuple):
    settings: DataSettings
    steps: int
    """Of the optimiser, for every method."""
    attackers: int = 250
    """The most source images that are attacked for a seed; each seed draws its own."""


def sources(folder: Path) -> dict[str, Source]:
    faces = DataSettings(path=str(folder / "orl-faces.zip"), size=(28, 24), holdout=0.3, validation=0.3, batch_size=32)
    # Every fifth of a sign's 30 frames is in the sample.
    signs = DataSettings(path=str(folder / "gtsrb-sample.npz"), block=6, validation=0.15, batch_size=64)
    return {
        "badges": Source(DataSettings(name="badges", batch_size=64), 800),
        "faces": Source(faces, 300),
        "signs": Source(signs, 600, attackers=120),
    }


@dataclass(frozen=True)
class Case:
    source: str
    scenario: str
    eps: float
    certified_eps: float | None
    folder: Path = Path()

    def title(self, eps: float) -> str:
        return f"{self.source}, {self.scenario}, {eps:.3g}"

    def images(self, split: str) -> ImageSet:
        return splits(self.folder, self.source)[split]

    def game(self, seed: int) -> Game:
        game = load_scenario(self.scenario).resolve(self.images("train").classes)
        if self.source != "faces":
            return game
        # With three test images a person, each seed casts ten other people, lest all three judge the same 15 images.
        return replace(game, pairs=game.pairs.roll((10 * seed, 10 * seed), dims=(0, 1)))

    def attackers(self, split: str, game: Game, seed: int) -> Batch:
        images, most = self.images(split), sources(self.folder)[self.source].attackers
        return images.subset(game.sources[images.labels]).sample(most, seed=seed).batch(slice(None))


CASES = (
    Case("badges", "exam", 0.2, 0.15),
    Case("faces", "bank", 16 / 255, 12 / 255),
    Case("faces", "bank", 24 / 255, None),
    Case("signs", "traffic_signs", 8 / 255, 8 / 255),
)


@cache
def splits(folder: Path, source: str) -> dict[str, ImageSet]:
    """The same for all seeds, so that no seed's test image is another's validation image."""
    settings = pin_splits(sources(folder)[source].settings, seed=0)
    train, validation = load_training_sets(settings, seed=0)
    return {"train": train, "validation": validation, "test": load_test_set(settings, classes=train.classes)}


class Trained(NamedTuple):
    network: nn.Module
    passes: int
    """Images that went through it forward and backward."""


def trained(case: Case, method: Method, eps: float, seed: int) -> Trained:
    """The weights of the last step: all methods get the same network, batches, optimiser and number of steps."""
    return _trained(case.folder, case.source, case if method.needs_scenario else None, method, eps, seed)


@cache
def _trained(folder: Path, source: str, case: Case | None, method: Method, eps: float, seed: int) -> Trained:
    (settings, steps, _), train = sources(folder)[source], splits(folder, source)["train"]
    std, mean = torch.std_mean(train.sample(2000, seed=0).batch(slice(None)).images, dim=(0, 2, 3))
    torch.manual_seed(seed)
    network = build_network(ModelSettings(), shape=train.shape, classes=len(train.classes), mean=mean, std=std)
    game, bounds = case.game(seed) if case else None, BoundsSettings(engine="native")
    module = build_module(network, method, threat=Threat(eps=eps), game=game, bounds=bounds, seed=seed)
    data = ImageDataModule(settings, seed=seed, sets=(train, train.subset(slice(0))))
    trainer = Trainer(max_steps=steps, accelerator="cpu", barebones=True)
    with count_passes(network) as passes:
        trainer.fit(module, datamodule=data)
    return Trained(network.eval(), passes.gradient)


PGD_TRAINING = Adversarial(steps=TRAINING_ATTACK_STEPS, ramp=GroupAdversarial().ramp)
"""With the shorter ramp of the group methods."""


class Score(NamedTuple):
    accuracy: float
    target_accuracy: float
    wins: float
    """The share of trials that the attacker wins, or under certification that no proof denies them."""
    lone_wins: float
    """The same for one attacker, where the scenario has a team."""


Finder = Callable[[nn.Module, Batch, Game, Threat, int], Tensor]


def attacked(network: nn.Module, batch: Batch, game: Game, threat: Threat, seed: int, *, suite: str) -> Tensor:
    arguments = (Victim(network), batch, game.pairs[batch.labels], threat, AttackSettings(suite=suite))
    if game.need:
        return reach(*arguments, seed=seed).pairs
    return attack(*arguments, seed=seed).prediction[:, None] == torch.arange(len(game.pairs))


def unproved(network: nn.Module, batch: Batch, game: Game, threat: Threat, seed: int) -> Tensor:
    verifier = Verifier(network, batch.images.shape[1:])
    return ~verifier.certify(batch.images, threat, targets=game.pairs[batch.labels]).ruled_out


def score(case: Case, method: Method, eps: float, seed: int, split: str, find: Finder) -> Score:
    network, game = trained(case, method, eps, seed).network, case.game(seed)
    images, labels, _ = case.images(split).batch(slice(None))
    with torch.no_grad():
        correct = (network(images).argmax(dim=1) == labels).double()
    attackers = case.attackers(split, game, seed)
    reachable, wins = find(network, attackers, game, Threat(eps=eps), seed), []
    for played in (game, replace(game, need=None)):
        metric = GroupRobustness(played, seed=seed)
        metric.update(reachable, attackers.labels, attackers.indices)
        wins.append(1 - float(metric.compute()))
    return Score(float(correct.mean()), float(correct[game.targets[labels]].mean()), *wins)


def percent(shares: Iterable[float]) -> str:
    """The mean, and each seed's figure."""
    values = [100 * share for share in shares]
    each = f" ({', '.join(f'{value:.0f}' for value in values)})" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{each}"


def goals(case: Case) -> Iterator[Sequence[object]]:
    """Each search has the same APGD steps, against the networks of PGD training."""
    searches: dict[str, Callable[..., Outcome]] = {
        "every target": partial(every_target, stop_at_win=False),
        "every target, until one wins": every_target,
        "one random target": random_target,
        "MDMAX": partial(one_search, loss="mdmax"),
        "MDMUL": partial(one_search, loss="mdmul"),
    }
    wins, costs, sizes = dict.fromkeys(searches, 0), dict.fromkeys(searches, 0), []
    for seed in SEEDS:
        network, game = trained(case, PGD_TRAINING, case.eps, seed).network, case.game(seed)
        batch = case.attackers("test", game, seed)
        targets = game.pairs[batch.labels]
        sizes += targets.sum(dim=1).tolist()
        for name, search in searches.items():
            with count_passes(network) as passes:
                outcome = search(Victim(network), batch, targets, Threat(eps=case.eps), steps=SEARCH_STEPS, seed=seed)
            wins[name] += int(outcome.won.sum())
            costs[name] += passes.gradient
    for name in searches:
        found, saving = wins[name] / wins["every target"], costs["every target"] / costs[name]
        row = (f"{wins[name]} of {len(sizes)}", f"{found:.1%}", f"{saving:.1f}")
        yield case.title(case.eps), f"{statistics.mean(sizes):.1f}", name, *row


def teams(case: Case) -> Iterator[Sequence[object]]:
    """Mean attempts on the winnable trials of all seeds, against the networks of PGD training."""
    threat, trials = Threat(eps=case.eps), 300
    attempts: dict[tuple[bool, str], list[Tensor]] = {(skip, name): [] for skip in (False, True) for name in STRATEGIES}
    for seed in SEEDS:
        network, game = trained(case, PGD_TRAINING, case.eps, seed).network, replace(case.game(seed), need=3)
        known, batch = (case.attackers(split, game, seed) for split in ("validation", "test"))
        prior = success_prior(attacked(network, known, game, threat, seed, suite="pgd"), known.labels)
        reachable = attacked(network, batch, game, threat, seed, suite="pgd")
        for name in STRATEGIES:
            costs = attempt_costs(
                name, Victim(network), batch, game.pairs[batch.labels], threat, prior=prior, seed=seed
            )
            for skip in (False, True):
                play = partial(attempts_to_win, trials=trials, seed=seed, skip_useless=skip)
                attempts[skip, name].append(play(game, reachable, batch.labels, costs))
    winnable = percent(len(counts) / trials for counts in attempts[False, "random"])
    for skip in (False, True):
        means = [float(torch.cat(attempts[skip, name]).double().mean()) for name in STRATEGIES]
        yield case.title(case.eps), winnable, "yes" if skip else "no", *means, min(means) / means[0]


class Contest(NamedTuple):
    baseline: Method
    defence: Method
    radius: Callable[[Case], float | None]
    on_validation: Finder
    on_test: Finder
    variants: Mapping[str, Method] = {}
    """Further points for the curve."""


CONTESTS = {
    "adversarial": Contest(
        PGD_TRAINING,
        GroupAdversarial(steps=TRAINING_ATTACK_STEPS),
        lambda case: case.eps,
        partial(attacked, suite="pgd"),
        partial(attacked, suite="strong"),
        {"the paper's loss": GroupAdversarial(steps=TRAINING_ATTACK_STEPS, **PAPER)},
    ),
    "certified": Contest(
        CrownIbp(),
        GroupCertified(),
        lambda case: case.certified_eps,
        unproved,
        unproved,
        {"crown_ibp, half clean": CrownIbp(kappa_end=0.5)},
    ),
}


def choose_weight(case: Case, contest: Contest, eps: float) -> tuple[Method, list[Sequence[object]]]:
    """On the first seed's validation images: the fewest wins at no loss of either accuracy, else the least loss."""
    judge = partial(score, case, eps=eps, seed=SEEDS[0], split="validation", find=contest.on_validation)
    methods = {weight: contest.defence.model_copy(update={"weight": weight}) for weight in WEIGHTS}
    baseline, curve = judge(contest.baseline), {weight: judge(method) for weight, method in methods.items()}

    def cost(weight: float) -> tuple[float, ...]:
        own = curve[weight]
        lost = max(baseline.accuracy - own.accuracy, baseline.target_accuracy - own.target_accuracy, 0)
        return lost, own.wins, own.lone_wins

    chosen = min(WEIGHTS, key=cost)
    scores = {contest.baseline.name: baseline} | {name: judge(method) for name, method in contest.variants.items()}
    scores |= {f"weight {weight:g}{' (chosen)' * (weight == chosen)}": curve[weight] for weight in WEIGHTS}
    return methods[chosen], [(case.title(eps), name, *(percent([x]) for x in own)) for name, own in scores.items()]


def defences(cases: Sequence[Case], kind: str) -> None:
    contest, curves, results = CONTESTS[kind], [], []
    for case in cases:
        if (eps := contest.radius(case)) is None:
            continue
        defence, curve = choose_weight(case, contest, eps)
        curves += curve
        for method in (contest.baseline, defence):
            scores = [score(case, method, eps, seed, "test", contest.on_test) for seed in SEEDS]
            results.append((case.title(eps), method.name, *map(percent, zip(*scores, strict=True))))
        if kind == "adversarial":  # the count does not see bounds
            theirs, ours = (trained(case, method, eps, SEEDS[0]).passes for method in (contest.baseline, defence))
            print(f"{case.title(eps)}: the defence trains with {ours / theirs:.2f} of the baseline's gradient passes")
    header = ("Case", "Method", "Accuracy", "Target accuracy", "Wins", "Lone wins")
    print_table(f"Group {kind} training: the trade-off on validation images", header, curves)
    print_table(f"Group {kind} training: test images", header, results)


def main() -> None:
    parts = (*CONTESTS, "goals", "teams")
    parser = argument_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sets", nargs="+", choices=["badges", "faces", "signs"], default=["badges", "faces", "signs"])
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    cases = [replace(case, folder=arguments.data) for case in CASES if case.source in arguments.sets]
    for kind in CONTESTS:
        if kind in arguments.parts:
            defences(cases, kind)
    if "goals" in arguments.parts:
        header = ("Case", "Targets", "Search", "Wins", "Of every target's", "Times fewer passes")
        print_table("One search for all targets", header, chain.from_iterable(map(goals, cases)))
    if "teams" in arguments.parts:
        columns = ("Case", "Winnable", "Skips", *STRATEGIES, "Best / random")
        print_table("Attempts of a team that needs three targets", columns, chain.from_iterable(map(teams, cases)))


if __name__ == "__main__":
    main()
