"""How `rankwire run` relays what its workers print."""

import os
import subprocess
import sys

from support.command import process_state, rankwire, succeed, wait_until

MIB = 1 << 20


def python(code):
    return [sys.executable, "-S", "-c", f"import os; rank = os.environ['RANK']\n{code}"]


def test_the_two_streams_stay_apart_and_a_last_line_gets_its_end():
    done = rankwire("run", "-n", 2, "sh", "-c", "printf 'a\\n\\nb'; printf e$RANK >&2")
    assert sorted(done.stdout.splitlines(keepends=True)) == [
        f"[{rank}] {text}\n" for rank in (0, 1) for text in ("", "a", "b")
    ]
    assert sorted(done.stderr.splitlines()[1:]) == ["[0] e0", "[1] e1"]


def test_lines_written_in_pieces_never_mix():
    program = python(
        "for line in range(40):\n"
        "    for piece in range(50): os.write(1 + line % 2, rank.encode() * 3000)\n"
        "    os.write(1 + line % 2, b'\\n')"
    )
    lines = succeed("run", "-n", 3, *program, stderr=subprocess.STDOUT).splitlines()[1:]
    expected = [f"[{rank}] {str(rank) * 150_000}" for rank in range(3)]
    assert [lines.count(line) for line in expected] == [40, 40, 40]
    assert len(lines) == 120


def test_a_line_over_the_limit_is_split_and_loses_nothing():
    program = python(f"print('x' * {MIB}); print('y' * {2 * MIB + 5})")
    lines = succeed("run", "-n", 1, *program).splitlines()
    assert [(line[:5], len(line) - 4) for line in lines] == [
        ("[0] x", MIB),
        ("[0] y", MIB),
        ("[0] y", MIB),
        ("[0] y", 5),
    ]


def test_bytes_pass_unchanged_and_a_carriage_return_ends_a_line():
    output = succeed("run", "-n", 1, "cat", input=b"\0\xff\r\n10%\r20%\r\n", text=False)
    assert output == b"[0] \0\xff\r\n[0] 10%\r[0] 20%\r\n"


def test_a_python_workers_line_shows_while_it_runs(launch):
    job = launch("-n", 1, *python("print('early'); os.read(0, 1)"))
    job.await_output(r"\[0\] early\n")
    assert job.finish() == 0


def test_the_job_outlives_its_reader(launch, tmp_path):
    script = f"cat; seq 100000 && touch {tmp_path}/done"
    job = launch("-n", 1, "sh", "-c", script, stdout=subprocess.PIPE)
    job.process.stdout.close()
    assert job.finish() == 0
    assert (tmp_path / "done").exists()
    assert job.log.count("cannot write to standard output") == 1


def test_closed_standard_streams_do_not_stop_the_job(tmp_path):
    script = f"echo out; echo err >&2; touch {tmp_path}/$RANK"
    done = rankwire("run", "-n", 2, "sh", "-c", script, preexec_fn=lambda: os.closerange(0, 3))
    assert done.returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_output_lost_to_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:
        done = rankwire("run", "-n", 1, "echo", "result", stdout=full)
    assert done.returncode == 1
    assert "No space left" in done.stderr


def stalled_job(launch, tmp_path, then):
    """Nobody reads. Rank 1 prints without end; rank 0 does `then` once its input ends."""
    pid = tmp_path / "pid"
    script = f"if [ $RANK = 0 ]; then cat; {then}; else echo $$ > {pid}; exec seq inf; fi"
    job = launch("-n", 2, "sh", "-c", script, stdout=subprocess.PIPE)
    printer = int(wait_until(lambda: pid.exists() and pid.read_text()))
    wait_until(lambda: process_state(printer) == "S")
    return job, printer


def test_a_stalled_reader_delays_no_supervision_and_misses_nothing(launch, tmp_path):
    job, printer = stalled_job(launch, tmp_path, "exit 3")
    job.process.stdin.close()
    wait_until(lambda: process_state(printer) is None)
    # The signal may have cut the last line short.
    *lines, _ = job.process.stdout.read().decode().splitlines()
    assert len(lines) > 10_000
    assert lines == [f"[1] {number + 1}" for number in range(len(lines))]
    assert job.wait() == 3


def test_a_stalled_reader_does_not_keep_a_signalled_launcher(launch, tmp_path):
    job, _ = stalled_job(launch, tmp_path, "true")
    job.process.terminate()
    assert job.wait() == 143


def test_a_prompt_and_a_progress_bar_show_before_their_lines_end(launch):
    script = r"printf 'name? '; read x; printf 'ok\n\r10%%'; read x; printf '\r20%%\r'; read x"
    job = launch("-n", 1, "sh", "-c", script)
    for shown in (r"\[0\] name\? $", "10%$", "20%"):
        job.await_output(shown)
        os.write(job.process.stdin.fileno(), b"\n")
    assert job.finish() == 0
    # Reading as text has made each carriage return a newline.
    assert job.output == "[0] name? ok\n[0] \n[0] 10%\n[0] 20%\n"


def test_a_line_that_another_interrupts_is_written_again_whole(launch, tmp_path):
    first = "printf loading; until [ -e go ]; do sleep 0.01; done; printf ' done'; cat; echo"
    other = "for cue in 1 2; do until [ -e $cue ]; do sleep 0.01; done; echo other >&2; done"
    script = f"if [ $RANK = 0 ]; then {first}; else {other}; fi"
    job = launch("-n", 2, "sh", "-c", script, cwd=tmp_path, stderr=subprocess.STDOUT)
    for shown, cue in [("loading", "1"), ("other", "go"), ("done", "2")]:
        job.await_output(shown)
        (tmp_path / cue).touch()
    job.await_output("other", 2)
    assert job.finish() == 0
    lines = job.output.splitlines()[1:]
    assert lines == ["[0] loading", "[1] other", "[0] loading done", "[1] other"]


def test_a_row_of_dots_shows_although_its_worker_is_never_quiet(launch, tmp_path):
    script = "until [ -e go ]; do printf .; sleep 0.05; done"
    job = launch("-n", 1, "sh", "-c", script, cwd=tmp_path)
    job.await_output(r"\[0\] \.")
    (tmp_path / "go").touch()
    assert job.finish() == 0
    assert job.output.replace(".", "") == "[0] \n"
