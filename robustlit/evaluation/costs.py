"""What an attack costs: gradients for an image, and the attempts that a team needs (Lin et al., NDSS 2024)."""

import torch
from torch import Tensor

from robustlit.attacks.teams import attempts_to_win, costs_by, success_prior
from robustlit.evaluation.figures import in_sample, players
from robustlit.evaluation.plan import Plan
from robustlit.evaluation.results import SetResults
from robustlit.evaluation.sets import NamedSet
from robustlit.measures import Estimate, Measure


def cost_measures(plan: Plan) -> dict[str, Measure]:
    """Those that were asked for. Listing the stages is asking what they cost."""
    titles = {"gradients": "Gradients an image"} if plan.settings.evaluation.stages and plan.attacks else {}
    for game in (game for game in plan.named_games if game.need):
        for strategy in plan.settings.attack.teams:
            titles[f"group/{game.name}/attempts_{strategy}"] = f"{game.name}: attempts, {strategy}"
    return {key: Measure(title=title, format=".1f", needs=("attack",)) for key, title in titles.items()}


def cost_figures(named: NamedSet, whole: SetResults, plan: Plan) -> dict[str, Estimate]:
    """A team's figure is the mean over the trials that it can win, and is absent where there is none."""
    if whole.verdicts is None or named.corruption:
        return {}
    settings, figures = plan.settings, {}
    if "gradients" in cost_measures(plan) and (sampled := in_sample(named, whole).verdicts):
        figures["gradients"] = Estimate(float(sampled.gradients.mean()), len(sampled))
    for game in (game for game in plan.named_games if game.need and settings.attack.teams):
        found = players(game, named, whole.verdicts, plan)
        reached, labels, losses = map(torch.from_numpy, (found.reached, found.label, found.team_losses))
        if not torch.isin(game.sources.nonzero(), labels).all():
            continue
        for strategy in settings.attack.teams:
            costs = costs_by(strategy, losses, _failures_elsewhere(reached, labels))
            attempts = attempts_to_win(
                game, reached, labels, costs, trials=settings.evaluation.trials, seed=settings.seed
            )
            if len(attempts):
                figure = Estimate(float(attempts.double().mean()), int(game.sources[labels].sum()))
                figures[f"group/{game.name}/attempts_{strategy}"] = figure
    return figures


def _failures_elsewhere(reached: Tensor, labels: Tensor) -> Tensor:
    """(N, K) how often each pair failed in the other half of the image's class, so that no image foretells itself."""
    odd = torch.nn.functional.one_hot(labels).cumsum(dim=0).gather(1, labels[:, None])[:, 0] % 2 == 1
    priors = torch.stack([success_prior(reached[half], labels[half]) for half in (odd, ~odd)])
    return 1 - priors[odd.long(), labels]
