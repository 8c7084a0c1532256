"""`rankwire run --log-dir` keeps each process's output in a file of its own."""

import resource
from datetime import UTC, datetime, timedelta

from support.command import rankwire, succeed, wait_until


def logs(folder):
    """Each file's text, by its name without the time."""
    files = list(folder.iterdir())
    found = {each.name.partition("-")[2]: each.read_text() for each in files}
    assert len(found) == len(files)
    return found


def test_each_start_on_each_node_has_a_file_with_both_streams(node, tmp_path):
    folder = tmp_path / "new/logs"
    script = (
        "[ $RANK = 0 ] && exit; echo out $RANKWIRE_RESTART_COUNT; echo err >&2; "
        "[ $RANKWIRE_RESTART_COUNT = 1 ]"
    )
    flags = ["--log-dir", folder, "--max-restarts", 1, "sh", "-c", script]
    jobs = [node(rank, *flags) for rank in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert jobs[1].output == "[1] out 0\n[1] out 1\n"
    assert {name: sorted(text.splitlines()) for name, text in logs(folder).items()} == {
        "rank0-start0.log": [],
        "rank0-start1.log": [],
        "rank1-start0.log": ["err", "out 0"],
        "rank1-start1.log": ["err", "out 1"],
    }


def test_a_spares_file_is_named_after_the_rank_that_it_gets(launch, tmp_path):
    folder = tmp_path / "logs"
    spare = 'printf "as a spare, "; flock -s "$RANKWIRE_SPARE" echo as a worker; exit'
    script = f'if [ "$RANKWIRE_SPARE" ]; then {spare}; fi; cat; echo first; exit 3'
    job = launch("-n", 1, "--elastic", "--spares", 1, "--log-dir", folder, "sh", "-c", script)
    wait_until(lambda: list(folder.glob("*-node0-spare0.log")))
    assert job.finish() == 0
    found = logs(folder)
    found.pop("node0-spare1.log", None)  # On a slow machine the next has started.
    assert found == {"rank0-start0.log": "first\n", "rank0-start1.log": "as a spare, as a worker\n"}


def test_a_name_that_is_taken_is_left_alone(tmp_path):
    times = [datetime.now(UTC) + timedelta(seconds=ahead) for ahead in range(61)]
    earlier = [tmp_path / f"{time:%Y%m%dT%H%M%SZ}-rank0-start0.log" for time in times]
    for path in earlier:
        path.write_text("earlier")
    succeed("run", "-n", 1, "--log-dir", tmp_path, "printf", "later")
    assert {path.read_text() for path in earlier} == {"earlier"}
    assert [path.read_text() for path in tmp_path.glob("*-start0.2.log")] == ["later"]


def test_a_bad_folder_is_an_error_before_any_worker_starts(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file/logs"):
        done = rankwire("run", "-n", 1, "--log-dir", folder, "echo", "started")
        assert (done.returncode, done.stdout) == (1, "")
        assert "Not a directory; give --log-dir a folder that you can write to" in done.stderr


def test_a_file_that_cannot_grow_does_not_stop_the_job(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = rankwire("run", "-n", 1, "--log-dir", tmp_path, "seq", 50_000, preexec_fn=limit)
    assert (done.returncode, done.stdout.count("\n")) == (0, 50_000)
    assert done.stderr.count("File too large; the job goes on without that log") == 1
    assert len(logs(tmp_path)["rank0-start0.log"]) == 10_000
