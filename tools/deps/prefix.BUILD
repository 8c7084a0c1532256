load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files(glob(["bin/*"]))

# DT_RPATH, unlike the newer DT_RUNPATH, also governs what our libraries load in turn. Without it,
# Criterion or a sanitizer could bring in the system's older libcrypto or libstdc++ first.
cc_library(
    name = "prefix",
    includes = ["include"],
    linkopts = [
        "'-L{prefix}/lib'",
        "'-Wl,--disable-new-dtags,-rpath,{prefix}/lib'",
    ],
)

cc_library(
    name = "grpc",
    hdrs = glob(["include/grpc/**"]) + ["include/absl/base/options.h"],
    linkopts = [
        "-lgrpc",
        "-lgpr",
        "-labsl_flags_commandlineflag",
        "-labsl_flags_reflection",
    ],
    deps = [":prefix"],
)

cc_library(
    name = "upb",
    hdrs = glob(["include/upb/**"]) + ["include/utf8_range.h"],
    linkopts = [
        "-lupb",
        "-lutf8_range",
    ],
    deps = [":prefix"],
)

cc_library(
    name = "upb_reflection",
    hdrs = glob(["include/google/**"]),
    deps = [":upb"],
)

cc_library(
    name = "openssl",
    hdrs = glob(["include/openssl/**"]),
    linkopts = [
        "-lssl",
        "-lcrypto",
    ],
    deps = [":prefix"],
)

cc_library(
    name = "libevent",
    hdrs = glob(["include/event2/**"]),
    linkopts = [
        "-levent_extra",
        "-levent_core",
    ],
    deps = [":prefix"],
)
