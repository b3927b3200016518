"""95% confidence intervals for the sampling of images. None of them collapses to a point at 0 or 1."""

import math

import torch
from scipy.special import betaincinv
from torch import Tensor

from robustlit.errors import InputError
from robustlit.measures import Estimate

TAIL = 0.025


NO_ESTIMATE = Estimate(math.nan, 0, (0.0, 1.0))


def proportion(successes: int | Tensor, n: int | Tensor) -> Estimate:
    """A share of images, with its Clopper-Pearson interval."""
    successes, n = int(successes), int(n)
    if not 0 <= successes <= n:
        raise InputError(f"{successes} successes cannot come from {n} images")
    if n == 0:
        return NO_ESTIMATE
    low = betaincinv(successes, n - successes + 1, TAIL) if successes > 0 else 0
    high = betaincinv(successes + 1, n - successes, 1 - TAIL) if successes < n else 1
    return Estimate(successes / n, n, (float(low), float(high)))


def bounded_mean(values: Tensor, *, most: float = 1.0) -> Estimate:
    """The mean of (N,) values in [0, ``most``], one an image, such as its error averaged over corruptions.

    Each end comes from a Bayesian bootstrap with one more image that is as bad, or as good, as any can be (Gaffke's
    bound), approximated by the beta distribution of the same mean and variance. On zeros and ones that is exactly
    Clopper-Pearson; values in between give a narrower interval.
    """
    shares = values.detach().cpu().double() / most
    if shares.ndim != 1 or not ((shares >= 0) & (shares <= 1 + 1e-6)).all():
        raise InputError(f"expected one value between 0 and {most:g} for each image")
    if not len(shares):
        return NO_ESTIMATE
    shares = shares.clamp(max=1)

    def end(extreme: float, level: float) -> float:
        padded = torch.cat([shares, shares.new_tensor([extreme])])
        return beta_quantile(float(padded.mean()), float(padded.var(correction=0)) / (len(padded) + 1), level)

    mean = float(shares.mean())
    return Estimate(mean * most, len(shares), (min(end(0, TAIL), mean) * most, max(end(1, 1 - TAIL), mean) * most))


def beta_quantile(mean: float, variance: float, level: float) -> float:
    """A quantile of the beta distribution that has this mean and variance."""
    if variance <= 0 or not 0 < mean < 1:
        return mean
    size = max(mean * (1 - mean) / variance - 1, 1)
    return float(betaincinv(mean * size, (1 - mean) * size, level))
