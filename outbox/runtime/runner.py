"""The one attempt runner: claim, call the handler under a renewed lease, record the outcome."""

import math
import random
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from types import MappingProxyType
from typing import Any

from outbox.model import transitions
from outbox.model.outcomes import Outcome, Reject, Retry
from outbox.model.record import Record
from outbox.model.units import SECOND
from outbox.runtime import writer
from outbox.runtime.attempt import Attempt
from outbox.runtime.change import LANDED, PENDING, Change, Effect, Transition
from outbox.runtime.core import Core
from outbox.runtime.leases import keeper, renew_all
from outbox.runtime.spec import QueueSpec
from outbox.runtime.suspects import is_suspect, suspect_slot
from outbox.runtime.tally import Tally
from outbox.runtime.threads import threads
from outbox.stores.protocol import Row

NO_VALUES: Mapping[str, Any] = MappingProxyType({})


def settling(spec: QueueSpec, row: Row, outcome: object, *, by_token: bool = False) -> Change:
    """The change that records an outcome, with the application's writes if it carries any."""
    fence = row.record["fence"] if by_token else None
    change = Change(spec, row.id, row, _settling_as(spec, fence, outcome))
    if isinstance(outcome, Outcome) and outcome.writes is not None:
        change.effect = Effect(outcome.writes, partial(_settling_as, spec, fence))
    return change


def _settling_as(spec: QueueSpec, fence: str | None, outcome: object) -> Transition:
    return lambda record, now: transitions.settle(record, now, spec.policy, outcome, random.random(), fence)


def claiming(spec: QueueSpec, row: Row, even_if_blocked: bool = False) -> Change:
    return Change(spec, row.id, row, spec.claim_even_if_blocked if even_if_blocked else spec.claim)


def won(claim: Change) -> Row | None:
    """The leased row, if the claim landed and nobody has written over it since."""
    row = claim.row
    is_ours = claim.status == LANDED and row is not None and row.record.get("fence") == claim.fence
    return row if is_ours and claim.record["state"] == "leased" else None


