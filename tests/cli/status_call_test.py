"""`rankwire status` and `rankwire call`, against real jobs."""

import fcntl
import json
import os
import pty
import random
import re
import select
import signal
import socket
import struct
import subprocess
import termios
import tty

import pytest
from support.command import (
    WAIT_LIMIT,
    Launch,
    await_addresses,
    binary,
    free_addresses,
    rankwire,
    serving,
    succeed,
    wait_until,
)
from support.mock_coordinator import MockCoordinator, worker_status

ODD_NAME = 'q"uo\\te-é'


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Rank 1 has a name that needs escaping, and rank 2 one that looks like a rank."""
    program = serving(f"on 1 set name={ODD_NAME}", "on 2 set name=0")
    # All read this input, so that none waits in the shutdown for another, and there is no verdict.
    folder = tmp_path_factory.mktemp("job")
    os.mkfifo(folder / "input")
    reading = ["sh", "-c", 'exec "$@" < "$0"', folder / "input"]
    job = Launch(folder / "launch", ["-n", 3, *reading, *program])
    try:
        with (folder / "input").open("r+b", buffering=0):
            await_addresses(job, 3)
            yield job
        assert job.finish() == 0, job.output + job.log
    finally:
        job.kill()


@pytest.fixture
def refusing_address():
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unlistened.getsockname()[1]}"


@pytest.fixture
def watch():
    """Starts `rankwire status --watch`, which is killed at the end of the test if it still runs."""
    started = []

    def start(job, *flags, stdout=subprocess.PIPE):
        command = [binary("cli/rankwire"), "status", "--watch", "--coordinator", job.coordinator]
        started.append(subprocess.Popen([*command, *flags], stdout=stdout, stderr=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def read_until(descriptor, piece, count=1):
    shown = b""
    while shown.count(piece.encode()) < count:
        assert select.select([descriptor], [], [], WAIT_LIMIT)[0], shown
        more = os.read(descriptor, 1 << 16)
        assert more, shown
        shown += more
    return shown.decode()


def ending(process):
    return process.wait(WAIT_LIMIT), process.stderr.read().decode()


def call(job, *args, **options):
    return rankwire("call", "--coordinator", job.coordinator, *args, **options)


def test_status_shows_a_row_for_each_worker(job):
    summary, header, *rows = succeed("status", "--coordinator", job.coordinator).splitlines()
    assert summary == 'job "default", generation 1: 3 RUNNING'
    assert header.split() == [
        *("RANK", "NAME", "ADDRESS", "STATE", "HEARTBEAT", "PROGRESS"),
        *("STEP", "WAIT%", "WAITING"),
    ]
    names, addresses = ["worker0", ODD_NAME, "0"], await_addresses(job, 3)
    assert [row.split()[:4] for row in rows] == [
        [str(rank), names[rank], addresses[rank], "RUNNING"] for rank in range(3)
    ]
    assert re.fullmatch(r"\d+\.\d\ds", rows[0].split()[4])


def test_status_as_json(job):
    status = json.loads(succeed("status", "--json", "--coordinator", job.coordinator))
    row = status.pop("workers")[1]
    assert status == {
        "tenant": "default",
        "job": "default",
        "generation": 1,
        "candidates": [],
        **{key: [] for key in ("snapshots", "blocking", "slow", "verdict", "events")},
    }
    assert row.pop("heartbeat_age") >= 0
    assert f"{row.pop('ip')}:{row.pop('port')}" == await_addresses(job, 3)[1]
    assert row == {
        "rank": 1,
        "name": ODD_NAME,
        "state": "RUNNING",
        **dict.fromkeys(("cause", "progress", "waits_in", "waited", "step_time", "wait_share")),
        **dict.fromkeys(("blocking", "slow", "at_breakpoint"), False),
    }


def test_watch_on_a_pipe_prints_plain_tables_until_the_reader_goes(job, watch):
    watcher = watch(job)
    shown = read_until(watcher.stdout.fileno(), "\n\n", 2)
    assert "\x1b" not in shown
    assert [len(table.splitlines()) for table in shown.split("\n\n")[:2]] == [5, 5]
    watcher.stdout.close()
    assert ending(watcher) == (0, "")


@pytest.mark.parametrize(("height", "lines", "last"), [(24, 5, "2     0 "), (5, 4, "and 2 more")])
def test_watch_on_a_terminal_redraws_what_fits_until_ctrl_c(job, watch, height, lines, last):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", height, 80, 0, 0))
    watcher = watch(job, stdout=theirs)
    frames = read_until(ours, "\x1b[?7h", 2).split(f"\r\x1b[{lines}A\x1b[J")
    watcher.send_signal(signal.SIGINT)
    assert ending(watcher) == (0, "")
    os.close(theirs)
    os.close(ours)
    for frame in frames[0], frames[1]:
        assert frame.count("\n") == lines
        assert frame.split("\n")[-2].startswith(last)


VERDICT = [
    "ranks 0 and 2 have waited 12 s in all_reduce 4,112 for rank 1, which has not entered it",
    "rank 3 waits for the key " + "é" * 200 + "\x1b[2J",
]
CLEAN_VERDICT = [each.replace("\x1b", "\\x1b") for each in VERDICT]


@pytest.fixture(scope="module")
def stuck():
    waits = {"waits_in": "all_reduce 4,112", "waited": 12.25}
    workers = [
        worker_status(0, step_time=0.25, wait_share=0.5, progress=7, **waits),
        worker_status(1, step_time=0.0005, blocking=True),
        worker_status(2, step_time=1.5, wait_share=0.04, slow=True, **waits),
        worker_status(3, waits_in='get "\n"', waited=0.5, step_time=float("nan")),
        worker_status(4, at_breakpoint=True, blocking=True),
    ]
    events = [{"kind": "LOST", "age": 3, "text": '"a\n" was lost'}, {"kind": 9, "text": "new"}]
    with MockCoordinator(workers=workers, verdict=VERDICT, events=events) as mock:
        yield mock


def test_status_shows_steps_and_waits_and_ends_with_the_verdict(stuck):
    lines = succeed("status", *stuck.flags).splitlines()
    start = lines[1].index("PROGRESS")
    assert [line[start:] for line in lines[1:7]] == [
        "PROGRESS  STEP    WAIT%  WAITING",
        "7         250ms   50%    12s in all_reduce 4,112",
        "-         0.50ms  0%     -  (blocking)",
        "-         1.50s   4%     12s in all_reduce 4,112  (slow)",
        '-         -       0%     500ms in get "\\x0a"',
        "-         -       -      -  (at a breakpoint)",
    ]
    assert lines[7:] == CLEAN_VERDICT


def test_the_diagnosis_as_json(stuck):
    status = json.loads(succeed("status", "--json", *stuck.flags), parse_constant=pytest.fail)
    assert (status["blocking"], status["slow"], status["verdict"]) == ([1, 4], [2], CLEAN_VERDICT)
    assert status["events"] == [
        {"kind": "LOST", "age": 3, "text": '"a\\x0a" was lost'},
        {"kind": None, "age": 0, "text": "new"},
    ]
    keys = ("waits_in", "waited", "step_time", "wait_share", "blocking", "slow", "at_breakpoint")
    assert [[row[key] for key in keys] for row in status["workers"][1:]] == [
        [None, None, 0.0005, 0, True, False, False],
        ["all_reduce 4,112", 12.25, 1.5, 0.04, False, True, False],
        ['get "\\x0a"', 0.5, None, 0, False, False, False],
        [None, None, None, None, True, False, True],
    ]


@pytest.mark.parametrize(("height", "table"), [(40, 7), (19, 3), (17, 1), (16, 0), (4, 0)])
def test_a_small_window_loses_rows_but_nothing_of_the_verdict(stuck, watch, height, table):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", height, 39, 0, 0))
    watch(stuck, "--insecure", stdout=theirs)
    first, second, *_ = read_until(ours, "\x1b[?7h", 2).split("\x1b[?7h")
    os.close(theirs)
    os.close(ours)
    lines = first.removeprefix("\x1b[?7l").splitlines()
    assert second.startswith(f"\r\x1b[{len(lines)}A")
    assert len(lines) == table + 15
    assert max(map(len, lines[table:])) <= 39
    assert "".join(lines[table:]).replace(" ", "") == "".join(CLEAN_VERDICT).replace(" ", "")


def test_watch_as_json_follows_the_job_to_its_end(launch, watch):
    # Once this job has ended, another test's launcher could take the default port.
    job = launch("-n", 2, "--master", *free_addresses(1), "cat")
    watcher = watch(job, "--json")
    shown = read_until(watcher.stdout.fileno(), "LOST")
    job.finish()
    status, log = ending(watcher)
    assert (status, log) == (0, f"rankwire: the job at {job.coordinator} is gone\n")
    for line in (shown + watcher.stdout.read().decode()).splitlines():
        assert len(json.loads(line)["workers"]) == 2


def test_watch_shows_a_change(launch, watch, tmp_path):
    os.mkfifo(tmp_path / "gate")
    job = launch("-n", 2, "sh", "-c", 'test "$RANK" = 0 || exec <"$0"; exec cat', tmp_path / "gate")
    output = watch(job).stdout.fileno()
    assert "generation 0: 2 UNINITED\n" in read_until(output, "\n\n")
    (tmp_path / "gate").write_text("")
    read_until(output, "generation 0: 1 UNINITED, 1 LOST\n")


def test_watch_reports_a_full_disk(job, watch):
    with open("/dev/full", "w") as full:
        status, log = ending(watch(job, stdout=full))
    assert status == 1
    assert "cannot write to standard output" in log


def test_the_flag_wins_over_the_variables_in_their_order(job, refusing_address):
    right, wrong = job.coordinator, refusing_address
    succeed("status", "--coordinator", right, env={"RANKWIRE_COORDINATOR": wrong})
    succeed("status", env={"RANKWIRE_COORDINATOR": right, "RANKWIRE_MASTER": wrong})
    succeed("call", "0", "echo", env={"RANKWIRE_COORDINATOR": " \r", "RANKWIRE_MASTER": right})


@pytest.mark.alone
def test_with_no_address_the_local_launcher_is_found(job):
    if job.coordinator != "127.0.0.1:29777":
        pytest.skip("another program holds the default port")
    assert ODD_NAME in succeed("status")
    assert succeed("call", "worker0", "whoami") == "worker0"


@pytest.mark.parametrize("command", [["status"], ["status", "--watch"], ["call", "0", "echo"]])
def test_a_bad_address_is_named(command, refusing_address):
    for address, status in ((refusing_address, 1), ("127.0.0.1:port", 2)):
        done = rankwire(*command, "--coordinator", address)
        assert (done.returncode, done.stdout) == (status, "")
        assert address in done.stderr


def test_another_job_or_secret_is_refused(job):
    done = rankwire("status", "--coordinator", job.coordinator, "--job", "elsewhere")
    assert (done.returncode, done.stdout) == (1, "")
    assert "elsewhere" in done.stderr
    done = call(job, "worker0", "echo", env={"RANKWIRE_SECRET": "another secret, " * 3})
    assert (done.returncode, done.stdout) == (1, "")
    assert "RANKWIRE_SECRET" in done.stderr


def test_an_observer_may_look_but_not_call(job, tmp_path):
    succeed("certs", "issue", "--role", "observer", "--out", tmp_path / "observer")
    assert len(job.workers("--certs", tmp_path / "observer")) == 3
    done = call(job, "--certs", tmp_path / "observer", "worker0", "echo", "text")
    assert (done.returncode, done.stdout) == (1, "")
    assert "observer" in done.stderr


def test_workers_that_have_not_joined_or_are_lost_are_shown_and_not_called(launch):
    job = launch("-n", 2, "cat")
    wait_until(lambda: job.workers()[1]["state"] == "LOST")
    known = {key: value for key, value in job.workers()[0].items() if value is not None}
    marks = dict.fromkeys(("blocking", "slow", "at_breakpoint"), False)
    assert known == {"rank": 0, "state": "UNINITED", **marks}
    assert "exited with status 0" in succeed("status", "--coordinator", job.coordinator)
    assert "rank 0 has not joined" in call(job, "0", "echo").stderr
    assert "rank 1 is lost: its process exited with status 0" in call(job, "1", "echo").stderr


@pytest.mark.parametrize(("given", "name"), [("worker0", "worker0"), ("1", ODD_NAME), ("0", "0")])
def test_call_takes_a_name_before_a_rank(job, given, name):
    assert call(job, given, "whoami").stdout == name


def test_call_has_the_client_role(job):
    assert call(job, "worker0", "caller").stdout == "default/default/client/-"


def test_call_passes_bytes_through_pipes_unchanged(job):
    assert call(job, "worker0", "echo", "two words").stdout == "two words"
    assert call(job, "worker0", "size").stdout == "0"
    payload = random.Random(1).randbytes(5 << 20)
    assert call(job, "worker0", "echo", "-", input=payload, text=False).stdout == payload


def test_call_escapes_a_reply_on_a_terminal(job):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    payload = b"\x1b[2J\0\xff\xc2\x9b\r" + "é\tb\nc".encode() + b"\xc3"
    options = {"input": payload, "text": False, "stdout": theirs, "env": {"LC_ALL": "C.UTF-8"}}
    assert call(job, "worker0", "echo", "-", **options).returncode == 0
    os.write(theirs, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(ours, 4096)
    os.close(theirs)
    os.close(ours)
    assert shown.decode() == "\\x1b[2J\\x00\\xff\\xc2\\x9b\\x0dé\tb\nc\\xc3\n$"


def test_call_refuses_endless_input(job):
    with open("/dev/zero") as zeros:
        done = call(job, "worker0", "size", "-", stdin=zeros)
    assert done.returncode == 1
    assert "64 MiB" in done.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("nobody echo", '"nobody"'),
        ("3 echo", '"3"'),
        ("worker0 nothing", "nothing"),
        ("worker0 fail 9", "asked to fail"),
        ("worker0 hold --timeout 0.2", "0.2 s"),
    ],
)
def test_a_failed_call_names_its_cause(job, args, cause):
    done = call(job, *args.split())
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
