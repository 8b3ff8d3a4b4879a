"""Lets an idle worker of this process take a new item, so that one commit both stores and claims it.

On a local store, most of the way from an enqueue to its handler is spent in syncs to disk. This halves them.
"""

from collections.abc import Callable

from outbox.forks import after_fork
from outbox.runtime.change import Change

# Each is given the creation of an item that is due at once. It either applies it and says True, or leaves it alone.
takers: set[Callable[[Change], bool]] = set()
after_fork(takers.clear)  # a child has none of its parent's threads


def is_taken(creation: Change) -> bool:
    return any(take(creation) for take in tuple(takers))
