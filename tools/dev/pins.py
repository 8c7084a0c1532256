"""The version of every dependency and tool. Each group is installed on its first use."""

# From PyPI. It installs everything else, from conda-forge.
INSTALLER = ("py-rattler==0.30.0",)

LIBRARIES = ("libgrpc==1.83.1", "libprotobuf==7.35.1", "openssl==3.6.5")

# Bazel needs an older gRPC than ours, so it cannot share an environment with the libraries.
BAZEL = ("bazel==7.7.1",)

TEST_TOOLS = (
    "python=3.12",
    "pytest==9.1.1",
    "pytest-timeout==2.4.0",
    "grpcio==1.78.1",
    "grpcio-tools==1.78.1",
)

LINTERS = (
    "python=3.11",
    "clang-tools==22.1.0",
    "clang-22==22.1.0",  # The compiler headers that clang-tidy reads.
    "buildifier==8.5.1",
    "ruff==0.16.9",
    "mypy==2.3.0",
)

# From Debian, since conda-forge does not have it.
CRITERION = "libcriterion-dev"
