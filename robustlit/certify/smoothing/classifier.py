"""The smoothed classifier: the class that a network most often gives under Gaussian noise."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from robustlit.certify.certificate import ABSTAIN, Certificate
from robustlit.certify.smoothing.fixed import FixedTest
from robustlit.certify.smoothing.reach import check_radii, sigma_in_norm
from robustlit.certify.smoothing.runner import Runner, resolve_precision
from robustlit.certify.smoothing.sequential import SequentialTest
from robustlit.certify.smoothing.voting import Ballot, default_batch_size
from robustlit.errors import InputError
from robustlit.models.checks import weights_digest
from robustlit.modes import as_deployed, keeping_random_state, seeded_globally
from robustlit.seeding import Draws, derive_seed
from robustlit.settings.certify import CertifySettings, Precision
from robustlit.threat import Threat


class SmoothedClassifier(nn.Module):
    """Predicts and certifies (N, C, H, W) images in [0, 1], following Cohen et al. (2019).

    All that one call says about an image is true together, except with probability ``alpha``. It is said of the
    network as it runs here, in eval mode and in ``precision``, so this module is what to deploy. The network is never
    changed. ``batch_size`` counts noisy copies; ``draws`` counts those that have been classified so far.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        sigma: float,
        n: int = 100_000,
        alpha: float = 0.001,
        stop_early: bool = True,
        precision: Precision = "float32",
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        asked = {"sigma": sigma, "n": n, "alpha": alpha, "stop_early": stop_early, "precision": precision}
        self.settings = CertifySettings.parse(asked, source="smoothing")
        if self.settings.sigma is None:
            raise InputError("smoothing needs a sigma, the deviation of the noise")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"smoothing: batch_size cannot be {batch_size}")
        self.network, self.batch_size = network, batch_size
        self.sigma, self.n, self.alpha = self.settings.sigma, self.settings.n, self.settings.alpha
        self.test = (SequentialTest if self.settings.stop_early else FixedTest)(self.n, self.alpha)
        self.draws = 0
        self._device = torch.device("cpu")
        self._runners: dict[tuple[object, ...], Runner] = {}

    @property
    def precision(self) -> str:
        """``float32``, ``bfloat16`` or ``float16``: what the network computes in, on the device where it is now."""
        tensors = chain(self.network.parameters(), self.network.buffers())
        return resolve_precision(self.settings.precision, next((tensor.device for tensor in tensors), self._device))

    def forward(self, images: Tensor) -> Tensor:
        """(N,) classes, or ``ABSTAIN``, on new noise at each call, which torch's global generator seeds."""
        return self.predict(images, seed=int(torch.randint(2**62, ())))

    def predict(self, images: Tensor, *, indices: Tensor | None = None, seed: int = 0) -> Tensor:
        """(N,) the class that significantly wins the vote, or ``ABSTAIN``. The noise is not that of ``certify``."""
        if not len(images):
            return torch.zeros(0, dtype=torch.long, device=images.device)
        with self._ballot(images, indices, seed, "predict") as ballot:
            return torch.as_tensor(self.test.predict(ballot, len(images)), device=images.device)

    def check(
        self, threat: Threat, shape: Sequence[int], *, radii: Sequence[float] = (), targets: bool = False
    ) -> None:
        """Refuse a radius that ``n`` draws cannot prove, naming the ``n`` that it needs. It runs nothing."""
        check_radii(self.test, self.sigma, threat, shape, radii=radii, targets=targets)

    def certify(
        self,
        images: Tensor,
        threat: Threat,
        *,
        indices: Tensor | None = None,
        seed: int = 0,
        radii: Sequence[float] = (),
        targets: Tensor | None = None,
    ) -> Certificate:
        """Decide ``threat.eps`` and each of ``radii``, and rule out what can be of the (N, K) bool ``targets``.

        Radii are in the threat's norm; an L-infinity ball is certified by the L2 ball around it, which is larger by
        the root of the number of pixel values. With early stopping, ``radius`` goes only as far as was asked.
        """
        self.check(threat, images.shape[1:], radii=radii, targets=targets is not None and bool(targets.any()))
        unit = sigma_in_norm(self.sigma, threat, images.shape[1:])
        asked = np.array([threat.eps, *radii]) / unit
        with self._ballot(images, indices, seed, "certify") as ballot:
            for size in {threat.eps, *radii}:
                threat.at(size).audit(images)
            shape = (len(images), ballot.classes)
            if targets is not None and targets.shape != shape:
                raise InputError(f"expected targets of shape {shape}, not {tuple(targets.shape)}")
            wanted = np.zeros(shape, dtype=bool) if targets is None else targets.bool().cpu().numpy()
            prediction, sigmas, ruled_out, votes = self.test.certify(ballot, wanted, eps=asked[0], radii=asked)

        radius = sigmas * unit
        certified = (prediction != ABSTAIN) & (radius >= threat.eps)
        # Ruling out all classes but one would be a certificate by another rule, and the untargeted game would then
        # differ from certified accuracy. So the runner-up is left open.
        alone = np.flatnonzero(ruled_out.sum(axis=1) == ballot.classes - 1)
        ruled_out[alone, np.where(ruled_out, votes[:, :-1], -1)[alone].argmax(axis=1)] = False
        others = np.arange(ballot.classes) != prediction[:, None]
        ruled_out = others & (ruled_out | certified[:, None])
        tensors = (torch.as_tensor(array, device=images.device) for array in (prediction, certified, radius, ruled_out))
        return Certificate._make((*tensors, ["smoothing" if proved else "" for proved in certified]))

    @contextmanager
    def _ballot(self, images: Tensor, indices: Tensor | None, seed: int, purpose: str) -> Iterator[Ballot]:
        if images.ndim != 4 or not images.is_floating_point():
            raise InputError(f"expected (N, C, H, W) floats in [0, 1], not {images.dtype} of {tuple(images.shape)}")
        indices = torch.arange(len(images)) if indices is None else indices
        if indices.shape != (len(images),):
            raise InputError(f"expected an index for each of {len(images)} images, not {tuple(indices.shape)}")
        self._device = images.device
        with as_deployed(self.network):
            # The runner may hold a copy of the weights, which must not outlive them.
            key = (weights_digest(self.network), images.shape[1:], images.device)
            if key not in self._runners:
                with keeping_random_state(images.device):
                    self._runners = {key: Runner(self.network, images, self.precision)}
            runner, noise = self._runners[key], Draws.of(indices, seed, "smoothing", purpose, device=images.device)
            size = self.batch_size or default_batch_size(images)
            ballot = Ballot(runner, images, noise, sigma=self.sigma, batch_size=size)
            with seeded_globally(derive_seed(seed, "network", purpose, *indices.tolist()), images.device):
                yield ballot
        self.draws += ballot.draws
