"""How far a number of draws can reach, known before any is made."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr

from robustlit.certify.smoothing.fixed import FixedTest
from robustlit.certify.smoothing.sequential import SequentialTest
from robustlit.certify.smoothing.tally import SHAVE, proved_radius
from robustlit.errors import InputError
from robustlit.plugins.importing import blamed_on
from robustlit.threat import Threat

_FURTHEST_SIGMAS = 7


def sigma_in_norm(sigma: float, threat: Threat, shape: Sequence[int]) -> float:
    """The largest size at which the threat stays inside an L2 ball of radius sigma."""
    with blamed_on(f"threat {threat.title} failed"):
        if not 0 < (length := float(threat.l2_per_eps(shape))) < math.inf:
            raise ValueError(f"l2_per_eps must be positive and finite, not {length}")
    return sigma / length


def check_radii(
    test: FixedTest | SequentialTest,
    sigma: float,
    threat: Threat,
    shape: Sequence[int],
    *,
    radii: Sequence[float],
    targets: bool,
) -> None:
    """Refuse a radius that ``n`` unanimous votes could not prove, which would read as 0% whatever the model.

    ``shape`` is one image's, and ``targets`` says whether classes are to be ruled out too.
    """
    n, level, unit = test.n, test.radius_level(targets=targets), sigma_in_norm(sigma, threat, shape)
    sigmas = (radius := max([threat.eps, *radii])) / unit
    asked = str(threat.at(radius))
    if unit != sigma:
        asked += f" (L2 radius {sigmas * sigma:.4g} over {math.prod(shape):,} pixel values)"
    if sigmas > _FURTHEST_SIGMAS:
        raise InputError(
            f"smoothing at sigma {sigma:g} cannot prove {asked}, which needs certify.n above a trillion; "
            "ask for a smaller radius, or use a larger sigma"
        )
    for_radius = math.log(level) / log_ndtr(sigmas + SHAVE)
    needed = math.ceil(max(for_radius, math.log2(2 / test.prediction_level(targets=targets))))
    if n < needed:
        furthest = max(float(proved_radius(np.array(n), n, level)), 0) * unit if n < for_radius else 0
        raise InputError(
            f"smoothing at sigma {sigma:g} proves at most {furthest:.4g} with certify.n={n}; "
            f"{asked} needs certify.n={needed} or more"
        )
