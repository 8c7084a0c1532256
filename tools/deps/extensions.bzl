"""For MODULE.bazel: the same repositories that WORKSPACE declares."""

load(":python.bzl", "python_headers")
load(":repositories.bzl", "rankwire_dependencies")

def _installed_impl(_ctx):
    rankwire_dependencies()
    python_headers(name = "rankwire_python")

installed = module_extension(
    doc = "The libraries and headers that are installed on this machine. It downloads nothing.",
    implementation = _installed_impl,
)
