"""The wheel bundles gRPC, OpenSSL, protobuf and libstdc++. The frameworks bring their own."""

import pytest

ORDERS = (
    "rankwire,torch,paddle,grpc",
    "torch,paddle,grpc,rankwire",
    "grpc,paddle,rankwire,torch",
)


@pytest.mark.slow
def test_torch_paddle_and_grpcio_work_before_rankwire_in_its_handlers_and_after_it(frameworks):
    others = {"torch": [[2, 3], [6, 11]], "paddle": [[2, 3], [6, 11]], "grpc": "GRPC"}
    expected = {"first": {**others, "rankwire": [0, 1, 2]}, "served": others, "after": others}
    assert frameworks.run_job(len(ORDERS), "coexist", *ORDERS) == [expected] * len(ORDERS)
