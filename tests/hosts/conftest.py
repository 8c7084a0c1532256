import pytest
from support.network import Network, require_namespaces


@pytest.fixture
def network(tmp_path):
    require_namespaces()
    made = Network(tmp_path)
    try:
        yield made
    finally:
        made.close()


@pytest.fixture
def hosts(network):
    return network.hosts(3)
