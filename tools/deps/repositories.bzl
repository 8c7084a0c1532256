"""Rankwire's dependencies, for this workspace and for those that depend on it."""

_LINKED = [
    "bin/protoc",
    "bin/protoc-gen-upb",
    "bin/protoc-gen-upb_minitable",
    "include/grpc",
    "include/openssl",
    "include/upb",
    "include/utf8_range.h",
]

def _prefix_repository_impl(ctx):
    prefix = ctx.os.environ.get("RANKWIRE_DEPS")
    if not prefix:
        fail("RANKWIRE_DEPS is not set: run Bazel as `./dev bazel`, or set it to the folder " +
             "in which gRPC, upb and OpenSSL are installed")
    for path in _LINKED:
        if not ctx.path(prefix + "/" + path).exists:
            fail("RANKWIRE_DEPS is %s, which has no %s" % (prefix, path))
        ctx.symlink(prefix + "/" + path, path)
    ctx.template("BUILD.bazel", Label(":prefix.BUILD"), {"{prefix}": prefix}, executable = False)

_prefix_repository = repository_rule(
    implementation = _prefix_repository_impl,
    environ = ["RANKWIRE_DEPS"],
)

def rankwire_dependencies():
    """Declares @rankwire_deps: the gRPC, upb and OpenSSL installed under $RANKWIRE_DEPS."""
    _prefix_repository(name = "rankwire_deps")
