import pytest
from rig import Pair

import byway


@pytest.fixture(params=["sm", "tcp:lo"])
def btl(request):
    return request.param


@pytest.fixture
def pair(btl):
    options = {"btl": btl, "close_timeout": 5}
    with byway.Endpoint(**options) as here, byway.Endpoint(**options) as there:
        pair = Pair(here, there, here.add_peer(there.address), there.add_peer(here.address))
        here.transports_to(pair.to_there)
        yield pair


@pytest.fixture
def alone():
    """An endpoint, and itself as a peer."""
    with byway.Endpoint(btl="sm", close_timeout=5) as endpoint:
        yield endpoint, endpoint.add_peer(endpoint.address)
