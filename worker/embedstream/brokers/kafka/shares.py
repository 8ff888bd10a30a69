"""How much of the room in flight one partition may take. Pure.

A partition that waits behind a long document keeps all that it has taken. So each may hold at most
three times what it leaves free, and there is always some room for the others.
"""

from collections.abc import Sequence

_GREED = 3


def free_count(max_count: int, held: Sequence[int]) -> int:
    """What a partition holds beyond its most, because `max_count` has since fallen, is not counted."""
    most = max_count if len(held) == 1 else max(1, max_count * _GREED // (_GREED + 1))
    return max(0, max_count - sum(min(count, most) for count in held))


def share(free: int, held: int, partitions: int) -> int:
    """Of `free` records or bytes, for a partition that holds `held`."""
    if partitions == 1 or free <= 0:
        return max(0, free)
    return max(0 if held else 1, (_GREED * free - held) // (_GREED + 1))
