workspace(name = "rankwire")

load("//tools/deps:python.bzl", "python_headers")
load("//tools/deps:repositories.bzl", "rankwire_dependencies")

rankwire_dependencies()

python_headers(name = "rankwire_python")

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
