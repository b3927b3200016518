"""From the settings to the list of stages that an evaluation runs."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from robustlit.analysis import Guarded, Stage
from robustlit.attacks import stages as attacks
from robustlit.attacks.outside import CustomAttack
from robustlit.attacks.teams import TeamLosses
from robustlit.certify.smoothing.stage import Smoothing
from robustlit.certify.stages import AUTO, CASCADE, stages_for
from robustlit.errors import InputError
from robustlit.plugins import Named, Registry, checked_arguments, import_function, is_reference
from robustlit.settings.attack import AttackSettings
from robustlit.settings.evaluation import EvaluationSettings
from robustlit.threat import NamedThreat

SMOOTHING = Smoothing.name
KEY = "evaluation.stages"

Planned = Stage | str
"""A built-in prover is only a name until there is a network to bound."""


def planned_stages(settings: EvaluationSettings, given: Sequence[CustomAttack]) -> tuple[Planned, ...]:
    """``given`` are attacks of the user's, beside those that the settings name."""
    custom = [*map(custom_attack, settings.attack.custom), *given]
    if settings.threat is None:
        return ()
    if isinstance(settings.threat, NamedThreat):
        raise settings.threat.not_imported()
    if settings.why_unproved and (key := _asks_for_proofs(settings)):
        raise InputError(f"{key} asks for proofs, but {settings.why_unproved}")
    stages = _listed(settings, custom) if settings.evaluation.stages else _by_default(settings, custom)
    return (*stages, *[TeamLosses(settings.attack.draws)] * any("md" in name for name in settings.attack.teams))


def _asks_for_proofs(settings: EvaluationSettings) -> str:
    """The key that does so outright, if any. By default, a threat that no prover takes is only attacked."""
    if any(named.name in (*AUTO, SMOOTHING) for named in settings.evaluation.stages):
        return KEY
    if settings.certify.radii and not settings.evaluation.stages:
        return "certify.radii"
    return "" if settings.certify.method == "auto" else f"certify.method={settings.certify.method}"


def custom_attack(named: Named | str) -> CustomAttack:
    """A function, whose parameters after the first five are its settings, or a class that is made from them."""
    named = Named.parse(named)
    found, key = import_function(named.name), f"attack {named.name}"
    if isinstance(found, type):
        return found(**checked_arguments(found, named.arguments, key=key))
    if not named.arguments:
        return found
    passed = list(inspect.signature(found).parameters)[:5]
    return update_wrapper(partial(found, **checked_arguments(found, named.arguments, key=key, later=passed)), found)


def _by_default(settings: EvaluationSettings, custom: Sequence[CustomAttack]) -> list[Planned]:
    method, attack = "none" if settings.why_unproved else settings.certify.method, settings.attack
    stages: list[Planned] = [] if method == "none" else [SMOOTHING] if settings.sigma else [*stages_for(method)]
    if attack.suite != "none" or custom:
        # A short attack costs less than the cascade's last bound, and leaves it less to do.
        early = method == "auto" and not settings.sigma and attack.suite in ("fgsm", "pgd") and attack.eps is None
        stages.insert(len(stages) - (early and not custom), attacks.suite(attack, custom))
    return stages


def _listed(settings: EvaluationSettings, custom: Sequence[CustomAttack]) -> list[Planned]:
    listed, attack = settings.evaluation.stages, settings.attack
    provers = [SMOOTHING] if settings.sigma else AUTO
    built_in = {
        **{name: partial(_suite, attack, name) for name in attacks.SUITES if name != "none"},
        **{loss: partial(attacks.one_search, loss=loss) for loss in ("mdmax", "mdmul")},
        "apgd": attacks.one_search,
        **{make.__name__: make for make in (attacks.square, attacks.every_target, attacks.random_target)},
    }
    registry = Registry(KEY, Stage, built_in | dict.fromkeys(provers, str))  # type: ignore[type-abstract, arg-type]
    # Where none of our attacks runs, one stands in for the points that a user's throws out.
    ours = any(named.name in built_in for named in listed)
    own = partial(attacks.customs, attack.model_copy(update={"suite": "pgd" if ours else "none"}))

    def build(place: int, named: Named) -> Planned:
        if named.name in (*AUTO, SMOOTHING):
            _check_prover(named, place, smoothed=bool(settings.sigma))
            return named.name
        maker: Any = registry.find(named.name)
        if is_reference(named.name):
            is_stage = isinstance(maker, type) and issubclass(maker, Stage)
            return Guarded(registry.build(named)) if is_stage else own([custom_attack(named)])
        budgets = attack.model_dump(include=set(inspect.signature(maker).parameters), exclude_defaults=True)
        named = Named.parse({**budgets, **named.model_dump()})
        return replace(registry.build(named), title=_title(named), draws=attack.draws)  # type: ignore[type-var]

    stages = [*(build(*entry) for entry in enumerate(listed)), *[own(custom)] * bool(custom)]
    _check_list(settings, stages)
    return stages


def _check_list(settings: EvaluationSettings, stages: Sequence[Planned]) -> None:
    listed, built = settings.evaluation.stages, [stage for stage in stages if isinstance(stage, Stage)]
    proves = any(name in stages for name in (*CASCADE, SMOOTHING)) or any(stage.proves for stage in built)
    for named in (named for named in listed if listed.count(named) > 1):
        raise InputError(f"{KEY} lists {named.name} twice, which would find the same; attack.restarts tries new starts")
    if not proves and (len(built) < len(stages) or settings.certify.radii):
        raise InputError(f"{KEY} lists no bound, which probe, rivals and certify.radii need")
    for stage in (stage for stage in built if stage.proves and settings.sigma):
        raise InputError(f"{KEY}: what is deployed is smoothed, so {stage.name} cannot prove anything of it")
    if settings.attack.eps is not None and all(stage.proves for stage in built):
        raise InputError(f"{KEY} lists no attack, which attack.eps needs")


def _check_prover(named: Named, place: int, *, smoothed: bool) -> None:
    if named.arguments:
        raise InputError(f"{KEY}: {named.name} has no settings of its own; those of proofs are under certify")
    if named.name == SMOOTHING and (place or not smoothed):
        raise InputError(f"{KEY}: smoothing must come first, and needs certify.sigma")
    if named.name != SMOOTHING and smoothed:
        raise InputError(f"{KEY}: {named.name} bounds the network, but what is deployed is smoothed; list smoothing")


def _suite(
    attack: AttackSettings,
    name: str,
    *,
    steps: PositiveInt | None = None,
    restarts: PositiveInt | None = None,
    queries: NonNegativeInt | None = None,
) -> Stage:
    own = {"suite": name, "steps": steps, "restarts": restarts, "queries": queries}
    return attacks.suite(attack.model_copy(update={key: value for key, value in own.items() if value is not None}))


def _title(named: Named) -> str:
    own = ", ".join(f"{key}={value}" for key, value in named.arguments.items())
    return f"{named.name} ({own})" if own else named.name
