"""The command line of `./dev`."""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path
from typing import NoReturn

from bench import suites
from tools.dev import fuzz, lint, test
from tools.dev.bazel import Bazel
from tools.dev.process import ROOT, DevError, run, say
from tools.package import gpu_tests, prefix, wheel


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="./dev", description="Each command first installs the tools that it needs."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--output_base", metavar="DIR", help="Bazel's output base")
        return command

    add("demo", "run a job of four workers, then one that survives a loss")

    command = add("test", "run the tests, under ASan and UBSan where they can be")
    command.add_argument("pattern", nargs="?", help="a part of a test's name or path")
    command.add_argument("--all", action="store_true", help="include the tests marked slow")
    command.add_argument("--no-cache", action="store_true", help="rerun what has passed before")
    command.add_argument(
        "--quick", action="store_true", help="leave out the sanitizers; with --tsan, most tests"
    )
    kind = command.add_mutually_exclusive_group()
    kind.add_argument("--tsan", action="store_true", help="only under ThreadSanitizer")
    kind.add_argument("--gpu", action="store_true", help="only the tests that need a GPU")
    command.add_argument("--pack", metavar="FILE", help="with --gpu: write them to a .tar.gz")

    command = add("lint", "run the formatters, the linters and the type checker")
    command.add_argument("paths", nargs="*", help="files or folders; by default, all")
    command.add_argument("--fix", action="store_true", help="reformat, and apply safe fixes")
    command.add_argument("--no-cache", action="store_true", help="rerun what has passed before")

    command = add("fuzz", "run libFuzzer on the parsers, under ASan and UBSan")
    command.add_argument("names", nargs="*", help=f"of {', '.join(fuzz.names())}; by default, all")
    command.add_argument("--seconds", metavar="N", type=int, default=600, help="for each; 600")

    command = add("bench", "measure Rankwire beside its peers")
    command.add_argument("names", nargs="*", help=f"of {', '.join(suites.SUITES)}; by default, all")

    command = add("wheel", "build a self-contained wheel, and print its path")
    command.add_argument("--out", metavar="DIR", default=ROOT / "dist", help="by default, dist")

    command = add("install", "install the command, and the C library with its headers")
    command.add_argument("prefix", metavar="PREFIX", help="a folder, such as ~/.local")

    commands.add_parser("bazel", help="run Bazel with the arguments that follow")
    return parser


def _become_bazel(args: list[str]) -> NoReturn:
    bazel = Bazel()
    os.execve(bazel.command[0], [*bazel.command, *args], bazel.env)


def _become_demo(bazel: Bazel) -> NoReturn:
    binaries = bazel.build(["//cli:rankwire", "//examples:demo", "//examples:survive"])
    launch = [f"{binaries}/cli/rankwire", "run", "-n", "4"]
    say("four workers call each other (examples/demo.c)")
    if run([*launch, "--", f"{binaries}/examples/demo"]) != 0:
        raise DevError("the first job failed")
    say("one of four workers is killed, and the rest finish its work (examples/survive.c)")
    flags = ["--elastic", "--max-restarts", "0"]
    os.execv(launch[0], [*launch, *flags, "--", f"{binaries}/examples/survive"])


def _test(bazel: Bazel, args: argparse.Namespace) -> bool:
    if args.pack is not None:
        if not args.gpu or args.pattern:
            raise DevError(
                "--pack needs --gpu, and takes no pattern: give that to the archive's run"
            )
        gpu_tests.pack(bazel, Path(args.pack).resolve())
        say(f"unpack {args.pack} on a machine with a GPU, and start rankwire-gpu-tests/run")
        return True
    select = test.Selection(args.pattern, args.all, not args.no_cache)
    if args.tsan:
        return test.run_for_races(bazel, select, quick=args.quick)
    return test.run_on_gpu(bazel, select) if args.gpu else test.run(bazel, select, quick=args.quick)


def _run(argv: list[str]) -> bool:
    if argv[:1] == ["bazel"]:
        _become_bazel(argv[1:])
    args = _parser().parse_args(argv)
    bazel = Bazel(args.output_base)
    if args.command == "demo":
        _become_demo(bazel)
    if args.command == "test":
        return _test(bazel, args)
    if args.command == "lint":
        return lint.run(bazel, args.paths, fix=args.fix, cached=not args.no_cache)
    if args.command == "fuzz":
        return fuzz.run(bazel, args.names, args.seconds)
    if args.command == "wheel":
        print(wheel.build(bazel, Path(args.out).resolve()))
    elif args.command == "install":
        prefix.install(bazel, Path(args.prefix).resolve())
        say(f"installed in {args.prefix}")
    else:
        suites.run(bazel, args.names)
    return True


def main(argv: list[str]) -> int:
    try:
        return 0 if _run(argv) else 1
    except (DevError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
