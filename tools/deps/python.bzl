"""Python's headers. Only //python needs them, so other workspaces do not load this file."""

_BUILD = """
load("@rules_cc//cc:defs.bzl", "cc_library")

cc_library(
    name = "headers",
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _python_headers_impl(ctx):
    folder = ctx.os.environ.get("RANKWIRE_PYTHON_HEADERS")
    if not folder or not ctx.path(folder + "/Python.h").exists:
        fail("run Bazel as `./dev bazel`, or set RANKWIRE_PYTHON_HEADERS to the folder of Python.h")
    ctx.symlink(folder, "include")
    ctx.file("BUILD.bazel", _BUILD, executable = False)

python_headers = repository_rule(
    implementation = _python_headers_impl,
    environ = ["RANKWIRE_PYTHON_HEADERS"],
)
