"""The JSON header of a model file, and the limits that bound the work of loading one."""

import json
from typing import Any

from advjax.core.errors import InputError

MAX_HEADER_LENGTH = 2**24
MAX_VALUE_COUNT = 10**6
MAX_DEPTH = 100
_MAX_INTEGER = 2**64


def parse_header(text: str, path: Any) -> Any:
    """Raises `InputError` past a limit, and `ValueError` if `text` is not JSON."""

    def check_limit(name: str, value: int, limit: int) -> None:
        if value > limit:
            raise InputError(f"The header of {path} exceeds the limit of {limit:,} on {name}.")

    check_limit("its length", len(text), MAX_HEADER_LENGTH)
    # An upper bound that needs no parsing: each value but the first follows one of these.
    check_limit("its values", sum(map(text.count, ",[{")), MAX_VALUE_COUNT)
    try:
        header = json.loads(text)
    except RecursionError:
        raise InputError(f"The header of {path} exceeds the limit on its depth.") from None
    pending = [(header, 0)]
    while pending:
        node, depth = pending.pop()
        check_limit("its depth", depth, MAX_DEPTH)
        if isinstance(node, int):
            check_limit("an integer", abs(node), _MAX_INTEGER)
        elif isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            pending += [(child, depth + 1) for child in children]
    return header
