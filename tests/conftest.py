import itertools
import signal

import pytest

pytest.register_assert_rewrite("support.cluster", "support.command", "support.etcd")
pytest.register_assert_rewrite("support.guide", "support.installed", "support.interpreters")

from support.cluster import Cluster  # noqa: E402
from support.command import Launch  # noqa: E402
from support.interpreters import (  # noqa: E402, F401
    cpu_pytorch,
    frameworks,
    plain,
    pytorch,
    training,
)

# These start first, so that no long file is left to run beside an idle core at the end.
_LONGEST = (
    *("tests/python/python_api", "tests/coordinator/failover/", "tests/frameworks/torch_tensors"),
    *(
        "tests/diagnosis/verdict",
        "tests/packaging/wheel",
        "tests/docs/guide_",
        "tests/hosts/",
        "tests/chaos/",
    ),
    *("tests/coordinator/", "tests/launcher/", "tests/python/", "tests/frameworks/"),
    *("tests/diagnosis/", "tests/common/"),
)


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the programs that tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, _LONGEST), True].index(True))


@pytest.fixture(autouse=True, scope="session")
def private_home(tmp_path_factory):
    """The secret that is made on first use must not land in the real home folder."""
    home = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", home)
        patch.setenv("XDG_CONFIG_HOME", home)
        yield


@pytest.fixture(params=["auto", "grpc"])
def transport(request, monkeypatch):
    """Runs a test twice: on shared memory, and on the network path with TLS."""
    monkeypatch.setenv("RANKWIRE_TRANSPORT", request.param)


@pytest.fixture
def launch(tmp_path):
    """Starts `rankwire run ARGS`, which is killed at the end of the test if it still runs."""
    jobs = []
    numbers = itertools.count()

    def start(*args, **options):
        jobs.append(Launch(tmp_path / f"launch-{next(numbers)}", args, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def cluster(tmp_path):
    """An authority, whose coordinator is yet to be started."""
    with Cluster(tmp_path, authority="shared") as made:
        yield made
