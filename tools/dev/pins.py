"""The version of every dependency and tool. Each group is installed on its first use."""

# From PyPI. It installs everything else, from conda-forge.
INSTALLER = ("py-rattler==0.30.0",)

LIBRARIES = ("libgrpc==1.83.1", "libprotobuf==7.35.1", "openssl==3.6.5")

# Bazel needs an older gRPC than ours, so it cannot share an environment with the libraries.
BAZEL = ("bazel==7.7.1",)
