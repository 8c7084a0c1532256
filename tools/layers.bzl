"""The order of the product's folders, which Bazel enforces through each target's visibility."""

load(":rules.bzl", "rw_library")

# From the bottom up. A folder may depend only on those in earlier rows.
_LAYERS = [
    ["proto"],
    ["common/base"],
    ["common/threads"],
    ["common/net"],
    ["common/membership"],
    ["common/config", "common/monitor"],
    ["common/tls"],
    ["common/telemetry", "common/transport"],
    ["common/transport/bulk", "common/transport/shm"],
    ["common/link", "common/runtime"],
    ["common/grpc"],
    ["common/transport/stream"],
    ["client", "coordinator/diagnosis", "server"],
    ["coordinator/core", "coordinator/client"],
    ["agent/snapshots", "coordinator/service"],
    ["coordinator/failover"],
    ["agent"],
    ["agent/coordination", "gpu", "launcher"],
    ["cli", "python"],
]

# buildifier: disable=unnamed-macro
def rw_part(deps = [], public = False):
    """The library of this folder's C files, named after the folder.

    Args:
      deps: what it uses beyond //common/base, gRPC, OpenSSL and upb, which every folder may.
      public: whether other workspaces may depend on it.
    """
    folder = native.package_name()
    level = [folder in layer for layer in _LAYERS].index(True)
    native.package_group(
        name = "users",
        packages = ["public" if public else "//..."] +
                   ["-//" + other for layer in _LAYERS[:level + 1] for other in layer],
    )

    rw_library(
        name = folder.rpartition("/")[2],
        srcs = native.glob(["*.c"], allow_empty = True),
        hdrs = native.glob(["*.h", "include/rankwire/*.h"], allow_empty = True),
        includes = native.glob(["include"], exclude_directories = 0, allow_empty = True),
        shipped = True,
        visibility = [":users"],
        deps = deps + (["//common/base"] if folder != "common/base" else []),
    )
