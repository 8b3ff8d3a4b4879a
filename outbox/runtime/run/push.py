"""Runs one named item: for a Cloud Tasks delivery, or by id in the caller's process."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from outbox.errors import ConfigError
from outbox.gcp.tasks import Wakeup
from outbox.model import transitions
from outbox.model.outcomes import Verdict
from outbox.model.record import Record, damage, is_newer_format
from outbox.runtime.config.core import SHUTDOWN_GRACE_SECONDS, Core
from outbox.runtime.config.spec import QueueSpec
from outbox.runtime.process.state import monotonic, process
from outbox.runtime.process.tasks import Batch, Future, sleep, spawn
from outbox.runtime.read import meta
from outbox.runtime.read.meta import PauseRecord
from outbox.runtime.run.attempt import Runner
from outbox.runtime.run.batch_feed import BatchFeed
from outbox.runtime.run.claim import Purpose, must_wait, plan_claim
from outbox.runtime.settle.outcomes import recovering
from outbox.runtime.settle.report import Report
from outbox.runtime.write import writer
from outbox.runtime.write.follow_up import place_unplaced
from outbox.runtime.write.wakeups import REQUEST_MARGIN_SECONDS, ensure_task, request_seconds
from outbox.stores.protocol import ITEMS, Ref, Row, same_version

# After a crash many items are woken together, and a short wait for the crash guard spares Cloud Tasks a burst of
# refusals. A suspect's delivery waits longer, because its retry would find the process busy again.
_WAIT_SECONDS = 1
_SUSPECT_WAIT_SECONDS = 20
# How long a delivery goes on losing its batch to others.
_FORMING_SECONDS = 10

_log = logging.getLogger("outbox")

_Found = tuple[Row | None, PauseRecord]


class _Delivery(Runner):
    def stop(self) -> None:
        """A process that is about to be killed first gives its handler up, or recovery would see a crash."""
        super().stop()
        if self.core.shut_down_at is not None:
            process.timers.at(self.core.shut_down_at + SHUTDOWN_GRACE_SECONDS, self.abandon)


async def deliver(core: Core, wakeup: Wakeup) -> Verdict:
    """BUSY asks for a redelivery; STALE and the rest need none. Raises if the store or Cloud Tasks fails."""
    spec = core.specs.get(wakeup.queue)
    if spec is not None and spec.options.mailbox:
        return Verdict.STALE  # from a producer that had not declared the queue
    if spec is None or spec.handler is None:
        fields = {"event": "no_handler", "queue": wakeup.queue, "id": wakeup.id}
        _log.warning("%s has no handler in this revision", wakeup.queue, extra={"outbox": fields})
        return Verdict.BUSY
    if core.shut_down_at is not None:
        return Verdict.BUSY  # without a read, since the process is about to end
    with _Delivery(Report(core), owns_request=True) as runner:
        # Half the margin is left to quick steps, or a queue with a long timeout would pause after each.
        runner.ends_at = monotonic() + request_seconds(core, spec.name) - REQUEST_MARGIN_SECONDS / 2
        return await _run(runner, spec, wakeup.id, wakeup)


def run_by_id(core: Core, spec: QueueSpec, id: str, values: Mapping[str, Any]) -> Verdict:
    if spec.handler is None:
        raise ConfigError(
            f"the queue {spec.name!r} has no handler in this process; import the module that has"
        )
    core.store.prepare(spec.name)  # refuses a caller whose own transaction would keep the claim waiting
    with _Delivery(Report(core), values=values) as runner:
        return spawn(_run(runner, spec, id, None)).wait()


async def _run(runner: Runner, spec: QueueSpec, id: str, wakeup: Wakeup | None) -> Verdict:
    """Ends only after the wake-ups and hooks that follow: Cloud Run gives no processor once the answer is sent."""
    give_up = monotonic() + _FORMING_SECONDS
    try:
        while (verdict := await _verdict(runner, spec, id, wakeup)) is None and monotonic() < give_up:
            pass
        return verdict or Verdict.BUSY
    finally:
        await runner.report.idle()


async def _verdict(runner: Runner, spec: QueueSpec, id: str, wakeup: Wakeup | None) -> Verdict | None:
    """None if it must look at the item again."""
    core, report = runner.core, runner.report
    look_up = partial(Batch.add, (core, spec.name, "look-up"), partial(_look_up, core, spec))
    row, pause = await look_up([id])[0]
    if row is not None and "unplaced" in row.record and not wakeup:
        place_unplaced(core, [sound.record for sound in report.screen(spec, [row])])
        row, pause = await look_up([id])[0]
    if row is None:
        return Verdict.STALE
    if is_newer_format(row.record):
        report.newer(spec.name, id)
        return Verdict.BUSY
    if damage(row.record, id):
        return next(iter(report.quarantine(spec, [row])), Verdict.BUSY)
    if row.record["queue"] != spec.name:
        return Verdict.STALE
    now = core.store.now()
    if wakeup and transitions.is_lapsed(row.record, now):
        return _recover(report, spec, row)
    if wakeup and row.record["state"] == "ready" and row.record["fence"] != wakeup.fence:
        return Verdict.STALE
    if wakeup and spec.batch and row.record["state"] == "leased":
        # Most of a batch's tasks find this, and need not come back: the tick recovers a crash.
        return Verdict.STALE
    purpose: Purpose = "start" if wakeup else "by_id"
    claim = plan_claim(spec, row, now, pause, purpose)
    if claim is Verdict.EARLY and wakeup:
        return _wake_again(core, row.record, wakeup)
    if isinstance(claim, Verdict):
        return claim
    if wakeup and spec.batch and not {"suspect", "unplaced"} & row.record.keys():
        return await _deliver_batch(runner, BatchFeed(report, spec, None, row, pause), row, wakeup)
    give_up = monotonic() + (_SUSPECT_WAIT_SECONDS if wakeup and "suspect" in row.record else _WAIT_SECONDS)
    while (permit := runner.permit(spec, row.record)) is None:
        if monotonic() >= give_up or runner.stopped_at is not None or runner.is_abandoned:
            return Verdict.BUSY
        await sleep(0.01)
    feed = BatchFeed(report, spec, None) if spec.batch else None  # which claims it as a batch of one
    [result] = await (feed.claim(runner, [(claim, permit)]) if feed else runner.claim([(claim, permit)]))
    for attempt in tuple(runner.attempts):
        return await attempt.run()
    writer.count_landed([result])
    if result.is_death:
        return Verdict.DEAD
    if must_wait(result):
        return Verdict.WAITING
    # A ready item that did not start may still have only this wake-up.
    is_unfinished = result.row is not None and result.row.record.get("state") in ("leased", "ready")
    return Verdict.BUSY if is_unfinished else Verdict.STALE


async def _deliver_batch(runner: Runner, feed: BatchFeed, own: Row, wakeup: Wakeup) -> Verdict | None:
    """Runs the batch of the oldest items, if it is ripe. Unless that takes its own item, the item is woken again."""
    core, spec, turn = runner.core, feed.spec, Future[None]()
    claims = []
    if feed.may_be_ripe():
        # Deliveries that formed batches side by side would take each other's items.
        if (other := process.batches.setdefault(key := (core, spec.name, "forming"), turn)) is not turn:
            await other
            return None
        try:
            # An earlier batch may have taken the item since it was read. It must not count towards this one.
            if not same_version(own, *core.store.read([Ref(ITEMS, spec.name, own.id)])):
                return None
            if claims := feed.take(1, runner.permit):
                results = await feed.claim(runner, claims)
        finally:
            del process.batches[key]
            turn.set()
    start = partial(runner.report.start, spec.name, "running")
    running = {attempt.lease.row.id: start(attempt.run()) for attempt in tuple(runner.attempts)}
    if own.id in running:
        return await running[own.id] or Verdict.UNKNOWN
    if running:
        return _wake_again(core, own.record, wakeup)
    if claims:
        writer.count_landed(results)
        return None
    return Verdict.BUSY if feed.is_refused else _wake_again(core, own.record, wakeup, feed.wait)


def _wake_again(core: Core, record: Record, wakeup: Wakeup, later: int = 0) -> Verdict:
    if core.services.tasks is None:
        return Verdict.BUSY  # no other wake-up can be made, so this one must come back
    ensure_task(core, core.services.tasks, record | {"at": record["at"] + later}, wakeup.counter + 1)
    return Verdict.EARLY


def _look_up(core: Core, spec: QueueSpec, wanted: list[tuple[str, Future[_Found]]]) -> None:
    """Deliveries that arrive together share one call, and one read of the pause record."""
    *rows, pause = core.store.read(
        [*(Ref(ITEMS, spec.name, id) for id, _ in wanted), meta.pause_ref(spec.name)]
    )
    for (_, found), row in zip(wanted, rows, strict=True):
        found.set((row, PauseRecord.read(pause.record if pause else {})))


def _recover(report: Report, spec: QueueSpec, row: Row) -> Verdict:
    results = list(report.write([recovering(spec, row)]))
    if not writer.count_landed(results):
        return Verdict.BUSY
    # Going back to blocked was still a failed attempt.
    return Verdict.DEAD if report.outcome(results[0]) is Verdict.DEAD else Verdict.RETRIED
