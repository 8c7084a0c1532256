"""Where Gloo listens, on hosts whose own name resolves to no address that a peer can reach."""

import json

import pytest
from support.network import Network, require_namespaces

slow = pytest.mark.slow


@pytest.fixture
def hosts(tmp_path):
    """Each has 192.0.2.N and then 198.51.100.N on eth0, and 203.0.113.N on its alias eth0:1."""
    require_namespaces()
    network = Network(tmp_path)
    made = network.hosts(2)
    for number, host in enumerate(made, 1):
        host.ip(
            f"address add 198.51.100.{number}/24 dev eth0",
            f"address add 203.0.113.{number}/24 dev eth0 label eth0:1",
        )
    yield made
    network.close()


@pytest.mark.parametrize(
    ("options", "variables", "subnet"),
    [
        ({"master": "198.51.100.1:29500"}, {}, "198.51.100"),
        pytest.param(
            {"master": "192.0.2.1:29500", "ifname": "eth0:1"}, {}, "203.0.113", marks=slow
        ),
        pytest.param(
            {"master": "192.0.2.1:29500"}, {"GLOO_SOCKET_IFNAME": "eth0:1"}, "203.0.113", marks=slow
        ),
    ],
    ids=["the route to the coordinator", "a named interface", "the users variable"],
)
def test_every_group_listens_at_the_workers_address(pytorch, hosts, options, variables, subnet):
    settings = [f"{name}={value}" for name, value in (pytorch.variables() | variables).items()]
    command = ("env", *settings, pytorch.executable, pytorch.program("torch_address"))
    workers = [
        host.start(*command, json.dumps({"rank": rank, **options}))
        for rank, host in enumerate(hosts)
    ]
    assert [each.read() for each in workers] == [f"2 2 {subnet}.1", f"2 2 {subnet}.2"]
    assert [each.finish() for each in workers] == [0, 0]
