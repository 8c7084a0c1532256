"""Gives the extension the Python objects that it calls. python/native/hooks.h lists them."""

# ruff: noqa: F401

import sys
from concurrent.futures import Future as BaseFuture
from contextvars import Context
from functools import partial
from io import BytesIO
from pickle import PickleBuffer
from pickle import dumps as plain_dumps
from pickle import loads as plain_loads

from rankwire import _native
from rankwire._calls import by_name
from rankwire._errors import from_status
from rankwire._future import Future
from rankwire._lending import BEGIN, END
from rankwire._pickling import (
    Pickler,
    dump_with_code,
    loads,
    main_is_interactive,
    nest,
    raise_failure,
    raise_unreadable,
)
from rankwire._process_state import seconds
from rankwire._rref import RRef
from rankwire._rref_sending import add_reference, pack
from rankwire._serving import running_call
from rankwire._tensors import array_fields, own_memory, rebuild_array, reducer_for
from rankwire._torch_tensors import rebuild_dense, reduce_other, set_attributes, tensor_fields
from rankwire._workers import locate

run_in_context = Context.run

_native.set_hooks(sys.modules[__name__])
