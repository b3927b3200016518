import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write():
    """Write an image of one grey level, by which a test can tell it from the others."""

    def write_image(path, level=0, *, size=(8, 8), mode="L", **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, level).convert(mode).save(path, **options)
        return path

    return write_image


@pytest.fixture
def contents():
    """A set of such images, as (class name, grey level) in the set's order."""

    def read(images):
        batch = images.batch(slice(None))
        levels = batch.images.flatten(1).mean(1).mul(255).round().int().tolist()
        return [(images.classes[label], level) for label, level in zip(batch.labels.tolist(), levels, strict=True)]

    return read


@pytest.fixture
def noise():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.integers(0, 256, shape, dtype=np.uint8)
