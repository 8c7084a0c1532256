"""The command's help, and what it says of wrong usage."""

import pytest
from support.command import rankwire, succeed

from tools.package import project


def test_the_version_is_the_packages():
    assert succeed("--version") == f"rankwire {project.version()}\n"


@pytest.mark.parametrize(
    "command", [[], ["run"], ["status"], ["call"], ["doctor"], ["coordinator"], ["remove"]]
)
@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_goes_to_standard_output(command, flag):
    assert succeed(*command, flag).startswith(" ".join(["Usage: rankwire", *command]))


def test_no_command_shows_the_commands_as_an_error():
    done = rankwire()
    assert (done.returncode, done.stdout) == (2, "")
    assert "status" in done.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("launch", "unknown command launch"),
        ("--certs folder status", "unknown option --certs: a command's options follow it"),
        ("\x1b[2J", "unknown command \\x1b[2J"),
        ("run true", "-n"),
        ("run -n", "-n needs a value"),
        ("run -n 2", "program"),
        ("run -n 2 --", "program"),
        ("run -n 0 true", '"0"'),
        ("run -n 2x true", '"2x"'),
        ("run -n 1048577 true", "1048576"),
        ("run -n 2 --certs= true", "--certs is empty"),
        ("run -n 2 --job a/b true", '"a/b"'),
        ("run -n 2 --job --elastic true", "--job needs a value before --elastic"),
        ("run -x -n 2 true", "unknown option -x"),
        ("status --jsno", "unknown option --jsno"),
        ("status --coordinator", "--coordinator needs a value"),
        ("status --coordinator 127.0.0.1", '--coordinator is "127.0.0.1": it has no port'),
        ("status --coordinator 127.0.0.1:1 --job=", "--job is empty"),
        ("status --coordinator 127.0.0.1:1 --json=1", "--json takes no value"),
        ("status --coordinator=127.0.0.1:1 -json", "unknown option -j"),
        ("status extra", '"extra"'),
        ("status --tenant a/b", '"a/b"'),
        ("coordinator", "--listen is required"),
        ("coordinator --listen host:port", "--listen"),
        ("coordinator --listen 127.0.0.1:0 extra", '"extra"'),
        ("coordinator --listen 127.0.0.1:0 --certs=", "--certs is empty"),
        ("coordinator --listen 127.0.0.1:0 --audit-log --insecure", "--audit-log needs a value"),
        ("coordinator --listen 127.0.0.1:0 --metrics 9400", '--metrics is "9400"'),
        ("coordinator --listen 127.0.0.1:0 --certs folder --insecure", "--insecure turns TLS off"),
        ("remove --tenant vision", "--job is required"),
        ("remove --job=", "job"),
        ("doctor --fix", "unknown option --fix"),
        ("doctor extra", '"extra"'),
        ("doctor --coordinator nowhere", "it has no port"),
        ("doctor --job a/b", '"a/b"'),
        ("doctor --insecure --certs folder", "give only one"),
        ("call worker0", "a function"),
        ("call worker0 echo one two", "one payload"),
        ("call --timeout 0 worker0 echo", '"0"'),
        ("call --timeout nan worker0 echo", '"nan"'),
        ("call --timeout 5s worker0 echo", '"5s"'),
    ],
)
def test_wrong_usage_gives_one_line_and_status_2(args, cause):
    done = rankwire(*args.split())
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert "--help" in line


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        done = rankwire("--version", stdout=full)
    assert done.returncode == 1
    assert "No space left" in done.stderr
