"""Each rank imports and uses the libraries in an order of its own, and then uses all again."""

import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from reporting import report


def square(name):
    lib = importlib.import_module(name)
    matrix = lib.arange(4, dtype=lib.float32).reshape([2, 2])
    return (matrix @ matrix).tolist()


def use_framework(name):
    # An exception that crosses the framework's C++ shows which runtime it is bound to.
    lib = importlib.import_module(name)
    try:
        lib.ones([2, 3]) @ lib.ones([2, 3])
    except (RuntimeError, ValueError):
        return square(name)
    return None


def use_grpc():
    grpc = importlib.import_module("grpc")
    methods = {"Upper": grpc.unary_unary_rpc_method_handler(lambda request, _: request.upper())}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Text", methods)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = channel.unary_unary("/Text/Upper")(b"grpc", timeout=60)
        server.stop(None).wait()
    return reply.decode()


def join():
    rankwire = importlib.import_module("rankwire")
    rankwire.init()
    return rankwire.all_gather(rankwire.me().rank)


def use(name):
    if name == "rankwire":
        return join()
    return use_grpc() if name == "grpc" else use_framework(name)


rank = int(os.environ["RANK"])
first = {name: use(name) for name in sys.argv[1 + rank].split(",")}
others = [name for name in first if name != "rankwire"]

rankwire = sys.modules["rankwire"]
rankwire.barrier()
neighbour = (rank + 1) % len(rankwire.workers())
served = {name: rankwire.rpc_sync(neighbour, use, (name,)) for name in others}
rankwire.shutdown()
report(rank, {"first": first, "served": served, "after": {name: use(name) for name in others}})
