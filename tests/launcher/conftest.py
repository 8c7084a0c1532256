"""Fixtures for a job under several launchers."""

import socket

import pytest


@pytest.fixture
def master():
    """An address whose port only a server that asks for it can take, while the test lasts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def node(launch, master):
    def start(rank, *args, nodes=2, workers=1, via=master, **options):
        place = ["--nnodes", nodes, "--node-rank", rank, "--master", via]
        return launch("-n", workers, *place, *args, **options)

    return start
