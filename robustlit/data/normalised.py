"""Telling images in [0, 1] from normalised ones, and bringing the latter back. Every radius rests on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robustlit.errors import InputError

_ROUNDING = 1e-5
_HALF_A_LEVEL = 0.5 / 255
_NEAR_AN_END = 0.02
_SAMPLED_VALUES = 2**19
_SWITCH = "say which with normalised=True or False (data.normalised in a config)"


class Denormaliser:
    """Gives (N, C, H, W) images in [0, 1], from ones that are so already or are ``(x - mean) / std``.

    ``normalised`` says which they are. Without it the first images decide, or are refused if they leave it open, so
    use one of these for each set or loader. All later images are checked against that reading.
    ``in_doubt`` is the reading to take in place of that refusal.

    ``presume_plain`` is for a ``mean`` and ``std`` that were found in a network, and not stated for these images:
    values in [0, 1] are then taken as they are, unless there is a sign against it, and others need a sign for it.
    """

    def __init__(
        self,
        mean: Sequence[float] | Tensor | None,
        std: Sequence[float] | Tensor | None,
        *,
        normalised: bool | None = None,
        presume_plain: bool = False,
        in_doubt: bool | None = None,
    ) -> None:
        self.mean, self.std = (
            torch.as_tensor(default if values is None else values, dtype=torch.float32).detach().cpu().reshape(-1, 1, 1)
            for values, default in ((mean, 0), (std, 1))
        )
        self.normalised = normalised
        self.presume_plain, self.in_doubt = presume_plain, in_doubt

    def __call__(self, images: Tensor) -> Tensor:
        """Plain images are returned as they are. A normalised one that had 8 bits gets its exact pixels back."""
        if not images.numel():
            return images
        if not self.decide(images):
            if not _within(images, _ROUNDING):
                raise InputError(f"{_range_of(images)}, but these images are taken to be in [0, 1]; {_SWITCH}")
            return images
        pixels = self._undo(images)
        if not _within(pixels, _slack(images)):
            raise InputError(self._fits_neither(images))
        exact = _on_grid(pixels, images.dtype).view(-1, 1, 1, 1)
        return torch.where(exact, pixels.mul(255).round() / 255, pixels).clamp(0, 1)

    def decide(self, images: Tensor) -> bool:
        """Whether images like these are normalised. A whole set may be given: little of it is copied."""
        if self.normalised is None:
            self.normalised = self._are_normalised(images)
        return self.normalised

    def _are_normalised(self, images: Tensor) -> bool:
        ends = torch.stack([images.amin((0, 2, 3)).float(), images.amax((0, 2, 3)).float()])[..., None, None]
        plain = _within(ends, _ROUNDING)
        if plain and not (self._suits(images) and (self.mean.any() or self.std.ne(1).any())):
            return False
        if not _within(self._undo(ends), _slack(images)):
            if plain:
                return False
            raise InputError(self._fits_neither(ends))
        sample = images[:: min(images.numel() // _SAMPLED_VALUES + 1, len(images))]
        from_bytes, levels = bool(_on_grid(self._undo(sample), images.dtype).all()), len(sample[:, 0].unique())
        if not plain:
            # Few distinct values show 8-bit images, which the right constants would put back on their levels.
            off_levels = images.dtype != torch.bfloat16 and 32 <= levels <= min(256, sample[:, 0].numel() // 4)
            unconfirmed = self.presume_plain and not _spans(self._undo(ends))
            if (off_levels or unconfirmed) and not (from_bytes or self.in_doubt):
                raise InputError(
                    f"these images may have been normalised with other values than {self.constants}; "
                    "give the mean and std that were used, or normalised=True (data.normalised) if these are they"
                )
            return True
        # Both readings are in range, as they are for most images in [0, 1].
        are_bytes = bool(_on_grid(sample.float(), images.dtype).all())
        if from_bytes and levels >= 8:  # too many to be there by chance
            if not are_bytes:
                return True
        elif (are_bytes and not from_bytes) or self.presume_plain or self._fills_only_plain(ends):
            return False
        if self.in_doubt is not None:
            return self.in_doubt
        raise InputError(f"{_range_of(ends)}, so they may be in [0, 1] or normalised with {self.constants}; {_SWITCH}")

    def _fills_only_plain(self, ends: Tensor) -> bool:
        """Whether the values stop at both 0 and 1, where normalised pixels would have no cause to stop at either."""
        inside = self.mean.min() > _NEAR_AN_END and (self.mean + self.std).max() < 1 - _NEAR_AN_END
        return bool(inside) and _spans(ends)

    def _suits(self, images: Tensor) -> bool:
        return {len(self.mean), len(self.std)} <= {1, images.shape[1]}

    def _undo(self, images: Tensor) -> Tensor:
        if not self._suits(images):
            raise InputError(f"images of {images.shape[1]} channel(s) cannot be normalised with {self.constants}")
        return images.float() * self.std.to(images.device) + self.mean.to(images.device)

    def _fits_neither(self, images: Tensor) -> str:
        return f"{_range_of(images)}, which images in [0, 1] cannot give when normalised with {self.constants}"

    @property
    def constants(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in values.flatten()) for values in (self.mean, self.std))
        return f"mean [{mean}] and std [{std}]"


def _slack(images: Tensor) -> float:
    """How far outside [0, 1] rounding can put a pixel. bfloat16 is too coarse to keep its level."""
    return _HALF_A_LEVEL * (3 if images.dtype == torch.bfloat16 else 1)


def _within(values: Tensor, slack: float) -> bool:
    low, high = values.aminmax()
    return bool((low >= -slack) & (high <= 1 + slack))


def _spans(values: Tensor) -> bool:
    return bool(values.min() < _NEAR_AN_END and values.max() > 1 - _NEAR_AN_END)


def _on_grid(pixels: Tensor, stored_as: torch.dtype) -> Tensor:
    """For each image, whether all its pixels are multiples of 1/255, as nearly as their storage allowed."""
    levels, slack = pixels.flatten(1) * 255, 0.15 if stored_as == torch.float16 else 1e-3
    return (levels - levels.round()).abs().amax(1) <= slack


def _range_of(images: Tensor) -> str:
    return f"pixels run from {images.min():g} to {images.max():g}"
