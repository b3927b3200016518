"""Trying what a threat promises on a few points. One that is untrue would otherwise become a wrong figure."""

from collections.abc import Iterator

import torch
from torch import Tensor

from robustlit.errors import InputError
from robustlit.plugins.importing import blamed_on
from robustlit.threat.base import Threat
from robustlit.threat.region import Region
from robustlit.threat.vectors import lengths

_ROUNDING = 1e-5
_RESAMPLING = 1e-4
"""Interpolating an image at its own pixels is this inexact."""


def audited_region(threat: Threat, images: Tensor) -> Region:
    blame = blamed_on(f"threat {threat.title} failed", but=torch.OutOfMemoryError)  # the batch is then halved
    with blame, torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        region = _region(threat, images)
        if len(images) and images.isfinite().all() and (broken := next(_broken_promises(region), None)):
            raise InputError(f"threat {threat}: {broken}")
    return region


def _region(threat: Threat, images: Tensor) -> Region:
    lower, upper = (limit.to(images) for limit in threat.limits(images.clone()))
    if lower.shape != upper.shape or lower.dim() < 2 or len(lower) != len(images):
        shapes = f"{tuple(lower.shape)} and {tuple(upper.shape)}"
        raise InputError(f"threat {threat}: limits must give two tensors of shape ({len(images)}, ...), not {shapes}")
    return Region(threat, images, lower, upper)


def _broken_promises(region: Region) -> Iterator[str]:
    threat, images = region.threat, region.threat.clipped(region.images)
    if not (region.contains(region.origin).all() and (region.upper - region.lower).isfinite().all()):
        yield "limits must be finite, with zero between them"
    if (shape := region.render(region.origin).shape) != images.shape:
        yield f"render must give images of shape {tuple(images.shape)}, not {tuple(shape)}"
    if not _same(region.render(region.origin), images):
        yield "render must leave the image unchanged where the parameters are zero"
    half, none = (_region(threat.at(share * threat.eps), region.images) for share in (0.5, 0))
    if not (region.contains(half.lower) & region.contains(half.upper)).all():
        yield "limits must not widen as eps shrinks"
    if not all(_same(none.render(end), images) for end in (none.lower, none.upper)):
        yield "eps=0 must change nothing, so scale every limit by eps"
    box = None if threat.why_unprovable() else [threat.clipped(end) for end in threat.enclose(region.images.clone())]
    if box and any(end.shape != images.shape for end in box):
        yield f"enclose must give two tensors of shape {tuple(images.shape)}"
    reach = torch.inf if threat.why_unprovable(smoothed=True) else threat.eps * threat.l2_per_eps(images.shape[1:])
    last, samples = _region(threat, region.images[-1:]), _samples(region)
    if not (torch.allclose(last.lower, region.lower[-1:]) and torch.allclose(last.upper, region.upper[-1:])):
        yield "limits must treat each image of a batch alone, and draw nothing at random"
    if not _same(last.render(samples[-1][-1:]), region.render(samples[-1])[-1:]):
        yield "render must treat each image of a batch alone, and draw nothing at random"
    for made in map(region.render, samples):
        if not made.isfinite().all():
            yield "render gives NaN or infinite pixels within the limits"
        if box and not ((made >= box[0] - _ROUNDING) & (made <= box[1] + _ROUNDING)).all():
            yield "render gives an image outside the box of enclose, so bounds on it would be false"
        if not (lengths(made - images) <= reach * (1 + _ROUNDING) + _RESAMPLING).all():
            yield "render moves an image further than l2_per_eps says, so smoothing's proofs would be false"


def _samples(region: Region) -> list[Tensor]:
    """Two pairs of opposite corners and two points between, which differ from image to image, so as to try many."""
    inner = torch.empty_like(region.lower).uniform_(generator=torch.Generator(region.lower.device).manual_seed(0))
    shares = (inner.round(), 1 - inner.round(), inner, (inner + 0.5) % 1)
    return [region.lower, region.upper, *(region.project(region.lower.lerp(region.upper, t)) for t in shares)]


def _same(made: Tensor, images: Tensor) -> bool:
    return bool(((made - images).abs() <= _RESAMPLING).all())
