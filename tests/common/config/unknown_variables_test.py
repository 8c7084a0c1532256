"""A misspelt RANKWIRE_ variable gets one warning, and a real one gets none."""

import os
import re
import subprocess
from pathlib import Path

from support.command import free_addresses, rankwire, worker

ROOT = Path(__file__).parents[3]
TYPO = {"RANKWIRE_HEARTBEAT_TIMOUT": "2"}
SAID = "RANKWIRE_HEARTBEAT_TIMOUT is set, and has no effect: the nearest name that Rankwire knows "
SAID += "is RANKWIRE_HEARTBEAT_TIMEOUT\n"


def warnings(variables):
    """The warnings of a command that reads no setting, by variable."""
    log = rankwire("certs", "--help", env=variables).stderr
    return dict(re.findall(r"warning: (\S+) is set, and has no effect: (.*)", log))


def names_in(*folders):
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".c", ".h", ".py", ".bzl")]
    return {
        name
        for path in sources
        if path.name != "unknown_variables.c"
        for name in re.findall(r"\bRANKWIRE_[A-Z_]*[A-Z]\b", path.read_text())
        if not name.endswith("_H")
    }


def test_the_known_names_are_those_of_the_sources():
    product = ["agent", "cli", "client", "common", "coordinator", "gpu", "launcher", "python"]
    used = names_in(*product, "server", "bench", "examples", "tools")
    assert {"RANKWIRE_RANK", "RANKWIRE_DEPS"} < used
    assert warnings(dict.fromkeys(used, "1")) == {}
    listed = (ROOT / "common/config/unknown_variables.c").read_text()
    assert set(re.findall(r'"(RANKWIRE_\w+)["=]', listed)) <= used


def test_the_nearest_name_is_given_and_the_value_is_not():
    nearest = {
        "RANKWIRE_WORLDSIZE": "RANKWIRE_WORLD_SIZE",
        "RANKWIRE_SECRTE": "RANKWIRE_SECRET",
        "RANKWIRE_HEARTBEAT": "RANKWIRE_HEARTBEAT_TIMEOUT",
        "RANKWIRE_MASTER_ADDR": "RANKWIRE_MASTER",
        "RANKWIRE_LOG_LEVEL": "RANKWIRE_LOG",
        "RANKWIRE_rank": "RANKWIRE_RANK",
        "RANKWIRE_PORT": "RANKWIRE_BULK_PORT",
        "RANKWIRE_CALL_TIMEOUT": "call_timeout is an option that only the program can give",
    }
    said = warnings(dict.fromkeys(nearest, "private"))
    assert {name: text.rpartition("knows is ")[2] for name, text in said.items()} == nearest
    assert "private" not in str(said)
    assert len(warnings({"RANKWIRE_" + "X" * 5000: "1", "RANKWIRE_\x1b[2J": "1"})) == 2


def test_kubernetes_variables_an_empty_one_and_the_level_error_give_no_warning():
    links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "1", "SERVICE_PORT_GRPC": "1"}
    links |= dict.fromkeys(["PORT", "PORT_1_TCP"], "tcp://10.0.0.1:1")
    links |= dict.fromkeys(["PORT_1_TCP_PROTO", "PORT_1_TCP_PORT", "PORT_1_UDP_ADDR"], "1")
    services = ["RANKWIRE", "RANKWIRE_COORDINATOR"]
    injected = {f"{each}_{key}": value for each in services for key, value in links.items()}
    assert warnings({**injected, "RANKWIRE_TYPO": ""}) == {}
    assert warnings({**TYPO, "RANKWIRE_LOG": "error"}) == {}


def test_a_worker_warns_even_if_the_typing_error_makes_it_fail():
    variables = {**os.environ, **TYPO, "RANKWIRE_RANK": "5"}
    done = subprocess.run(
        worker("start"), env=variables, capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode != 0
    assert done.stderr.count(SAID) == 1


def test_the_launcher_warns_once_for_all_and_a_worker_of_what_only_it_has():
    program = ["env", "RANKWIRE_HEARTBEAT=1", *worker("start", "shutdown")]
    done = rankwire("run", "-n", 2, *program, env=TYPO)
    assert done.returncode == 0
    assert done.stderr.count(SAID) == 1
    assert done.stderr.count("RANKWIRE_HEARTBEAT is set") == 2


def test_the_doctor_reports_it_once():
    done = rankwire("doctor", "--coordinator", *free_addresses(1), env=TYPO)
    assert f"warning  settings     {SAID}" in done.stdout
    assert (done.stdout + done.stderr).count(SAID) == 1
