"""One fuzz target, as a libFuzzer program and as a quick test."""

load("//tools:rules.bzl", "rw_binary", "rw_library", "rw_test")

def fuzz_target(name, rounds, deps, linkopts = []):
    """NAME.c and seeds/NAME give NAME_fuzzer, and NAME_test, which tries `rounds` mutations."""
    rw_library(name = name, testonly = True, srcs = [name + ".c"], linkopts = linkopts, deps = deps + [":support"])
    rw_binary(
        name = name + "_fuzzer",
        testonly = True,
        linkopts = ["-fsanitize=fuzzer"],
        tags = ["manual"],  # Only clang can link it.
        deps = [name, ":libfuzzer"],
    )
    rw_test(
        name = name + "_test",
        srcs = ["mutation_test.c"],
        data = native.glob(["seeds/%s/*" % name]),
        local_defines = ["FUZZ_NAME=" + name, "FUZZ_ROUNDS=%d" % rounds],
        deps = [name, ":support"],
    )