class Runner:
    """Driven by one thread, which batches the store's writes while handlers run in others."""

    def __init__(self, core: Core, tally: Tally, values: Mapping[str, Any] = NO_VALUES) -> None:
        self._core = core
        self._tally = tally
        self._values = values
        self._inbox: SimpleQueue[Attempt | None] = SimpleQueue()
        self._context = copy_context()  # handlers see the driver's variables, whichever thread starts them
        self._wakes_at = 0.0
        self.running: set[Attempt] = set()
        # The driver lets go of it only while it waits. Whoever holds it meanwhile may call `start_new`.
        self.wheel = threading.Lock()
        self.wheel.acquire()

    def interrupt(self) -> None:
        """Ends the wait in `collect`. Safe in a signal handler."""
        self._inbox.put(None)

    def exchange(self, finished: Sequence[Attempt], claims: Sequence[Change] = ()) -> None:
        """Records the outcomes of `finished`, and makes the `claims` and starts those that win, in one write.

        For the claim of a suspect the caller has acquired `suspect_slot`, and the runner releases it.
        """
        keeper.release(self._core, finished)
        endings = [attempt.ending for attempt in finished if attempt.ending.status == PENDING]
        patience = writer.OUTCOME_PATIENCE_SECONDS if endings else writer.PATIENCE_SECONDS
        suspects = [claim for claim in claims if claim.row and is_suspect(claim.row)]
        start = partial(self._start, list(claims), time.monotonic())
        try:
            writer.apply(self._core, [*endings, *claims], patience, after_batch=start)
            start()
        finally:
            for claim in suspects:
                if not won(claim):
                    suspect_slot.release()
        for attempt in finished:
            self._forget(attempt)
            self._tally.outcome(attempt.ending, attempt.seconds, attempt.raised)

    def start_new(self, creation: Change) -> None:
        """Stores a new item that is due as already claimed, and starts it."""
        create, claim = creation.transition, creation.spec.claim

        def create_claimed(nothing: Record, now: int) -> Record | None:
            record = create(nothing, now)
            return record and claim(record, record["at"])

        creation.transition = create_claimed
        asked_at = time.monotonic()
        try:
            writer.apply(self._core, [creation])
        except BaseException:
            # Ctrl-C tends to arrive just after the commit, which must not leave a lease that nobody holds.
            writer.verify(self._core, [creation])
            raise
        finally:
            self._start([creation], asked_at)
            if asked_at + creation.spec.policy.timeout / SECOND < self._wakes_at:
                self.interrupt()

    def collect(self, wait: float, linger: tuple[float, float] = (0, 0)) -> list[Attempt]:
        """Waits for an attempt to end. Then lingers, within these bounds, for others to share its write."""
        finished: list[Attempt] = []
        next_timeout = min([attempt.deadline for attempt in self.running], default=math.inf)
        until = min(time.monotonic() + wait, next_timeout)
        while not finished or len(finished) < len(self.running):
            try:
                attempt = self._wait(until) if self._inbox.empty() else self._inbox.get()
            except Empty:
                break
            if attempt is not None:
                if not finished:
                    until = time.monotonic() + min(max(attempt.seconds / 4, linger[0]), linger[1])
                finished.append(attempt)
            elif not finished:
                until = 0
        if next_timeout <= time.monotonic():
            finished += self._time_out()
        return finished

    def abandon(self) -> int:
        """Stops renewing what still runs. Its leases expire, and recovery counts the attempts."""
        abandoned = list(self.running)
        for attempt in abandoned:
            attempt.right_to_end.acquire(blocking=False)
            self._halt(attempt)
            self._forget(attempt)
        return len(abandoned)

    def _wait(self, until: float) -> Attempt | None:
        self._wakes_at = until
        self.wheel.release()
        try:
            return self._inbox.get(timeout=min(max(until - time.monotonic(), 0), 60))
        finally:
            self.wheel.acquire()

    def _start(self, claims: list[Change], asked_at: float) -> None:
        """Starts the claims that have won, and leaves only the undecided ones in the list."""
        now = time.monotonic()
        starting, undecided = [], []
        for claim in claims:
            if row := won(claim):
                starting.append(Attempt(self._core, claim.spec, row, asked_at, now))
            elif claim.status == PENDING:
                undecided.append(claim)
            elif claim.landed and claim.record["state"] == "dead":
                self._tally.outcome(claim)
        claims[:] = undecided
        if not starting:
            return
        self.running.update(starting)
        # A claim that waited long for the store may already have been recovered by somebody else.
        if late := [attempt for attempt in starting if attempt.renew_at <= now]:
            renew_all(late)
        keeper.hold(self._core, starting)
        threads.start_all([(self._context.copy().run, (self._execute, attempt)) for attempt in starting])

    def _execute(self, attempt: Attempt) -> None:
        outcome = attempt.call(self._values)
        if not attempt.right_to_end.acquire(blocking=False):
            attempt.spec.overrunning.discard(attempt)
            return
        attempt.deadline = math.inf
        attempt.seconds = time.monotonic() - attempt.started_at
        attempt.ending = settling(attempt.spec, attempt.row, outcome)
        try:
            if _needs_own_commit(attempt, outcome):
                keeper.release(self._core, [attempt])  # a renewal would only wait for that commit's lock
                writer.apply(self._core, [attempt.ending], writer.OUTCOME_PATIENCE_SECONDS)
        finally:
            self._inbox.put(attempt)

    def _time_out(self) -> list[Attempt]:
        now = time.monotonic()
        overdue = []
        for attempt in [attempt for attempt in self.running if attempt.deadline <= now]:
            attempt.spec.overrunning.add(attempt)  # first, so that a handler that returns just now removes it
            if not attempt.right_to_end.acquire(blocking=False):
                attempt.spec.overrunning.discard(attempt)
                continue
            self._halt(attempt)
            attempt.seconds = now - attempt.started_at
            transition = partial(transitions.time_out, policy=attempt.spec.policy, jitter=random.random())
            attempt.ending = Change(attempt.spec, attempt.row.id, attempt.row, transition)
            overdue.append(attempt)
        return overdue

    def _halt(self, attempt: Attempt) -> None:
        # A thread cannot be killed. It is asked to stop, and whatever it returns is dropped.
        attempt.asked_to_stop = True
        keeper.release(self._core, [attempt])
        if attempt.coroutine is not None:
            attempt.coroutine.cancel()

    def _forget(self, attempt: Attempt) -> None:
        self.running.remove(attempt)
        if attempt.suspect:
            suspect_slot.release()


def _needs_own_commit(attempt: Attempt, outcome: object) -> bool:
    """Dead letters and the application's writes cannot be batched, and must not hold up those that can."""
    if not isinstance(outcome, Outcome) or outcome.writes is not None or isinstance(outcome, Reject):
        return True
    return isinstance(outcome, Retry) and attempt.spec.policy.is_spent(attempt.row.record["attempt"])
