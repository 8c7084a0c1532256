"""The C rules of this project: Bazel's own, with our language and warning flags."""

_COPTS = [
    "-std=c17",
    "-D_GNU_SOURCE",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
    "-Wextra",
    "-Wformat=2",
    "-Wimplicit-fallthrough",
    "-Wmissing-prototypes",
    "-Wold-style-definition",
    "-Wpointer-arith",
    "-Wshadow",
    "-Wstrict-prototypes",
    "-Wundef",
    "-Wvla",
    "-Werror",
]

_LINKOPTS = ["-pthread"]

def rw_library(name, copts = [], linkopts = [], **kwargs):
    native.cc_library(
        name = name,
        copts = _COPTS + copts,
        linkopts = _LINKOPTS + linkopts,
        linkstatic = True,
        **kwargs
    )

def rw_binary(name, copts = [], linkopts = [], **kwargs):
    native.cc_binary(name = name, copts = _COPTS + copts, linkopts = _LINKOPTS + linkopts, **kwargs)

def rw_test(name, copts = [], linkopts = [], deps = [], **kwargs):
    """A binary of Criterion tests."""
    native.cc_test(
        name = name,
        copts = _COPTS + copts,
        # Nothing refers to the section in which Criterion lists the tests.
        linkopts = _LINKOPTS + ["-Wl,--no-gc-sections"] + linkopts,
        linkstatic = True,
        deps = deps + [Label("//tools/testing:main")],
        **kwargs
    )
