#!/bin/sh
# Calls a worker's function with grpcurl and jq. The servers describe themselves, so it needs no
# .proto file. See docs/clients.md.
set -eu
if [ $# -ne 5 ]; then
  echo "usage: call.sh COORDINATOR CERTS WORKER FUNCTION JSON" >&2
  exit 2
fi
coordinator=$1 certs=$2 worker=$3 function=$4 json=$5

# The server's certificate must have the name in $1, or if that is empty, the address's host.
call() {
  grpcurl -cacert "$certs/ca.crt" -cert "$certs/tls.crt" -key "$certs/tls.key" \
    -servername "$1" -max-time 30 -d @ "$2" "$3"
}

# An empty request asks for the job that the certificate is for.
job=$(echo '{}' | call "${COORDINATOR_NAME-}" "$coordinator" rankwire.v1.Coordinator/GetStatus)
name=$(printf %s "$job" | jq -r '"\(.job).\(.tenant).rankwire"')
address=$(printf %s "$job" | jq -r --arg name "$worker" '.workers[].worker | select(.name == $name)
  | if .ip | contains(":") then "[\(.ip)]:\(.port)" else "\(.ip):\(.port)" end')
if [ -z "$address" ]; then
  echo "no worker named $worker has joined" >&2
  exit 1
fi

# Protobuf's JSON has bytes in base64.
reply=$(jq -n --arg function "$function" --arg json "$json" '{$function, message: $json | @base64}' |
  call "$name" "$address" paddle.distributed.RpcBaseService/InvokeRpc)
printf %s "$reply" | jq -r '.message | @base64d'
