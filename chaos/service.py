"""The application under test, and gunicorn's configuration. It uses only the library's public API."""

import logging
import os
import signal
import sqlite3
import threading
import time
from typing import Any

from flask import request

from chaos.ledger import note
from chaos.plan import BUDGET, DELAY_SECONDS, LEASE_SECONDS, Kind, Order
from outbox import Ack, Item, Job, Outbox, Outcome, Reject, Snooze
from outbox.http import create_app

_SECONDS = {Kind.SLOW: LEASE_SECONDS / 2, Kind.LONG: LEASE_SECONDS * 1.25}


class _ToLedger(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note("log", detail=record.getMessage()[-300:])


logging.getLogger("outbox").addHandler(_ToLedger(logging.WARNING))

box = Outbox()
work = box.queue("work", max_attempts=BUDGET, lease=LEASE_SECONDS, backoff=0.1, max_backoff=0.5)
app = create_app(box)
_is_push = "OUTBOX_TASKS_QUEUE" in os.environ
if _is_push:
    # Before the fork, so that a killed worker is replaced at once.
    import google.cloud.firestore
    import google.cloud.monitoring_v3
    import google.cloud.tasks_v2  # noqa: F401


def record_effect(transaction: Any, what: str, key: str, attempt: int) -> None:
    """Deliberately not idempotent: an effect that commits twice is there twice."""
    effect = {"what": what, "key": key, "attempt": attempt}
    if _is_push:
        transaction.create(box.firestore.collection("effects").document(os.urandom(10).hex()), effect)
    elif isinstance(transaction, sqlite3.Connection):
        transaction.execute("INSERT INTO effects VALUES (:what, :key, :attempt)", effect)
    else:
        # A managed store's transaction holds only items, and is atomic only within one queue's file.
        work.enqueue(effect, blocked="effect", transaction=transaction)


@box.transactional
def place(transaction: Any, orders: list[Order]) -> None:
    for order in orders:
        delay = DELAY_SECONDS if order["kind"] == Kind.DELAYED else 0
        payload = {"kind": order["kind"], "not_before": time.time() + delay - 0.5}
        if not work.enqueue(payload, key=order["key"], delay=delay, transaction=transaction).adopted:
            record_effect(transaction, "placed", order["key"], 0)


@app.post("/orders")
def orders() -> str:
    placing = request.get_json()
    for order in placing:
        if order["kind"] == Kind.PLAIN:
            work.enqueue({"kind": Kind.PLAIN, "not_before": 0}, key=order["key"])
    place([order for order in placing if order["kind"] != Kind.PLAIN])
    return "placed"


@work.handler
def handle(job: Job[Any]) -> Outcome:
    note("start", job.key, job.attempt, "early" if time.time() < job.payload["not_before"] else "")
    answer = "raised"
    try:
        outcome = _behave(job, Kind(job.payload["kind"]))
        answer = type(outcome).__name__
        return outcome
    finally:
        note("end", job.key, job.attempt, answer)


def _behave(job: Job[Any], kind: Kind) -> Outcome:
    if kind is Kind.POISON:
        os._exit(1)
    if kind is Kind.HOPELESS or (kind is Kind.FLAKY and job.attempt == 1):
        raise RuntimeError("as planned")
    if kind is Kind.PLAIN:
        return Ack()
    if kind is Kind.REJECTED:
        return Reject("as planned")
    if kind is Kind.SNOOZER and job.checkpoint is None:
        job.save_checkpoint("snoozed")
        return Snooze(0.3)
    time.sleep(_SECONDS.get(kind, 0))
    return Ack(writes=lambda transaction: record_effect(transaction, "done", job.key, job.attempt))


@work.on_dead
def bury(transaction: Any, item: Item[Any]) -> None:
    record_effect(transaction, "dead", item.key, item.attempt)


def when_ready(arbiter: object) -> None:
    """gunicorn's hook. Standard input closes however the harness ends, and takes the whole service with it."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def post_worker_init(worker: object) -> None:
    """gunicorn's hook. Without Cloud Tasks, each process pulls."""

    def pull() -> None:
        try:
            box.work(concurrency=8)
        except BaseException as error:
            note("crash", detail=repr(error))
            raise

    note("boot")
    if not _is_push:
        threading.Thread(target=pull, daemon=True).start()
