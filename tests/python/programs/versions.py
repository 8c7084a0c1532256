"""Two workers whose Pythons differ."""

import platform
import re

from scenario import RANK, echo, main, raises

import rankwire
from rankwire import rpc_sync


def make_closure():
    return lambda: RANK


def exchange_code():
    rankwire.init()
    other = 1 - RANK
    versions = rankwire.all_gather(re.escape(platform.python_version()))
    mine, theirs = versions[RANK], versions[other]
    assert mine != theirs

    class Local:
        def method(self):
            pass

    for value in [lambda: 1, Local(), (each for each in ()).gi_code]:
        with raises(rankwire.SerializationError, f"from Python {mine} to Python {theirs}"):
            rpc_sync(other, echo, (value,))
    with raises(rankwire.SerializationError, f"from Python {theirs} to Python {mine}"):
        rpc_sync(other, make_closure)
    with raises(rankwire.SerializationError, f"from Python {theirs} to Python {mine}"):
        rankwire.all_gather(make_closure())
    assert rpc_sync(other, echo, ([1.5],)) == [1.5]
    rankwire.shutdown()


if __name__ == "__main__":
    main()
