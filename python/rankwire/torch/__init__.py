"""PyTorch's process groups over Rankwire. See docs/pytorch.md.

::

    import rankwire.torch

    rankwire.torch.init_process_group("gloo")
    torch.distributed.all_reduce(gradients)
"""

from rankwire.torch._group import init_process_group
from rankwire.torch._store import Store

__all__ = ["Store", "init_process_group"]
