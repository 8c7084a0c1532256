"""The dashboard's page in Chromium. dashboard_test.py runs this file on a private network.

With DASHBOARD_PICTURES set to a folder, it saves what it sees there. docs/dashboard.png is one.
"""

import os
import py_compile
import random
import signal
import sys
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.command import wait_until
from support.dashboard import Browser, Dashboard
from support.mock_coordinator import MockCoordinator, worker_status

UNINITED, STALLED, COMPLETED, LOST = 0, 2, 3, 4
TILES = "#grid button"
KIND = "e.classList[1]"
MARKUP = "<img src=x onerror=document.title='ran'></span><b>&amp;\"\\#?+%41"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("browser"), secret=True) as processes:
        started = Browser(processes, os.environ["CHROMEDRIVER"])
        yield started
        started.close()


@pytest.fixture
def show(browser, cluster):
    """Opens a dashboard. The page must ask only that for anything, and have no error of its own."""
    pages = []

    def start(*flags, **size):
        browser.requests()
        pages.append(Dashboard(cluster, *flags))
        browser.open(pages[0].url, **size)
        wait_until(lambda: browser.each(TILES))
        return pages[0]

    yield start
    browser.open("about:blank")
    asked = browser.requests()
    assert pages[0].url + "status" in asked
    assert [url for url in asked if not url.startswith((pages[0].url, "data:,"))] == []
    assert [line for line in browser.console() if "Failed to load resource" not in line] == []


def save_picture(browser, name):
    if folder := os.environ.get("DASHBOARD_PICTURES"):
        Path(folder, f"{name}.png").write_bytes(browser.screenshot())


def click_rank(browser, rank):
    browser.click(f"{TILES}:nth-child({rank + 1})")


def test_a_real_job_with_a_recovery_and_then_a_hung_rank(browser, show, launch, tmp_path):
    # Compiled under a short name, so that the picture has no path of this checkout.
    source = Path(__file__).parent / "programs/pictured_job.py"
    program = py_compile.compile(source, tmp_path / "train.pyc", "train.py")
    job = launch("-n", 8, "--elastic", "--job", "pretrain", sys.executable, program)
    show("--coordinator", job.coordinator, "--job", "pretrain", height=610)
    browser.await_text("#verdict", "for rank 5")
    expected = ["waiting"] * 5 + ["blocking"] + ["waiting"] * 2
    wait_until(lambda: browser.each(TILES, KIND) == expected)
    assert browser.each("#events li", "e.className") == ["REGROUPED", "JOINED", "LOST"]
    click_rank(browser, 5)
    assert "read_shard" in browser.await_text("#stack", "next_batch")
    assert browser.each("#worker-name") == ["worker5 (rank 5)"]
    save_picture(browser, "dashboard")
    click_rank(browser, 0)
    browser.await_text("#details", "all_gather")
    browser.await_text("#stack", "in all_gather")

    job.kill()
    browser.await_text("#problem", "The job is gone")


def test_users_text_stays_text_and_a_frozen_worker_freezes_nothing_else(browser, show, cluster):
    cluster.start()
    workers = [cluster.worker("vision", "train", rank, 2) for rank in range(2)]
    name = MARKUP.replace(" ", "/")
    workers[0].do(f"set name={name}")
    for each in workers:
        each.do("set heartbeat_timeout=300")
        each.tell("start")
    assert [each.result() for each in workers] == ["", ""]
    workers[0].tell("get <i>key</i>")
    page = show("--coordinator", cluster.address, *cluster.flags("observer", "vision"))
    assert name in browser.each(TILES)[0]

    workers[1].signal(signal.SIGSTOP)
    click_rank(browser, 1)
    browser.await_text("#stack", "Asking")
    click_rank(browser, 0)
    browser.await_text("#details", "<i>key</i>")
    assert browser.each("#worker-name") == [f"{name} (rank 0)"]
    wait_until(lambda: browser.each("#stack") != ["Asking…"])
    assert not browser.each("#stack")[0].startswith("No stack")
    click_rank(browser, 1)
    browser.await_text("#stack", "No stack: ")
    assert browser.each("#problem") == []
    workers[0].kill()
    browser.await_text("#events", name)
    assert browser.each("img, #details i, #events b") == []

    page.server.kill()
    browser.await_text("#problem", "`rankwire dashboard` does not answer")


