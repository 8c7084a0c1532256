"""The version of every dependency and tool. Each group is installed on its first use."""

# From PyPI. It installs everything else, from conda-forge.
INSTALLER = ("py-rattler==0.30.0",)

LIBRARIES = ("libgrpc==1.83.1", "libprotobuf==7.35.1", "openssl==3.6.5", "libevent==2.1.12")

# The build takes only headers from these. The tests and the examples use the libraries too.
GPU = (
    "nccl==2.29.2.1",
    "cuda-cudart-dev_linux-64==12.9.79",
    "cuda-driver-dev_linux-64==12.9.79",
    "cuda-crt-dev_linux-64==12.9.86",
)

# The oldest Python that the package supports. The extension is compiled against its headers.
PYTHON = ("python==3.11.17",)

# Rewrites the libraries that the wheel and an installed prefix bundle.
PATCHELF = ("patchelf==0.19.2",)

# Bazel needs an older gRPC than ours, so it cannot share an environment with the libraries.
BAZEL = ("bazel==7.7.1",)

TEST_TOOLS = (
    "python=3.12",
    "pytest==9.1.1",
    "pytest-timeout==2.4.0",
    "pytest-xdist==3.8.0",
    "grpcio==1.78.1",
    "grpcio-tools==1.78.1",
    "cloudpickle==3.1.2",
    "numpy==2.5.4",
)

LINTERS = (
    "python=3.11",
    "clang-tools==22.1.0",
    "clang-22==22.1.0",  # The compiler headers that clang-tidy reads.
    "buildifier==8.5.1",
    "ruff==0.16.9",
    "mypy==2.3.0",
)

ETCD = ("etcd==3.4.16",)

# From Debian, for promtool, which conda-forge's package lacks.
PROMETHEUS = "prometheus"

# From Debian, since conda-forge does not have it: the program, and the libraries that it loads.
IPERF3 = ("iperf3", "libiperf0", "libsctp1")

# For the tests of examples/clients. The last two are from Debian, and only for slow tests.
GRPCURL = ("grpcurl==1.9.3", "jq==1.8.2")
GO_CLIENT = (
    *("golang-go", "golang-google-grpc-dev", "golang-github-golang-protobuf-1-5-dev"),
    *("protobuf-compiler", "protoc-gen-go", "protoc-gen-go-grpc"),
)
JAVA_CLIENT = (
    *("default-jdk-headless", "libgrpc-java", "libgeronimo-annotation-1.3-spec-java"),
    *("libguava-java", "libnetty-java", "libperfmark-java", "libprotobuf-java"),
    *("libnetty-tcnative-java", "libnetty-tcnative-jni"),
    *("protobuf-compiler", "protobuf-compiler-grpc-java-plugin"),
)

# From Debian, since conda-forge does not have it.
CRITERION = "libcriterion-dev"

# For a core of the PyTorch tests. Its Python is a third version, after the two above.
CPU_PYTORCH = ("python=3.13", "pytorch-cpu==2.14.1", "numpy==2.5.4", "cloudpickle==3.1.2")

# From PyPI, for the slow tests, the tests on a GPU and the benchmark of rings.
FRAMEWORKS = (
    "torch==2.16.0",
    "paddlepaddle==3.0.0",  # The last release whose wheel was built with RPC.
    "grpcio==1.86.1",
    "numpy==2.2.6",
    "cloudpickle==3.1.2",
)

# For ./dev fuzz: the compiler, and the runtimes of libFuzzer and the sanitizers.
FUZZER = ("clang-22==22.1.0", "compiler-rt22==22.1.0")
