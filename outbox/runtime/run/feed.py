"""One queue's supply of claims: reads its due items in the order in which they should run."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby

from outbox.model import position
from outbox.model.limits import NO_LIMIT
from outbox.model.lines import is_at_a_limit
from outbox.model.record import Record, due_at, is_gated
from outbox.model.units import SECOND
from outbox.runtime.config.spec import QueueSpec
from outbox.runtime.process.crash_guard import Permit
from outbox.runtime.process.state import monotonic, process
from outbox.runtime.read import lanes, lines, meta
from outbox.runtime.read.lanes import Lane
from outbox.runtime.read.meta import PauseRecord
from outbox.runtime.run.attempt import Runner
from outbox.runtime.run.claim import Purpose, must_wait, plan_claim
from outbox.runtime.run.reservations import Reservations
from outbox.runtime.settle.report import Report
from outbox.runtime.write.change import LOST, REFUSED, Change, Result
from outbox.stores.protocol import Row, Span

# Reading ahead saves queries. It is kept to one poll's worth of work, and dropped after this many polls, because it
# can delay a more urgent item or a pause that another process has written.
_READ_AHEAD_POLLS = 3
_LINE_PAGE = 100

Claims = list[tuple[Change, Permit | None]]


class Feed:
    """For one thread at a time, apart from `wake`. With a `concurrency` of 0, for a mailbox, it never reads ahead."""

    def __init__(self, report: Report, spec: QueueSpec, account: str | None, concurrency: int) -> None:
        self.spec = spec
        # The store's time at which a read is worth a try, even if nothing has changed.
        self.look_at = math.inf
        self.is_reserved = False  # items are due, but another worker is reading them or has reserved them
        self.is_refused = False  # items are due that this process cannot start for now
        self.skipped_ids: set[str] = set()
        self._report, self._store, self._account = report, report.core.store, account
        self._pace = self._store.pace
        self._ready = lanes.items_of(spec.name, "ready", account)
        self._most_ahead = concurrency * self._pace.read_ahead
        reserves = self._most_ahead and account is None and not spec.policy.limits
        self._reservations = Reservations(self._store, spec.name) if reserves else None
        # One claim goes first and alone: if other workers are at the same items, that is all it costs.
        self._is_probing = bool(reserves)
        # Accounts take turns only once their items are in line. If claims alone put them there, a consumer that
        # is too narrow to fill a gate would run one account's whole backlog first.
        self._lines_up = account is None and spec.policy.limits.get("account", NO_LIMIT).concurrency > 0
        self._ahead: deque[Row] = deque()
        self._read_at = 0.0
        self._now = 0  # the store's time, as last asked
        self._pause = PauseRecord()
        self._has_more = False  # than the last read took
        self._has_met_a_full_gate = False  # and left the item as it was
        self._woken_for = math.inf  # the most urgent priority since the last read
        self._recent: deque[tuple[float, int]] = deque()  # the times and sizes of the last poll's takes
        self._passed_suspects: set[str] = set()

    def wake(self, priority: int) -> None:
        """Called from any thread: an item of this priority may have become ready."""
        self._woken_for = min(self._woken_for, priority)

    @property
    def has_work(self) -> bool:
        """Whether `take` is likely to give claims."""
        return self._has_more or self._woken_for < math.inf or bool(self._ahead and not self.is_refused)

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether a drain should stay, though `take` gives nothing now."""
        return self.is_reserved

    @property
    def seconds_to_look(self) -> float:
        return (self.look_at - self._now) / SECOND

    def look(self) -> None:
        """For a worker with no free slot: learns whether anything is due, and takes nothing."""
        self.look_at = math.inf
        self._has_more = any(self._due_lanes())

    def take(self, wanted: int, permit: Callable[[QueueSpec, Record], Permit | None] | None = None) -> Claims:
        """Reads at most one page, so it may give fewer than are due. Claims past `wanted` only put items in line."""
        now = monotonic()
        if self._ahead and (
            self._woken_for < position.priority_of(self._ahead[-1].record)
            or now - self._read_at > _READ_AHEAD_POLLS * self._pace.poll_seconds
        ):
            self._drop()
        if not self._ahead:
            while self._recent and self._recent[0][0] < now - self._pace.poll_seconds:
                self._recent.popleft()
            self._read(max(wanted, min(sum(count for _, count in self._recent), self._most_ahead)))
        claims: Claims = []
        try:
            self._plan(claims, 1 if self._is_probing else wanted, permit)
            self._recent.append((now, len(claims)))
            if self._lines_up and claims and self._ahead:
                claims += self._line_up(claims[-1][0])
        except Exception:
            for _, each in claims:
                process.crash_guard.leave(each)
            raise
        self._is_probing = self._is_probing and not claims
        return claims

    async def claim(self, runner: Runner, claims: Claims) -> list[Result]:
        """Of those that `take` has just given."""
        return await runner.claim(claims)

    def learn(self, claims: Sequence[Result]) -> None:
        for claim in claims:
            if claim.status == REFUSED and must_wait(claim):
                self._drop()
                if claim.row and is_in_line(claim.row):
                    self.rest(self._pace.poll_seconds)
                else:
                    self._has_met_a_full_gate = True
            elif claim.status == LOST:
                self._drop()
                self._recent.clear()
                if self._reservations:
                    self._reservations.note_rival()

    def rest(self, seconds: float) -> None:
        self._drop()
        self._has_more, self._woken_for, self.look_at = False, math.inf, self._now + seconds * SECOND
        self.is_reserved = False

    def _look_after(self, seconds: float) -> None:
        self.look_at = min(self.look_at, self._now + seconds * SECOND)

    def _plan(
        self, claims: Claims, most: int, permit: Callable[[QueueSpec, Record], Permit | None] | None
    ) -> None:
        now = self._now = self._store.now()
        purpose: Purpose = "start" if self._account is None else "now_or_never"
        self.is_refused = bool(self._passed_suspects)
        while self._ahead and len(claims) < most:
            row = self._ahead[0]
            claim = plan_claim(self.spec, row, now, self._pause, purpose)
            if isinstance(claim, Change):
                granted = permit(self.spec, row.record) if permit else None
                if permit and granted is None:
                    self.is_refused = True
                    if "suspect" not in row.record or process.crash_guard.is_closed:
                        self._has_more, self._woken_for = False, math.inf
                        break
                    self._passed_suspects.add(row.id)  # it cannot be alone yet, and must not hold up the rest
                else:
                    claims.append((claim, granted))
            self._ahead.popleft()
        if self.is_refused:
            self.look_at = now + self._pace.poll_seconds * SECOND

    def _line_up(self, last: Change) -> Claims:
        """Of the rows that are left, but not the less urgent: they would keep their slots without starting."""
        rows = [row for row in self._ahead if last.row and _is_as_urgent(row, last.row)]
        self._ahead, self._has_more = deque(filter(is_in_line, rows)), True
        plans = (
            plan_claim(self.spec, r, self._now, self._pause, "line_up") for r in rows if not is_in_line(r)
        )
        return [(plan, None) for plan in plans if isinstance(plan, Change)]

    def _drop(self) -> None:
        if self._reservations and self._ahead:
            self._reservations.give_back()
        self._ahead.clear()
        self._has_more = True

    def _read(self, wanted: int) -> None:
        if monotonic() - self._read_at > self._pace.poll_seconds or not self._has_more:
            self._passed_suspects.clear()
        self._woken_for, self.look_at, self.is_reserved = math.inf, math.inf, False
        self._ahead.extend(self._next_rows(wanted))
        self._read_at, self._has_more = monotonic(), len(self._ahead) >= wanted
        if self._reservations and any(is_gated(row.record) for row in self._ahead):
            # An item that leaves a line comes back at its old due time, which may lie inside a reservation.
            self._reservations = None
        if self.is_reserved:
            self._look_after(random.uniform(0.02, 0.2))

    def _next_rows(self, wanted: int) -> list[Row]:
        if self._has_met_a_full_gate and self._account is not None:
            # The gate may be full of this account's own ready items, far back among the others.
            self._has_met_a_full_gate = False
            self._look_after(self._pace.poll_seconds)
            rows = lines.owed_a_start(self._store, self.spec.name, self._account, _LINE_PAGE)
            return [row for row in self._usable(rows) if row.record["at"] <= self._store.now()]
        if not self._lines_up:
            return self._due_rows(wanted)
        rows = self._due_rows(wanted + 1)
        if len(rows) > wanted and _is_as_urgent(rows[-1], rows[-2]) and not is_in_line(rows[-1]):
            return self._due_rows(wanted + _LINE_PAGE)
        return rows

    def _usable(self, rows: list[Row]) -> list[Row]:
        sound = self._report.screen(self.spec, rows)
        return [
            row for row in sound if row.id not in self.skipped_ids and row.id not in self._passed_suspects
        ]

    def _due_rows(self, wanted: int) -> list[Row]:
        reservations, priorities, head = self._reservations, self._due_lanes(), None
        # An idle queue costs one read. Under contention the reservations are read first, as they often say no.
        if not (reservations and reservations.is_contended) and (head := next(priorities, None)) is None:
            return []
        refs = [meta.pause_ref(self.spec.name), *([reservations.ref] if reservations else [])]
        pause, *reserved = self._store.read(refs)
        self._pause = PauseRecord.read(pause.record if pause else {})
        if self._pause.paused:
            return []
        if reservations and not reservations.begin(reserved[0]):
            self.is_reserved = True
            return []
        rows: list[Row] = []
        try:
            head = head or next(priorities, None)
            for due in chain([head], priorities) if head else ():
                rows += self._read_priority(due, wanted - len(rows))
                if len(rows) >= wanted:
                    break
        finally:
            if reservations:
                reservations.end()
        self.is_reserved = bool(
            reservations and head and len(rows) < wanted and reservations.has_passed_items
        )
        return rows

    def _due_lanes(self) -> Iterator[list[Lane]]:
        """For each priority that has something due, its lanes, oldest first. Reads only as far as it is asked."""
        strays: list[Row] = []
        for _, group in groupby(
            lanes.lanes(self._store, self._ready, strays), lambda lane: lane.place.priority
        ):
            found, self._now = list(group), self._store.now()
            self.look_at = min(
                [self.look_at, *(lane.place.time for lane in found if lane.place.time > self._now)]
            )
            if due := [lane for lane in found if lane.place.time <= self._now]:
                yield sorted(due, key=lambda lane: lane.place.time)
        self._report.screen(self.spec, strays)

    def _read_priority(self, due: list[Lane], wanted: int) -> list[Row]:
        """A waiter whose timed wake-up has come takes its place by the time at which it first fell due."""
        rows = self._read_shards([lane for lane in due if not lane.place.waiting_for], wanted)
        woken = self._read_shards([lane for lane in due if lane.place.waiting_for], wanted)
        if not woken:
            return rows
        last = rows[-1].record["at"] if len(rows) >= wanted else math.inf
        rows += [row for row in woken if due_at(row.record) <= last]
        return sorted(
            rows, key=lambda row: due_at(row.record) if "waiting_for" in row.record else row.record["at"]
        )

    def _read_shards(self, shards: list[Lane], wanted: int) -> list[Row]:
        unread = [(lane, self._parts_to_read(lane)) for lane in shards]
        found: list[Row] = []
        while unread and len(found) < wanted:
            # An even share from each shard keeps near to time order, and reads nothing that goes unused.
            for index, (lane, parts) in enumerate(unread):
                found += self._read_lane(
                    lane, parts, math.ceil((wanted - len(found)) / (len(unread) - index))
                )
            unread = [(lane, parts) for lane, parts in unread if parts]
        return sorted(found, key=lambda row: row.record["at"]) if len(shards) > 1 else found

    def _parts_to_read(self, lane: Lane) -> list[Span]:
        due = lane.until(self._now)._replace(start=lane.head.record[lane.span.field])
        return list(self._reservations.free_parts(due)) if self._reservations else [due]

    def _read_lane(self, lane: Lane, parts: list[Span], wanted: int) -> list[Row]:
        """Takes what it reads off the front of `parts`."""
        found: list[Row] = []
        passed_over = 0
        while parts and len(found) < wanted:
            part, missing = parts[0], wanted - len(found)
            # Pages grow while rows cannot be used, so that a long run of them takes few calls.
            limit = max(missing, min(passed_over, lanes.PAGE))
            rows = self._scan(lane, part, limit)
            usable = self._usable(rows)
            passed_over += len(rows) - len(usable)
            found += usable[:missing]
            if rows:
                parts[0] = lanes.after(part, found[-1] if len(usable) > missing else rows[-1])
                if self._reservations:
                    self._reservations.reserve(str(part.start), str(parts[0].start))
            if len(rows) < limit and len(usable) <= missing:
                del parts[0]
                if passed_over:  # rows that stay in the lane hide the time of the next that will fall due
                    self._look_after(1)
        return found

    def _scan(self, lane: Lane, part: Span, limit: int) -> list[Row]:
        if part.start != lane.head.record[part.field]:
            return self._store.scan(part, limit)
        # The head has been read already, and Firestore bills each document.
        return [lane.head, *(self._store.scan(lanes.after(part, lane.head), limit - 1) if limit > 1 else ())]


def is_in_line(row: Row) -> bool:
    return is_at_a_limit(row.record)


def _is_as_urgent(row: Row, other: Row) -> bool:
    return position.priority_of(row.record) == position.priority_of(other.record)
