load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "headers",
    hdrs = glob(["usr/include/**/*.h"]),
)

# With --sysroot alone, GCC would still take the host's start files and libraries first.
cc_library(
    name = "libraries",
    linkopts = [
        "'--sysroot={sysroot}'",
        "'-B{sysroot}/usr/lib64'",
        "'-L{sysroot}/usr/lib64'",
    ],
)
