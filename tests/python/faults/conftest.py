import contextlib

import pytest
from puppets import Cluster


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster()) as made:
        yield made


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param
