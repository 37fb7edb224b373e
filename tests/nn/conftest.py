import numpy as np
import pytest


@pytest.fixture
def normal():
    """Draws seeded arrays."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)