def test_each_kind_of_worker_differs_in_more_than_its_colour(browser, show):
    kinds = {
        "running": {"step_time": 0.4, "waits_in": "barrier 3", "waited": 0.1},
        "waiting": {"waits_in": MARKUP, "waited": 12, "state": STALLED},
        "blocking": {"blocking": True, "state": STALLED},
        "slow": {"slow": True, "step_time": 0.6},
        "breakpoint": {"at_breakpoint": True, "blocking": True},
        "stalled": {"state": STALLED},
        "lost": {"state": LOST},
        "joining": {"state": UNINITED},
        "completed": {"state": COMPLETED},
    }
    workers = [worker_status(rank, **fields) for rank, fields in enumerate(kinds.values())]
    texts = {"job": MARKUP, "verdict": [MARKUP, "x" * 900], "events": [{"text": MARKUP}]}
    with MockCoordinator(workers=workers, **texts) as mock:
        show(*mock.flags)
        assert browser.each(TILES, KIND) == list(kinds)
        signs = browser.each(f"{TILES} i")
        assert len(set(signs)) == len(kinds)
        legend = browser.each("#legend .tile", f"[{KIND}, e.innerText]")
        assert dict(legend) == dict(zip(kinds, signs, strict=True))
        for selector in ("h1", "#verdict li:first-child", "#events span:last-child"):
            assert browser.each(selector) == [MARKUP]
        click_rank(browser, 6)
        browser.await_text("#stack", "no process")
        assert browser.each("html", "e.scrollWidth <= e.clientWidth") == [True]
        save_picture(browser, "kinds")


def test_it_says_when_the_coordinator_is_silent_or_the_job_gone_and_picks_up(browser, show):
    healthy = {"workers": [worker_status(rank, step_time=0.2) for rank in range(4)]}
    with MockCoordinator(**healthy) as mock:
        show(*mock.flags)
        assert browser.each("#verdict") == ["No worker is holding the job up."]
        assert browser.each("#problem") == []
        save_picture(browser, "4")
        mock.answering.clear()
        browser.await_text("#problem", "coordinator does not answer")
        mock.status = None
        mock.answering.set()
        browser.await_text("#problem", "The job is gone. ")
        mock.status = {"workers": healthy["workers"][:3]}
        wait_until(lambda: not browser.each("#problem"))
        assert len(browser.each(TILES)) == 3


@pytest.mark.parametrize("size", [128, 1000])
def test_a_large_job_fits_on_one_screen(browser, show, size):
    times = random.Random(1)
    workers = [worker_status(rank, step_time=times.gauss(1, 0.05)) for rank in range(size)]
    workers[17] = worker_status(17, state=LOST)
    workers[60] = worker_status(60, step_time=1.5)
    workers[-9] = worker_status(size - 9, slow=True, step_time=2)
    with MockCoordinator(workers=workers, verdict=[f"rank {size - 9} is slow"]) as mock:
        show(*mock.flags)
        boxes = browser.each(TILES, "e.getBoundingClientRect().toJSON()")
        assert len(boxes) == size
        assert min(min(box["width"], box["height"]) for box in boxes) >= 14
        assert max(box["bottom"] for box in boxes) < 760
        colours = browser.each(TILES, "getComputedStyle(e).backgroundColor")
        assert colours.count(colours[60]) == 1
        click_rank(browser, size - 9)
        browser.await_text("#details", "RUNNING, slow")
        save_picture(browser, size)
