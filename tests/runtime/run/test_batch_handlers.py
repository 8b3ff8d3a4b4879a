"""A batch starts when it is full or has waited, and each of its items keeps its own budget and outcome."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from outbox import Ack, ConfigError, Entry, InvalidInput, Obsolete, Outbox, Rate, Reject, Retry, Snooze
from outbox.testing.kits import StackKit
from tests.support import Connection, on_every_store, wait_until
from tests.support.internals import skip
from tests.support.lines import gates
from tests.support.service import ago, body
from tests.support.workflows import drain_all


def batched(box, answer=lambda jobs: Ack(), size=4, wait=60, **options):
    """A queue, and a list that gets the payloads of each batch."""
    queue, batches = box.queue("q", **options), []

    @queue.batch_handler(size=size, wait=wait)
    def handle(jobs):
        batches.append([job.payload for job in jobs])
        return answer(jobs)

    return queue, batches


def fill(queue, payloads, **options):
    queue.enqueue_many(Entry(each, key=str(each), **options) for each in payloads)


@on_every_store
def test_a_batch_starts_at_its_size_or_after_its_wait_and_waits_unleased(box, clock):
    queue, batches = batched(box)
    fill(queue, range(10))
    assert (box.drain().done, sorted(batches)) == (8, [[0, 1, 2, 3], [4, 5, 6, 7]])
    clock.advance(40)
    fill(queue, [10])
    assert (box.drain().done, queue.get("8").state, queue.get("8").attempt) == (0, "ready", 0)
    clock.advance(20)
    assert (box.drain().done, batches[-1]) == (3, [8, 9, 10])


def test_a_drain_stays_for_a_short_wait(box):
    queue, batches = batched(box, wait=0.05)
    fill(queue, range(2))
    assert (box.drain().complete, batches) == (True, [[0, 1]])


def test_a_drain_ends_under_a_clock_that_stands_still(outbox_kit):
    box = Outbox()
    queue, _ = batched(box, wait=0.05)
    fill(queue, range(2))
    assert outbox_kit.drain(box).done == 0
    outbox_kit.advance(1)
    assert outbox_kit.drain(box).done == 2


@on_every_store
def test_each_item_has_its_own_outcome(box):
    def answer(jobs):
        jobs[0].progress("seen")
        return [Ack("a"), Retry("later", delay=600), Reject("no"), Snooze(600), None]

    queue, _ = batched(box, answer, size=5)
    fill(queue, range(5))
    box.drain()
    assert [(item.state, item.attempt, item.reason, item.progress) for item in map(queue.get, "01234")] == [
        ("done", 1, None, "seen"),
        ("ready", 1, None, None),
        ("dead", 1, "rejected", None),
        ("ready", 0, None, None),
        ("dead", 1, "invalid_outcome", None),
    ]


@on_every_store
@pytest.mark.parametrize("failure", ["raises", "short list"])
def test_a_failure_is_split_until_only_the_culprit_spends_its_budget(box, clock, failure):
    def answer(jobs):
        if 5 not in [job.payload for job in jobs]:
            return Ack()
        return 1 / 0 if failure == "raises" else [Ack()] * (len(jobs) - 1)

    queue, batches = batched(box, answer, size=8, max_attempts=2)
    fill(queue, range(8))
    drain_all(box, clock)
    items = {item.payload: item for item in queue.items()}
    culprit = items.pop(5)
    assert {(item.state, item.attempt, item.error) for item in items.values()} == {("done", 1, None)}
    assert (culprit.reason, culprit.attempt, batches.count([5])) == ("attempts_exhausted", 2, 2)
    assert ("ZeroDivisionError" if failure == "raises" else "0 outcome(s) for 1 job(s)") in culprit.error


def test_a_timeout_splits_the_batch(box, clock):
    async def answer(jobs):
        if 1 in [job.payload for job in jobs]:
            await asyncio.sleep(60)
        return Ack()

    queue, _ = batched(box, answer, timeout=0.2, max_attempts=1)
    fill(queue, range(4))
    box.drain(concurrency=1)
    assert [(item.state, item.code) for item in map(queue.get, "01")] == [("done", None), ("dead", "timeout")]


def test_a_crash_is_charged_only_to_the_item_that_crashes_alone(box, store, clock):
    fill(box.queue("q"), range(4))
    for _ in range(8):
        connection = Connection(store)

        def answer(jobs, connection=connection):
            connection.is_cut = 2 in [job.payload for job in jobs]
            return Ack()

        with Outbox(connection) as worker, ThreadPoolExecutor(1) as pool:
            batched(worker, answer, max_attempts=1, backoff=0)
            worker.reconcile()
            draining = pool.submit(worker.drain, concurrency=1)
            wait_until(lambda draining=draining: skip(0.5) or draining.done())
        clock.advance(61)
    assert {item.payload: item.reason for item in box.queue("q").items(state="dead")} == {2: "lease_expired"}
    assert len(list(box.queue("q").items(state="done"))) == 3


@on_every_store
def test_a_batch_has_one_item_of_each_group_and_keeps_their_order(box):
    queue, batches = batched(box, wait=0)
    queue.enqueue_many(Entry(f"{group}{n}", group=group) for group in "ab" for n in range(3))
    box.drain()
    assert all(len({name[0] for name in batch}) == len(batch) for batch in batches)
    assert [name for batch in batches for name in batch if name[0] == "a"] == ["a0", "a1", "a2"]
    assert (batches[0], len(list(queue.items(state="done")))) == (["a0", "b0"], 6)


@on_every_store
@pytest.mark.parametrize("limit", ["concurrency", "account_concurrency"])
def test_a_batch_takes_one_slot_and_those_behind_it_are_still_full(box, limit):
    running, peak = [], []

    def answer(jobs):
        running.append(jobs)
        peak.append(len(running))
        if len(peak) == 1:
            wait_until(lambda: box.admin.status()[0].waiting == 12, timeout=5)
        running.pop()
        return Ack()

    queue, batches = batched(box, answer, **{limit: 1})
    fill(queue, range(16), account="acme")
    assert box.drain().done == 16
    assert (batches, max(peak)) == ([list(range(n, n + 4)) for n in range(0, 16, 4)], 1)
    assert not gates(box, "q")


@on_every_store
def test_a_batch_counts_once_towards_a_rate(box, clock):
    queue, batches = batched(box, rate=Rate(1, per=100))
    fill(queue, range(12))
    for count in 1, 2, 3:
        assert (box.drain().done, len(batches)) == (4, count)
        clock.advance(100)


@on_every_store
def test_under_account_limits_a_batch_is_of_one_account(box, clock):
    queue, batches = batched(box, account_concurrency=2)
    queue.enqueue_many(Entry(account, account=account) for _ in range(4) for account in ("a", "b", "c", None))
    clock.advance(60)
    assert box.drain().done == 16
    assert all(len(set(batch)) == 1 for batch in batches)
    assert sorted(batch for batch in batches if batch[0]) == [[account] * 4 for account in "abc"]


def test_a_paused_or_held_account_stays_out_of_every_batch(box, clock):
    queue, batches = batched(
        box, lambda jobs: [Snooze(600, hold="account") if j.payload == 0 else Ack() for j in jobs], wait=0
    )
    fill(queue, [0], account="held")
    box.drain()
    queue.pause(account="paused")
    for n, account in enumerate(["paused", "free", "held", "paused", "free"], 1):
        fill(queue, [n], account=account)
    box.drain()
    assert batches == [[0], [2, 5]]
    queue.resume(account="paused")
    clock.advance(700)
    assert box.drain().done == 3


def test_a_queue_whose_batch_is_filling_is_not_stalled(box, clock):
    queue, _ = batched(box, wait=600)
    fill(queue, [0])
    box.reconcile()
    conditions = []
    for _ in range(2):
        clock.advance(400)
        box.reconcile()
        conditions.append(any("nothing is running" in finding.message for finding in box.admin.doctor()))
    assert conditions == [False, True]


def test_a_paused_queue_forms_no_batch(box):
    queue, batches = batched(box, wait=0)
    fill(queue, range(4))
    queue.pause()
    assert (box.drain().done, batches) == (0, [])


@on_every_store
@pytest.mark.parametrize("trouble", [None, "raises", "cancelled", "obsolete"])
def test_one_outcomes_writes_commit_once_with_all_its_items(box, clock, trouble):
    log, troubles = box.queue("log"), [trouble]

    def answer(jobs):
        now = troubles.pop() if troubles else None
        if now == "cancelled":
            queue.cancel("3")

        def write(tx):
            log.enqueue([job.payload for job in jobs], transaction=tx)
            return Obsolete() if now == "obsolete" else 1 / (now != "raises") and None

        return Ack(writes=write)

    queue, _ = batched(box, answer)
    fill(queue, range(4))
    drain_all(box, clock)
    ended = [item.payload for item in queue.items() if item.reason is None and item.attempt == 1]
    assert sorted(n for item in log.items() for n in item.payload) == sorted(ended)
    assert len(ended) == 4 - (trouble == "cancelled")
    assert queue.get("1").state == ("obsolete" if trouble == "obsolete" else "done")


def test_cancelling_one_item_does_not_cancel_the_others_call(box):
    async def answer(jobs):
        await queue.cancel_async("0")
        await asyncio.sleep(0.01)
        return [Ack(job.lease_lost) for job in jobs]

    queue, _ = batched(box, answer)
    fill(queue, range(4))
    report = box.drain()
    assert (report.lost, report.done, queue.result("1")) == (1, 3, False)


@pytest.mark.parametrize("bad", [["0"], ["2"], list("0123")])
def test_an_unreadable_payload_is_kept_from_the_batch(box, store, bad):
    with Outbox(store) as producer:
        producer.queue("q").enqueue_many(Entry("x" if key in bad else int(key), key=key) for key in "0123")
    queue, batches = batched(box, payload=int)
    box.drain()
    assert [n for batch in batches for n in batch] == [int(key) for key in "0123" if key not in bad]
    assert {queue.get(key).code for key in bad} == {"invalid_payload"}


def test_hooks_run_once_with_the_first_job_and_outcome_hooks_for_each(box):
    seen, told = [], []

    @box.around
    @contextmanager
    def hook(job):
        seen.append(job.key)
        yield

    box.on_outcome(told.append)
    queue, _ = batched(box)
    fill(queue, range(4))
    box.drain()
    assert (seen, Counter(event.verdict for event in told)) == (["0"], {"done": 4})


def test_run_makes_a_batch_of_one_at_once(box):
    queue, batches = batched(box)
    fill(queue, range(2))
    assert (queue.run("1"), batches) == ("done", [[1]])


def test_children_can_be_batched(box):
    queue, batches = batched(box, lambda jobs: [Ack(job.payload * 2) for job in jobs])
    parents = box.queue("parents")
    parents.handler(lambda job: Ack([p.result for p in job.gather("all", queue, map(Entry, range(4)))]))
    parents.enqueue(None, key="p")
    box.drain()
    assert (parents.result("p"), batches) == ([0, 2, 4, 6], [[0, 1, 2, 3]])


def test_what_a_batch_cannot_do_is_refused(box):
    queue, _ = batched(box, lambda jobs: Ack(jobs[0].step("a", int)), size=2)
    fill(queue, range(2))
    box.drain()
    assert ["refused in a batch" in item.error for item in queue.items(state="dead")] == [True, True]
    with pytest.raises(ConfigError, match="once"):
        box.queue("once", once=True).batch_handler()(print)
    with pytest.raises(ConfigError, match="mailbox"):
        box.queue("mail", mailbox=True).batch_handler()(print)
    for options in {"size": 0}, {"size": 1001}, {"wait": -1}:
        with pytest.raises(InvalidInput):
            queue.batch_handler(**options)


@pytest.fixture
def kit(firestore_emulator):
    with StackKit(firestore_emulator) as running:
        yield running


def test_in_push_a_batch_starts_at_its_size_or_after_its_wait_with_no_tick(kit):
    box = Outbox()
    queue, batches = batched(box, size=10, wait=3600)
    fill(queue, range(25))
    kit.serve(box)
    wait_until(lambda: len(list(queue.items(state="done"))) == 20)
    # An item that was put off just as a batch took it keeps a spare task, so the tasks cannot be counted.
    waiting = {item.id for item in queue.items(state="ready")}
    wait_until(lambda: waiting <= {body(task)["id"] for task in kit.tasks.live() if body(task)["counter"]})
    assert sorted(batches) == [list(range(10)), list(range(10, 20))]
    kit.advance(3600)
    wait_until(lambda: not kit.tasks.live())
    assert batches[2:] == [list(range(20, 25))]


@pytest.mark.parametrize(("left", "next_batches"), [(6, [[4, 5, 6, 7]]), (2, [])])
def test_in_push_an_item_that_another_delivery_took_does_not_shorten_or_hasten_a_batch(
    service, monkeypatch, left, next_batches
):
    queue, batches = batched(service.box, wait=3600)
    fill(queue, range(4), at=ago(7200))
    fill(queue, range(4, 4 + left))
    tasks = {queue.get(id=body(task)["id"]).payload: task for task in service.stack.tasks.take()}
    now = service.store.now

    def overtaken():
        """A delivery asks the time just after it has read its item."""
        monkeypatch.setattr(service.store, "now", now)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(service.deliver, tasks[1]).result() == (200, "done")
        return now()

    monkeypatch.setattr(service.store, "now", overtaken)
    service.deliver(tasks[0])
    service.deliver(tasks[4])
    assert list(map(sorted, batches)) == [[0, 1, 2, 3], *next_batches]


def test_in_push_a_failure_is_split_and_a_limit_is_kept_with_no_tick(kit):
    box, alone = Outbox(), threading.Lock()

    def answer(jobs):
        assert alone.acquire(blocking=False)
        alone.release()
        return Ack(1 / (7 not in [job.payload for job in jobs]))

    queue, _ = batched(box, answer, size=8, wait=0, concurrency=1, max_attempts=1)
    fill(queue, range(30))
    kit.serve(box)
    wait_until(lambda: len(list(queue.items(state="done"))) == 29 and queue.get("7").state == "dead")
    assert {item.attempt for item in queue.items()} == {1}


def test_a_slow_culprit_does_not_make_the_others_expire(box, clock):
    def answer(jobs):
        clock.advance(100 * (len(jobs) == 4))
        return Ack(1 / (0 not in [job.payload for job in jobs]))

    queue, _ = batched(box, answer, expires=90, lease=1000, max_attempts=1)
    fill(queue, range(4))
    assert box.drain().done == 3
