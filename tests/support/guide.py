"""Types the blocks of the users' guides into a shell."""

import os
import re
import shlex
import sys
from pathlib import Path

from support.command import binary
from support.installed import ROOT, run, setting


def built():
    """The variables with which `rankwire` and `python` are those of the build under test."""
    path = [binary("cli"), str(Path(sys.executable).parent), os.environ["PATH"]]
    return {"PATH": ":".join(path), "PYTHONPATH": binary("python")}


def shell(script, cwd, env=None):
    """Returns the standard output of a script, each command of which must succeed."""
    return run("bash", "-ec", script, cwd=cwd, env={**os.environ, **(env or {})}, input="")


def with_this_build(script):
    """Points `./dev` and `bazel-bin` at this checkout and the output base under test."""
    dev = shlex.join([setting("RANKWIRE_TEST_PYTHON"), str(ROOT / "dev")])
    base = shlex.quote(f"--output_base={setting('RANKWIRE_TEST_OUTPUT_BASE')}")
    script = script.replace("bazel-bin", shlex.quote(setting("RANKWIRE_TEST_BIN")))
    return re.sub(r"\./dev (\w+)", lambda found: f"{dev} {found[1]} {base}", script)


def assert_prints_its_comments(program, command, folder, env):
    """Runs it as program.py. The comment after each `print` is its line, where ... is anything."""
    (folder / "program.py").write_text(program)
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert promised
    pattern = "".join(rf"(\[0\] )?{re.escape(line)}\n" for line in promised)
    output = shell(command, folder, env)
    assert re.fullmatch(pattern.replace(re.escape("..."), ".+"), output), output
