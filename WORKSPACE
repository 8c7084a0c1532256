workspace(name = "rankwire")

load("//tools/deps:repositories.bzl", "rankwire_dependencies")

rankwire_dependencies()

# Bazel's built-in workspace would download these three, only to reach rules that it has itself.
local_repository(
    name = "bazel_skylib",
    path = "tools/stubs/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "tools/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "tools/stubs/rules_python",
)
