"""The values of collectives and snapshots, as segments: a pickle, or without pickles JSON."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from rankwire import _pickling
from rankwire._errors import SerializationError, from_status

if TYPE_CHECKING:
    from collections.abc import Sequence

    from typing_extensions import Buffer

    from rankwire._process_state import Session

# Every pickle starts with this byte, and no JSON does.
_PICKLE = b"\x80"


def encode(session: Session, value: object, joined_up_to: int = 0) -> list[Buffer]:
    """Returns the segments. A value of at most `joined_up_to` bytes has one."""
    if not session.allow_pickle:
        try:
            return [json.dumps(value).encode()]
        except (TypeError, ValueError, RecursionError) as error:
            raise SerializationError(
                f"with allow_pickle=False a value must suit JSON: {error}"
            ) from None
    segments = _pickling.dumps(value, "the value")
    if len(segments) > 1 and sum(memoryview(each).nbytes for each in segments) <= joined_up_to:
        return _pickling.nest(segments, 1)
    return segments


def decode(session: Session, segments: Sequence[Buffer], sender: str, *ranks: int) -> Any:
    if not segments or memoryview(segments[0])[:1] != _PICKLE:
        try:
            return json.loads(b"".join(segments))
        except ValueError:
            raise SerializationError(f"{sender} sent neither a pickle nor JSON") from None
    if not session.allow_pickle:
        message = f"{sender} sent a pickle, and this worker has allow_pickle=False"
        raise from_status("PERMISSION_DENIED", message, ranks)
    return _pickling.loads(segments, f"the value of {sender}")
