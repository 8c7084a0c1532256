"""The version of every dependency and tool. Each group is installed on its first use."""

# From PyPI. It installs everything else, from conda-forge.
INSTALLER = ("py-rattler==0.30.0",)

LIBRARIES = ("libgrpc==1.83.1", "libprotobuf==7.35.1", "openssl==3.6.5", "libevent==2.1.12")

# The oldest glibc and kernel that the packages support, which are those of RHEL 8.
GLIBC = (2, 28)
SYSROOT = (f"sysroot_linux-64=={GLIBC[0]}.{GLIBC[1]}", "kernel-headers_linux-64==4.18.0")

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

# For a slow test of MODULE.bazel.
CURRENT_BAZEL = ("bazel==9.0.0",)

# From PyPI, for a slow test of the wheel.
AUDITWHEEL = ("auditwheel==6.8.2", "packaging==26.4", "pyelftools==0.32")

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

# From Debian, for the slow tests of the dashboard.
CHROMIUM = ("chromium", "chromium-driver", "fonts-dejavu-core")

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

# From PyPI, each with what it needs beyond FRAMEWORKS: for the benchmarks, and for the tests
# of examples.
RAY = (
    *("ray==2.61.0", "attrs==26.1.0", "charset-normalizer==3.5.3", "click==8.5.1"),
    *("jsonschema==4.26.0", "jsonschema-specifications==2025.9.1", "msgpack==1.2.4"),
    *("packaging==26.4", "PyYAML==6.0.5", "referencing==0.37.0", "requests==2.34.2"),
    *("rpds-py==2026.9.1", "urllib3==2.8.1"),
)
MONARCH = (
    *("torchmonarch==0.7.0", "blinker==1.9.0", "charset-normalizer==3.5.3", "click==8.5.1"),
    *("click-option-group==0.5.10", "clusterscope==0.0.32", "Flask==3.1.3", "itsdangerous==2.2.0"),
    *("lark==1.3.1", "mypy_extensions==1.2.0", "opentelemetry-api==1.46.2", "pyarrow==27.0.0"),
    *("pyre-extensions==0.0.32", "pyzmq==27.3.0", "requests==2.34.2", "tabulate==0.10.0"),
    *("typing-inspect==0.9.0", "urllib3==2.8.1", "Werkzeug==3.1.9", "xxhash==4.1.0"),
)
# It cannot be imported with a later OpenTelemetry.
TORCHFT = (
    *("torchft==0.2.0", "charset-normalizer==3.5.3", "googleapis-common-protos==1.72.0"),
    *("opentelemetry-api==1.39.1", "opentelemetry-proto==1.39.1", "opentelemetry-sdk==1.39.1"),
    *("opentelemetry-exporter-otlp-proto-common==1.39.1", "requests==2.34.2", "urllib3==2.8.1"),
    *("opentelemetry-exporter-otlp-proto-http==1.39.1", "importlib_metadata==8.7.0"),
    *("opentelemetry-semantic-conventions==0.60b1", "zipp==3.23.0"),
)
TRANSFORMERS = (
    *("transformers==5.27.1", "annotated-doc==0.0.7", "annotated-types==0.9.0", "click==8.5.1"),
    *("hf-xet==1.8.2", "httpcore2==2.18.4", "httpx2==2.18.4", "huggingface_hub==2.8.0"),
    *("kernels==0.19.3", "markdown-it-py==4.4.0", "mdurl==0.1.2", "packaging==26.4"),
    *("pydantic==2.14.4", "pydantic_core==2.50.5", "Pygments==2.21.1", "PyYAML==6.0.5"),
    *("regex==2026.12.32", "rich==15.0.0", "safetensors==0.8.0", "shellingham==1.5.4"),
    *("tokenizers==0.23.3", "tomlkit==0.15.3", "tqdm==4.70.2", "truststore==0.10.5"),
    *("typer==0.31.1", "typing-inspection==0.4.5"),
)
TORCHRL = (
    *("torchrl==0.15.0", "hoptorch==0.1.4", "packaging==26.4", "pyvers==0.2.3"),
    *("tensordict==0.15.7", "tqdm==4.70.2"),
)
PYG = (
    *("torch-geometric==2.8.1", "packaging==26.4", "psutil==7.2.2", "pyparsing==3.3.4"),
    *("charset-normalizer==3.5.3", "requests==2.34.2", "urllib3==2.8.1"),
    *("tqdm==4.70.2", "xxhash==4.1.0"),
)

# For ./dev fuzz: the compiler, and the runtimes of libFuzzer and the sanitizers.
FUZZER = ("clang-22==22.1.0", "compiler-rt22==22.1.0")
