import pytest


@pytest.fixture
def rand(rand):
    return lambda *shape: rand(*shape or (4, 8))


@pytest.fixture
def twins(twins, rand):
    return lambda build, make=lambda: (rand(),), **options: twins(build, make=make, **options)
