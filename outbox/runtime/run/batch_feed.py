"""Forms the batches of a queue that has a batch handler, and claims them.

Only a batch's leader passes the gates, so the batch counts once towards a limit. The others are claimed from wherever
they wait: among the ready items, or in a limit's line.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from outbox.model import lines, position
from outbox.model.record import Record, due_at
from outbox.model.units import SECOND
from outbox.runtime.config.spec import QueueSpec
from outbox.runtime.process.crash_guard import Permit
from outbox.runtime.process.state import monotonic, process
from outbox.runtime.read import lanes
from outbox.runtime.read.meta import PauseRecord
from outbox.runtime.run.attempt import Runner
from outbox.runtime.run.batch import Members
from outbox.runtime.run.claim import must_wait, plan_claim
from outbox.runtime.run.feed import Claims, Feed, is_in_line
from outbox.runtime.settle.report import Report
from outbox.runtime.write.change import Change, Result
from outbox.stores.protocol import Row

# A drain stays for a batch whose wait ends this soon. It leaves any other, as it does an item that is not due.
_DRAIN_WAITS_SECONDS = 3
_ANY_ACCOUNT = object()


class BatchFeed(Feed):
    """Gives one leader at a time. A delivery names its own row, `around`, and gets only a batch that could hold it."""

    def __init__(
        self,
        report: Report,
        spec: QueueSpec,
        account: str | None,
        around: Row | None = None,
        pause: PauseRecord | None = None,
    ) -> None:
        super().__init__(report, spec, account, 0)
        assert spec.batch is not None
        self._size, self.wait = spec.batch
        self._around, self._pause, self._lines_up = around, pause or self._pause, False
        if around is not None:
            self._now = self._store.now()
            if isinstance(owner := self._owner(around.record), str):
                self._ready = lanes.items_of(spec.name, "ready", owner)
        self._others: list[Row] = []  # those that go with the leader that was last taken
        self._unparked: list[Row] = []  # those that join the line if it does
        # When a batch will be ripe, by the store's clock and by ours.
        self._awaited: tuple[float, float] = (0, 0)

    @property
    def is_worth_waiting_for(self) -> bool:
        return monotonic() < self._awaited[1]

    def take(self, wanted: int, permit: Callable[[QueueSpec, Record], Permit | None] | None = None) -> Claims:
        self._ahead.clear()
        return super().take(1, permit)

    def may_be_ripe(self) -> bool:
        """Reads only the lanes' heads and counts, so a batch that is filling is cheap to look at."""
        due = [lane for of_priority in self._due_lanes() for lane in of_priority]
        heads = self._report.screen(self.spec, [lane.head for lane in due])
        if len(heads) < len(due) or self._is_ripe([*heads, *filter(None, [self._around])]):
            return True
        return sum(self._store.count(lane.until(self._now), self._size) for lane in due) >= self._size

    async def claim(self, runner: Runner, claims: Claims) -> list[Result]:
        [(leading, permit)] = claims
        assert permit is not None
        # They insist, since the advance that follows the leader's claim may move them along their line.
        others = [
            Change(self.spec, r.id, r, partial(self._join, r.record), insist=True) for r in self._others
        ]
        members = Members(permit)

        async def send(changes: Sequence[Change]) -> list[Result]:
            claims: Claims = [(change, Permit(self.spec.name, change.ref.id)) for change in changes]
            results = await runner.claim(claims, members.add) if claims else []
            # These have left a line, or given up a slot.
            self._report.follow_up([each for each in results if not (each.change.is_wide or each.is_death)])
            return results

        try:
            if not leading.is_wide:
                return await send([leading, *others])
            [result] = await send([leading])
            if members.attempts:
                return [result, *await send(others)]
            # Those that would have gone with it wait in line too, or each would form a batch and be turned away.
            rows = self._unparked if result.landed and must_wait(result) else []
            plans = (plan_claim(self.spec, row, self._now, self._pause, "line_up") for row in rows)
            parking: Claims = [(plan, None) for plan in plans if isinstance(plan, Change) and plan.is_wide]
            return [result, *(await runner.claim(parking) if parking else ())]
        finally:
            members.are_claimed.set()
            if not members.attempts:
                process.crash_guard.leave(permit)

    def _join(self, as_read: Record, record: Record, now: int) -> Record | None:
        is_free = record["state"] in ("ready", "waiting") and record.get("waiting_for") != "group"
        if not is_free or self._kind(record) != self._kind(as_read):
            return None
        return self.spec.claim(lines.away_from_limits(record), now)

    def _next_rows(self, wanted: int) -> list[Row]:
        window = super()._next_rows(self._size) if self.may_be_ripe() else []
        if (own := self._around) and not self._pause.paused and own.id not in {row.id for row in window}:
            window.append(own)
        kinds: dict[Hashable, list[Row]] = {}
        for row in window:
            kinds.setdefault(self._kind(row.record), []).append(row)
        fullest = max(kinds.values(), key=len, default=None)
        for kind, rows in kinds.items():
            if own and kind != self._kind(own.record):
                continue
            owner, is_ripe = self._owner(rows[0].record), self._is_ripe(rows)
            if (
                isinstance(owner, str)
                and len(rows) < self._size <= len(window)
                and (is_ripe or rows is fullest)
            ):
                # Other accounts' items may have pushed the rest of this one's out of the window.
                more = Feed(self._report, self.spec, owner, 0)._due_rows(self._size)
                rows = rows + [row for row in more if self._kind(row.record) == kind and row not in rows]
            if is_ripe or self._is_ripe(rows):
                return [self._lead(rows, kind)]
        return []

    def _lead(self, rows: list[Row], kind: Hashable) -> Row:
        """An item that a gate has let through leads, since the room is kept for it."""
        leader = next(filter(is_in_line, rows), rows[0])
        most = (
            1 if "suspect" in leader.record else min(leader.record.get("batch_limit", self._size), self._size)
        )
        others = {row.id: row for row in rows}
        if most > 1 and (
            self.spec.policy.limits or is_in_line(leader) or self._now < self._pause.gated_until
        ):
            for level in lines.LIMIT_LEVELS:
                line = lanes.line_at(self.spec.name, position.gate_of(leader.record, level))
                waiters = self._usable(self._store.scan(line, most))
                others |= {row.id: row for row in waiters if self._kind(row.record) == kind}
        del others[leader.id]
        self._unparked = [row for row in rows if row is not leader and not is_in_line(row)]
        self._others, self._awaited = sorted(others.values(), key=_order)[: most - 1], (0, 0)
        return leader

    def _is_ripe(self, rows: list[Row]) -> bool:
        """If not, it notes when they will be. An item that has been in a batch, or in a line, waits no more."""
        if len(rows) >= self._size or any(
            is_in_line(r) or {"suspect", "batch_limit"} & r.record.keys() for r in rows
        ):
            return True
        ripe_at = min((due_at(row.record) for row in rows), default=math.inf) + self.wait
        if (seconds := (ripe_at - self._now) / SECOND) <= 0:
            return True
        self._look_after(seconds)
        if seconds <= _DRAIN_WAITS_SECONDS and ripe_at > self._awaited[0]:
            self._awaited = (ripe_at, monotonic() + seconds + 0.1)
        return False

    def _kind(self, record: Record) -> Hashable:
        """Only items of one kind share a batch."""
        is_alone = "suspect" in record or "unplaced" in record
        return self._owner(record), record.get("batch_limit"), is_alone and record["id"]

    def _owner(self, record: Record) -> object:
        """The item's account, if that account's gate could stop it."""
        account, pause = record.get("account"), self._pause
        has_own_gate = "account" in self.spec.policy.limits or self._now < pause.gated_until
        return account if has_own_gate or account in pause.paused_accounts else _ANY_ACCOUNT


def _order(row: Row) -> tuple[int, int]:
    return position.priority_of(row.record), due_at(row.record)
