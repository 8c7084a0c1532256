"""PyTorch's process groups over Rankwire, and training that outlasts a loss.

See docs/pytorch.md and docs/recovery.md.

::

    import rankwire.torch

    rankwire.torch.init_process_group("gloo")
    torch.distributed.all_reduce(gradients)
"""

from torch.distributed.rendezvous import _rendezvous_handlers

from rankwire import _process_state
from rankwire.torch import _activity
from rankwire.torch._group import init_process_group
from rankwire.torch._group import rendezvous as _rendezvous
from rankwire.torch._loader import DataLoader
from rankwire.torch._resilient import resilient
from rankwire.torch._state import State
from rankwire.torch._store import Store

_rendezvous_handlers["rankwire"] = _rendezvous
if _process_state.peek() is not None:  # `rankwire.init` came before PyTorch was imported.
    _activity.install()

__all__ = ["DataLoader", "State", "Store", "init_process_group", "resilient"]
