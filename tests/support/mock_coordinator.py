"""A coordinator without TLS that answers GetStatus with what a test gives it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import message_factory
from support.command import WAIT_LIMIT
from support.standard_client import methods


def worker_status(rank, name=None, state=1, port=0, **fields):
    """The fields of a WorkerStatus. `state` is a WorkerState's number, by default RUNNING's."""
    place = {"rank": rank, "ip": "127.0.0.1", "port": port}
    return {"worker": {"name": name or f"worker{rank}", "state": state, **place}, **fields}


class MockCoordinator:
    """`status` is the fields of a JobStatus, or None for no job. Clear `answering` to freeze it."""

    def __init__(self, **status):
        self.status, self.asked = status, 0
        self.answering = threading.Event()
        self.answering.set()
        handlers = {"GetStatus": grpc.unary_unary_rpc_method_handler(self._get_status)}
        service = grpc.method_handlers_generic_handler("rankwire.v1.Coordinator", handlers)
        self._server = grpc.server(ThreadPoolExecutor(32), [service])
        self.coordinator = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.flags = ["--insecure", "--coordinator", self.coordinator]

    def _get_status(self, _, context):
        self.asked += 1
        self.answering.wait(WAIT_LIMIT)
        if self.status is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no job")
        reply = methods()["/rankwire.v1.Coordinator/GetStatus"].output_type
        fields = {"job": "train", "generation": 1, **self.status}
        return message_factory.GetMessageClass(reply)(**fields).SerializeToString()

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.stop(0).wait(WAIT_LIMIT)
