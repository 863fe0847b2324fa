import pytest

from tests.small_models import WAN_REQUEST


@pytest.fixture(scope="session")
def expected(wan):
    """What one rank in this process makes of "a fox" with seed 1."""
    import anyreel

    with anyreel.Generator(wan, device="cpu", dtype="float32", **WAN_REQUEST) as generator:
        return generator.generate("a fox", seed=1)
