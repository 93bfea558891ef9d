import jax
import pytest


@pytest.fixture
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield
