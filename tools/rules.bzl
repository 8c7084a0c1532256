"""The C rules of this project: Bazel's own, with our language and warning flags."""

# Not from a file for each rule: the rules_cc that Bazel 7 gives a WORKSPACE has none.
load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_binary", "cc_library", "cc_test")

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

_LINKOPTS = ["-pthread", "-ldl"]

def _with_sysroot(values):
    return select({Label("//tools/deps:use_sysroot"): values, "//conditions:default": []})

_SYSROOT_HEADERS = Label("@rankwire_sysroot//:headers")
_SYSROOT_LIBRARIES = Label("@rankwire_sysroot//:libraries")

# What compiles a target against the oldest glibc that we support, so that it can use nothing newer.
SYSROOT_COPTS = _with_sysroot([
    "--sysroot=" + _SYSROOT_HEADERS.workspace_root,
    # GCC would otherwise name these headers by absolute paths, which Bazel refuses.
    "-isystem%s/usr/include" % _SYSROOT_HEADERS.workspace_root,
])
SYSROOT_DEPS = _with_sysroot([_SYSROOT_HEADERS])

def rw_library(name, copts = [], linkopts = [], deps = [], shipped = False, **kwargs):
    """A static library. One that is `shipped` goes into a package, so it uses the oldest glibc."""
    cc_library(
        name = name,
        copts = _COPTS + copts + (SYSROOT_COPTS if shipped else []),
        deps = deps + (SYSROOT_DEPS if shipped else []),
        linkopts = _LINKOPTS + linkopts,
        linkstatic = True,
        **kwargs
    )

def rw_binary(name, copts = [], linkopts = [], deps = [], shipped = False, **kwargs):
    """A program. One that is `shipped` goes into a package, so it uses the oldest glibc."""
    cc_binary(
        name = name,
        copts = _COPTS + copts + (SYSROOT_COPTS if shipped else []),
        linkopts = _LINKOPTS + linkopts,
        deps = deps + (SYSROOT_DEPS + _with_sysroot([_SYSROOT_LIBRARIES]) if shipped else []),
        **kwargs
    )

def rw_shared_library(name, exports, deps, linkopts = [], **kwargs):
    """A shared object that holds its `deps`, and exports what the version script `exports` lists."""
    rw_binary(
        name = name,
        shipped = True,
        linkshared = True,
        linkopts = ["-Wl,--version-script=$(location %s)" % exports] + linkopts,
        deps = deps + [exports],
        **kwargs
    )

def _objects_impl(ctx):
    inputs = ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
    archives = [archive for input in inputs for archive in input.libraries]
    return [DefaultInfo(files = depset([o for archive in archives for o in archive.pic_objects]))]

objects = rule(
    doc = "Every object file of a library and of its dependencies.",
    implementation = _objects_impl,
    attrs = {"library": attr.label(providers = [CcInfo])},
)

def _mirror_impl(ctx):
    links = []
    for source in ctx.files.srcs:
        link = ctx.actions.declare_file(source.owner.name)
        ctx.actions.symlink(output = link, target_file = source)
        links.append(link)
    return [DefaultInfo(files = depset(links))]

mirror = rule(
    doc = "Links source files of this package into bazel-bin, beside what is built there.",
    implementation = _mirror_impl,
    attrs = {"srcs": attr.label_list(allow_files = True)},
)

def rw_test(name, copts = [], linkopts = [], deps = [], **kwargs):
    """A binary of Criterion tests."""
    cc_test(
        name = name,
        copts = _COPTS + copts,
        # Nothing refers to the section in which Criterion lists the tests.
        linkopts = _LINKOPTS + ["-Wl,--no-gc-sections"] + linkopts,
        linkstatic = True,
        deps = deps + [Label("//tools/testing:main")],
        **kwargs
    )
