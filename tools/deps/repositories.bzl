"""Rankwire's dependencies, for this workspace and for those that depend on it."""

_LINKED = [
    "bin/protoc",
    "bin/protoc-gen-upb",
    "bin/protoc-gen-upb_minitable",
    "include/absl/base/options.h",
    "include/event2",
    "include/google/protobuf/descriptor.upb.h",
    "include/google/protobuf/descriptor.upb_minitable.h",
    "include/grpc",
    "include/openssl",
    "include/upb",
    "include/utf8_range.h",
]

def _prefix_repository_impl(ctx):
    prefix = ctx.os.environ.get("RANKWIRE_DEPS")
    if not prefix:
        fail("RANKWIRE_DEPS is not set: run Bazel as `./dev bazel`, or set it to the folder " +
             "in which gRPC, upb, OpenSSL and libevent are installed")
    for path in _LINKED:
        if not ctx.path(prefix + "/" + path).exists:
            fail("RANKWIRE_DEPS is %s, which has no %s" % (prefix, path))
        ctx.symlink(prefix + "/" + path, path)
    ctx.template("BUILD.bazel", Label(":prefix.BUILD"), {"{prefix}": prefix}, executable = False)

_prefix_repository = repository_rule(
    implementation = _prefix_repository_impl,
    environ = ["RANKWIRE_DEPS"],
)

def _find_header(ctx, prefixes, name):
    for prefix in prefixes.split(":"):
        if ctx.path(prefix + "/include/" + name).exists:
            return prefix + "/include"
    fail(("there is no include/%s under %s: run Bazel as `./dev bazel`, or set " +
          "RANKWIRE_GPU_DEPS to the folders in which CUDA and NCCL are installed") % (name, prefixes))

def _find_library(ctx, prefixes, name):
    for prefix in prefixes.split(":"):
        for folder in ("lib", "lib64", "lib/%s-linux-gnu" % ctx.os.arch.replace("amd64", "x86_64")):
            path = "/".join([prefix, folder, name])
            if ctx.path(path).exists:
                return ["'%s'" % path]
    return []

def _gpu_repository_impl(ctx):
    prefixes = ctx.os.environ.get("RANKWIRE_GPU_DEPS") or "/usr/local/cuda:/usr"
    ctx.symlink(_find_header(ctx, prefixes, "cuda.h"), "cuda")
    ctx.symlink(_find_header(ctx, prefixes, "nccl.h") + "/nccl.h", "nccl/nccl.h")
    nccl = _find_library(ctx, prefixes, "libnccl.so.2")
    driver = _find_library(ctx, prefixes, "stubs/libcuda.so")
    found = {"[]  # found": repr(nccl + driver if nccl and driver else [])}
    ctx.template("BUILD.bazel", Label(":gpu.BUILD"), found, executable = False)

_gpu_repository = repository_rule(
    implementation = _gpu_repository_impl,
    environ = ["RANKWIRE_GPU_DEPS"],
)

def _sysroot_repository_impl(ctx):
    sysroot = ctx.os.environ.get("RANKWIRE_SYSROOT")
    if not sysroot or not ctx.path(sysroot + "/usr/lib64/libc.so").exists:
        fail("RANKWIRE_SYSROOT names no sysroot: run Bazel as `./dev bazel`, or pass " +
             "--define=rankwire_glibc=host to build against this machine's glibc")
    ctx.symlink(sysroot + "/usr/include", "usr/include")
    ctx.template("BUILD.bazel", Label(":sysroot.BUILD"), {"{sysroot}": sysroot}, executable = False)

_sysroot_repository = repository_rule(
    implementation = _sysroot_repository_impl,
    environ = ["RANKWIRE_SYSROOT"],
)

def rankwire_dependencies():
    """Declares what $RANKWIRE_DEPS, $RANKWIRE_GPU_DEPS and $RANKWIRE_SYSROOT hold."""
    _prefix_repository(name = "rankwire_deps")
    _gpu_repository(name = "rankwire_gpu")
    _sysroot_repository(name = "rankwire_sysroot")
