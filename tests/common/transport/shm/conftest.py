import pytest
from support.cluster import Cluster
from support.regions import payload_worker, start


@pytest.fixture
def host(tmp_path):
    """A running coordinator, whose secret a worker of any user can be given."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKWIRE_SECRET", "a secret that only these tests know")
        with Cluster(tmp_path, secret=True) as made:
            yield made.start()


@pytest.fixture
def job(host):
    """Starts a job of payload workers, each of which has a connection to rank 0."""

    def start_job(size=2):
        workers = start(
            [host.worker("default", "job", r, size, program=payload_worker()) for r in range(size)]
        )
        for each in workers[1:]:
            each.do("call 0 echo")
        return workers

    return start_job
