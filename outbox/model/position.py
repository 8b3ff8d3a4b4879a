"""The sortable strings that stand in for composite indexes.

A position reads `queue/state/priority/shard/time/id`. Everything before the time is a *lane*: a run of items
in time order. The shard comes before the time so that rising values spread over several index ranges.
"""

import re
from typing import Any, NamedTuple

from outbox.model.identity import QUEUE_NAME, account_hash

POSITION = "position"
ACCOUNT_POSITION = "account_position"
AGE_POSITION = "age_position"

_POSITION = re.compile(rf"((?:[0-9a-f]{{32}}:)?({QUEUE_NAME.pattern})/([a-z]+)/([0-9-])/\d\d/)(\d{{17}})/")
_SHARDS = [f"{shard:02}" for shard in range(100)]


class Place(NamedTuple):
    lane: str
    queue: str
    state: str
    priority: str
    time: int


def parse(position: object) -> Place | None:
    match = _POSITION.match(position) if isinstance(position, str) else None
    return Place(match[1], match[2], match[3], match[4], int(match[5])) if match else None


def priority_of(record: dict[str, Any]) -> int:
    return int(record.get("retry_priority", record["priority"]))


def positions(record: dict[str, Any]) -> tuple[str, str | None, str | None]:
    """The record's position, account position and age position."""
    queue, state = record["queue"], record["state"]
    priority = priority_of(record) if state == "ready" else "-"
    # Dead letters share one lane, so that they can be listed in order and paged with one cursor.
    shard = "00" if state == "dead" else _SHARDS[record["shard"]]
    time, id = str(record["at"]).zfill(17), record["id"]
    by_account = by_age = None
    if "account" in record:
        by_account = f"{prefix(queue, state, record['account'])}{priority}/00/{time}/{id}"
    # Until something goes wrong an item shows its age at the head of its lane, and is spared a third index entry.
    if "history" in record and state in ("ready", "leased", "blocked"):
        by_age = f"{queue}/unfinished/-/{shard}/{record['first_due_at']:017}/{id}"
    return f"{queue}/{state}/{priority}/{shard}/{time}/{id}", by_account, by_age


def prefix(queue: str, state: str | None = None, account: str | None = None) -> str:
    owner = "" if account is None else f"{account_hash(account)}:"
    return f"{owner}{queue}/" if state is None else f"{owner}{queue}/{state}/"


def dead_lane(queue: str, account: str | None) -> str:
    return f"{prefix(queue, 'dead', account)}-/00/"


def end_of(start: str) -> str:
    """The first string after everything that begins with `start`."""
    return start[:-1] + chr(ord(start[-1]) + 1)


def at_time(lane: str, time: int) -> str:
    """Sorts after the lane's items from before `time`, and before the rest."""
    return f"{lane}{max(time, 0):017}"


def after(position: str) -> str:
    return position + "\x01"
