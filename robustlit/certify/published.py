"""Sparing neurons their backward bounds, while still giving exactly the published bound."""

import torch

from robustlit.certify.engine import Interval


def relaxed_range(inputs: Interval, *, parallel: bool, or_within: bool = False) -> Interval:
    """What lies between a ReLU's two lines: unlike the ReLU itself, the lower one dips below 0.

    Intervals taken through these contain the backward bounds of all later neurons. So where they keep one sign, those
    do too, and need not be computed. ``or_within`` covers the lines of any narrower input as well.
    """
    lower, upper = inputs
    above, below = upper.relu(), (-lower).relu()
    if parallel:
        dip = below * (above / (above + below).clamp_min(torch.finfo(lower.dtype).tiny ** 0.75))
    else:
        dip = torch.minimum(above, below) if or_within else below * (above > below)
    return Interval(lower.relu() - dip, above)
