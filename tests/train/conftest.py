import jax
import pytest


@pytest.fixture(autouse=True)
def exact_float32_products():
    """A GPU multiplies float32 matrices with 10 bits by default; these tests compare with NumPy."""
    with jax.default_matmul_precision("highest"):
        yield
