"""The sampler's calls to the network, and the cache slot of every block, worked out ahead of time."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from ..context import Block, Context
from ..schedule import Schedule


@dataclass(frozen=True)
class Call:
    """Blocks that pass through the network together. Only the last one moves; the others ride along."""

    blocks: tuple[Block, ...]
    slots: tuple[int, ...]
    seen: tuple[tuple[range, ...], ...]  # for each block, the runs of slots that it attends to
    past: tuple[tuple[range, ...], ...]  # the same without its own slot
    kept: tuple[bool, ...]  # for each block, whether a later one sees it
    history: tuple[tuple[bool, ...], ...]  # for each block and each slot that it attends to, whether that is history


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    context: Context
    calls: tuple[Call, ...]
    slots: int


@lru_cache(maxsize=32)
def plan(schedule: Schedule, context: Context) -> Plan:
    """Give each block the lowest slot that no longer holds anything needed.

    A teacher thus needs one slot a patch, however many steps it takes.
    """
    blocks = context.blocks(schedule)
    held: dict[Block, int] = {}
    calls, start = [], 0
    for end, block in enumerate(blocks, 1):
        if not block.moves:
            continue
        group, ahead = blocks[start:end], blocks[start:]
        held = {old: slot for old, slot in held.items() if any(context.sees(new, old) for new in ahead)}
        taken = set(held.values())
        held.update(zip(group, (slot for slot in count() if slot not in taken), strict=False))
        seen = {new: {slot for old, slot in held.items() if context.sees(new, old)} for new in group}
        past = tuple(_runs(seen[new] - {held[new]}) for new in group)
        kept = tuple(any(context.sees(later, new) for later in ahead if later != new) for new in group)
        owners = {slot: old for old, slot in held.items()}
        history = tuple(tuple(owners[slot].is_history_of(new) for slot in sorted(seen[new])) for new in group)
        slots = tuple(held[new] for new in group)
        calls.append(Call(group, slots, tuple(map(_runs, seen.values())), past, kept, history))
        start = end
    return Plan(schedule, context, tuple(calls), 1 + max(max(call.slots) for call in calls))


def _runs(slots: set[int]) -> tuple[range, ...]:
    starts = sorted(slot for slot in slots if slot - 1 not in slots)
    stops = sorted(slot + 1 for slot in slots if slot + 1 not in slots)
    return tuple(map(range, starts, stops))
