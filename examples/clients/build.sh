#!/bin/sh
# Generates a client's stubs, and leaves the program as FOLDER/call. The libraries for Go and Java
# are Debian's; tools/dev/pins.py lists the packages.
set -eu
usage="usage: build.sh python|go|java FOLDER"
mkdir -p "${2:?$usage}"
out=$(realpath "$2")
cd "$(dirname "$0")/../.."
set -- "$1" proto/coordinator.proto proto/rpc.proto

case $1 in
python)
  python=${PYTHON:-python3}
  "$python" -m grpc_tools.protoc -I. --python_out="$out" --grpc_python_out="$out" "$2" "$3"
  { echo "#!$(command -v "$python")" && cat examples/clients/call.py; } >"$out/call"
  ;;
go)
  # The files name no Go package, so they are given one here.
  package="M$2=call/pb;pb,M$3=call/pb;pb"
  mkdir -p "$out/src/call"
  protoc -I. --go_out="$out/src" --go_opt="$package" \
    --go-grpc_out="$out/src" --go-grpc_opt="$package" "$2" "$3"
  cp examples/clients/call.go "$out/src/call"
  GO111MODULE=off GOPATH="$out:/usr/share/gocode" go build -o "$out/call" call
  ;;
java)
  jars=$(printf %s: /usr/share/java/grpc-*.jar /usr/share/java/netty-*.jar \
    /usr/share/java/guava.jar /usr/share/java/perfmark-api.jar /usr/share/java/protobuf.jar \
    /usr/share/java/geronimo-annotation-1.3-spec.jar)
  protoc -I. --plugin=protoc-gen-grpc="$(command -v grpc_java_plugin)" \
    --java_out="$out" --grpc_out="$out" "$2" "$3"
  javac -cp "$jars" -sourcepath "$out" -d "$out" examples/clients/Call.java
  # Debian's Netty negotiates HTTP/2 only through OpenSSL, and looks for this file by another name.
  cp /usr/lib/*/jni/libnetty-tcnative.so "$out/libnetty_tcnative.so"
  printf '#!/bin/sh\nexec java -Djava.library.path="%s" -cp "%s" Call "$@"\n' \
    "$out" "$jars$out" >"$out/call"
  ;;
*)
  echo "$usage" >&2
  exit 2
  ;;
esac
chmod +x "$out/call"
