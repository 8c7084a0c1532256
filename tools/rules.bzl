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

_CC_INFO = CcInfo  # buildifier: disable=native-cc-info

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

def rw_shared_library(name, exports, deps, linkopts = [], **kwargs):
    """A shared object that holds its `deps`, and exports what the version script `exports` lists."""
    rw_binary(
        name = name,
        linkshared = True,
        linkopts = ["-Wl,--version-script=$(location %s)" % exports] + linkopts,
        deps = deps + [exports],
        **kwargs
    )

def _objects_impl(ctx):
    inputs = ctx.attr.library[_CC_INFO].linking_context.linker_inputs.to_list()
    archives = [archive for input in inputs for archive in input.libraries]
    return [DefaultInfo(files = depset([o for archive in archives for o in archive.pic_objects]))]

objects = rule(
    doc = "Every object file of a library and of its dependencies.",
    implementation = _objects_impl,
    attrs = {"library": attr.label(providers = [_CC_INFO])},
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
    native.cc_test(
        name = name,
        copts = _COPTS + copts,
        # Nothing refers to the section in which Criterion lists the tests.
        linkopts = _LINKOPTS + ["-Wl,--no-gc-sections"] + linkopts,
        linkstatic = True,
        deps = deps + [Label("//tools/testing:main")],
        **kwargs
    )
