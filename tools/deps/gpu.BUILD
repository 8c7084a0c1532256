load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

_LIBRARIES = []  # found

cc_library(
    name = "headers",
    hdrs = glob([
        "cuda/*.h",
        "cuda/*.hpp",
        "cuda/crt/*",
        "cuda/nv/**",
    ]) + ["nccl/nccl.h"],
    includes = [
        "cuda",
        "nccl",
    ],
)

# For programs that call NCCL and the driver themselves. They record only the sonames, and so run
# against the machine's copies. Without the libraries, `//...` leaves them out.
cc_library(
    name = "libraries",
    linkopts = _LIBRARIES + ["-Wl,--allow-shlib-undefined"],
    target_compatible_with = [] if _LIBRARIES else [":libraries_not_found"],
    deps = [":headers"],
)

# No platform has this. @platforms//:incompatible would make Bazel download rules_license.
constraint_setting(name = "missing")

constraint_value(
    name = "libraries_not_found",
    constraint_setting = ":missing",
)
