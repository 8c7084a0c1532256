"""Rank 0 sends tensors of the framework that is named to rank 1, and gets them back."""

import gc
import importlib
import sys

import numpy as np
from reporting import report

import rankwire
from rankwire import _native, _pickling

DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "float8_e4m3fn", "float8_e5m2"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
lib = importlib.import_module(sys.argv[1])


class Torch:
    def cast(self, tensor, dtype):
        return tensor.to(getattr(lib, dtype))

    def with_gradient(self, tensor):
        return tensor.requires_grad_()

    def layout(self, tensor):
        return tensor.stride(), tensor.requires_grad

    def own_cases(self, grid):
        waves = lib.complex(grid, grid + 1)
        return {
            "parameter": lib.nn.Linear(40, 30).weight,
            "frozen parameter": lib.nn.Parameter(grid, requires_grad=False),
            "conjugate": waves.conj(),
            "negated": waves.conj().imag,
        }

    def sparse(self, tensor):
        return tensor.to_sparse()


class Paddle:
    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def with_gradient(self, tensor):
        tensor.stop_gradient = False
        return tensor

    def layout(self, tensor):
        settings = [tensor.name, tensor.optimize_attr] if hasattr(tensor, "trainable") else None
        return tensor.strides, not tensor.stop_gradient, settings

    def own_cases(self, grid):
        frozen = lib.ParamAttr(name="frozen", trainable=False, learning_rate=0.5)
        return {
            "parameter": lib.nn.Linear(40, 30).weight,
            "frozen parameter": lib.create_parameter([3], "float32", attr=frozen),
            "reversed": grid[::-1, ::-2],
        }

    def sparse(self, tensor):
        return tensor.to_sparse_coo(2)


framework = Torch() if sys.argv[1] == "torch" else Paddle()


def make_grid(rows=40, columns=60):
    return lib.arange(rows * columns, dtype=lib.float32).reshape([rows, columns])


def cases():
    grid = make_grid()
    return {
        **{dtype: framework.cast(grid % 7, dtype) for dtype in DTYPES},
        "small": make_grid(2, 3),
        "scalar": grid[3, 4],
        "empty": lib.zeros([0, 3], dtype=lib.int16),
        "transposed": grid.T,
        "sliced": grid[3:30:2, 5::3],
        "overlapping": grid.as_strided([5, 300], [0, 1]),
        "gradient": framework.with_gradient(make_grid()),
        "computed": framework.with_gradient(make_grid()) * 2,
        **framework.own_cases(grid),
    }


def values(tensor):
    if 0 in tensor.shape:
        return "[]"
    exact = tensor if "complex" in str(tensor.dtype) else framework.cast(tensor, "float32")
    return str(exact.tolist())


def describe(tensor):
    return {
        "kind": [type(tensor).__name__, str(tensor.dtype), list(tensor.shape)],
        "layout": framework.layout(tensor),
        "values": values(tensor),
    }


def echo(value):
    return value


def add_one_in_place(tensor):
    address = tensor.data_ptr()
    tensor.add_(lib.ones_like(tensor))
    return tensor.data_ptr() == address, float(tensor.sum())


def gradient_of_square(tensor):
    (tensor * tensor).sum().backward()
    return tensor.grad


def journey(tensor):
    back = rankwire.rpc_sync(1, echo, (tensor,))
    gc.collect()
    there = rankwire.rpc_sync(1, describe, (tensor,))
    return {"sent": describe(tensor), "there": there, "back": describe(back)}


def copies(tensor):
    pickled, memory, table = _pickling.dumps(tensor, "the tensor")
    arrived = _native.lasting_memory(memory)
    rebuilt = _pickling.loads([pickled, arrived, table], "the tensor")
    return {
        "pickle bytes": len(pickled),
        "sent in place": np.frombuffer(memory, "uint8").ctypes.data == tensor.data_ptr(),
        "used in place": np.frombuffer(arrived, "uint8").ctypes.data == rebuilt.data_ptr(),
    }


def column():
    tensor = framework.with_gradient(make_grid(1000, 1000)[:, 7])
    sent = sum(len(segment) for segment in _pickling.dumps(tensor, "the column"))
    return {"bytes": sent, **journey(tensor)}


def sparse():
    try:
        return rankwire.rpc_sync(1, echo, (framework.sparse(lib.eye(2)),)).to_dense().tolist()
    except rankwire.SerializationError as error:
        return str(error)


def observe():
    every = cases()
    ones = [lib.ones([size]) for size in (3, 100_000)]
    return {
        "sparse": sparse(),
        "journeys": {name: journey(tensor) for name, tensor in every.items()},
        "copies": [copies(every[name]) for name in ("bfloat16", "sliced", "parameter")],
        "written": [rankwire.rpc_sync(1, add_one_in_place, (tensor,)) for tensor in ones],
        "written here": [add_one_in_place(rankwire.rpc_sync(1, echo, (each,))) for each in ones],
        "originals": [float(tensor.sum()) for tensor in ones],
        "gradient": rankwire.rpc_sync(
            1, gradient_of_square, (framework.with_gradient(make_grid(1, 3)),)
        ).tolist(),
        "column": column(),
    }


rankwire.init()
if rankwire.me().rank == 0:
    report(0, observe())
rankwire.shutdown()
