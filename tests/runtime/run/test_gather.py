"""A parent makes its children once, is never left waiting, and resumes once."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from outbox import Ack, Block, Entry, Obsolete, Outbox, Reject, Snooze, StoreError
from outbox.stores.protocol import META, Ref
from tests.support import crash, on_every_store, set_fields, tamper
from tests.support.internals import set_bounds
from tests.support.workflows import drain_all, leftovers

OUTCOMES = {"reject": Reject("no", code="c"), "obsolete": Obsolete("c"), "block": Block("c")}


class Family:
    """Parents whose payloads list their children's keys, and children that end as their keys say."""

    def __init__(self, box, **options):
        self.parents, self.children = box.queue("parents"), box.queue("children", **options)
        self.runs, self.parts = Counter(), {}
        self.parents.handler(self._gather)
        self.children.handler(self._child)

    def _gather(self, job):
        self.runs[job.key] += 1
        self.parts[job.key] = job.gather("all", self.children, [Entry(key, key=key) for key in job.payload])
        return Ack([part.state for part in self.parts[job.key]])

    def _child(self, job):
        self.runs[job.key] += 1
        return OUTCOMES.get(job.key.partition("-")[0], Ack(job.payload))


def start(box, parent, entries, **options):
    """One parent that gathers `entries`. Gives its queue."""
    parents = box.queue("parents")
    parents.handler(lambda job: Ack([part.result for part in job.gather("all", parent, entries)]))
    parents.enqueue(None, key="p", **options)
    return parents


@on_every_store
def test_parts_come_in_the_entries_order_and_say_how_each_child_ended(box, store):
    family = Family(box)
    family.parents.enqueue(["z", "reject", "obsolete", "a", "z"], key="p")
    box.drain()
    assert [(p.key, p.state, p.reason, p.result, p.error, p.code) for p in family.parts["p"]] == [
        ("z", "done", None, "z", None, None),
        ("reject", "dead", "rejected", None, "no", "c"),
        ("obsolete", "obsolete", None, None, None, "c"),
        ("a", "done", None, "a", None, None),
        ("z", "done", None, "z", None, None),
    ]
    assert family.runs == {"p": 2, "z": 1, "reject": 1, "obsolete": 1, "a": 1}
    parent, child = family.parents.get("p"), family.children.get("a")
    [step] = parent.steps
    assert (step.value, step.children[3], child.parents) == (
        family.parts["p"],
        ("children", child.id),
        (("parents", parent.id),),
    )
    assert leftovers(store, ["chore"]) == []


def test_no_entries_give_no_parts(box):
    parents = start(box, box.queue("children"), [])
    assert (parents.run("p"), parents.result("p")) == ("done", [])


@on_every_store
def test_children_with_no_keys_are_made_once_across_commits_and_a_failure(box, store, clock, monkeypatch):
    set_bounds(monkeypatch, _CHILDREN_PER_COMMIT=4)
    children, transact, calls = box.queue("children"), store.transact, []
    children.handler(lambda job: Ack([job.payload, job.account]))

    def fail_the_second(body):
        calls.append(body)
        if len(calls) == 2:
            raise StoreError("refused")
        return transact(body)

    monkeypatch.setattr(store, "transact", fail_the_second)
    parents = start(
        box, children, [Entry(n, account="own" if n == 9 else None) for n in range(10)], account="acme"
    )
    drain_all(box, clock)
    assert parents.result("p", account="acme") == [[n, "own" if n == 9 else "acme"] for n in range(10)]
    assert len(list(children.items())) == 10


@on_every_store
@pytest.mark.parametrize(
    ("way", "state", "reason"),
    [
        ("cancel", "obsolete", "cancelled"),
        ("cancel in a transaction", "obsolete", "cancelled"),
        ("expire", "dead", "expired"),
        ("damage", "dead", "corrupt"),
        ("clear", "obsolete", "purged"),
    ],
)
def test_a_child_that_is_ended_from_outside_resumes_its_parent(box, store, clock, way, state, reason):
    family = Family(box, expires=3600)
    children = family.children
    family.parents.enqueue(["a", "block"], key="p")
    box.drain()
    assert family.parents.get("p").waiting_for == "children"
    if way == "cancel":
        children.cancel("block")
    elif way == "cancel in a transaction":
        box.transactional(lambda tx: children.cancel("block", transaction=tx))()
    elif way == "clear":
        box.admin.clear("children")
    else:
        if way == "damage":
            tamper(store, "children", children.get("block").id, priority="high")
        clock.advance(3601 * (way == "expire"))
        box.reconcile()
    box.drain()
    assert [(part.state, part.reason) for part in family.parts["p"]] == [("done", None), (state, reason)]
    assert family.runs["p"] == 2


@on_every_store
def test_a_redrive_or_a_prune_changes_no_part(box, clock, monkeypatch):
    family = Family(box, retention=60)
    family.parents.enqueue(["reject", "a", "block"], key="p")
    box.drain()
    monkeypatch.delitem(OUTCOMES, "reject")
    family.children.redrive("reject")
    box.drain()
    clock.advance(61)
    assert box.reconcile().pruned == 2
    family.children.cancel("block")
    box.drain()
    assert family.parents.result("p") == ["dead", "done", "obsolete"]


@on_every_store
def test_an_adopted_item_counts_whether_it_has_finished_or_not(box):
    family = Family(box)
    for key in "a", "reject", "block":
        family.children.enqueue(key, key=key)
    box.drain()
    family.parents.enqueue(["a", "reject"], key="finished")
    assert family.parents.run("finished") == "done"
    for key in "pq":
        family.parents.enqueue(["a", "block"], key=key)
    box.drain()
    assert len(family.children.get("block").parents) == 2
    family.children.cancel("block")
    box.drain()
    assert [family.parents.result(key, timeout=0) for key in "pq"] == [["done", "obsolete"]] * 2


@on_every_store
def test_a_running_child_that_is_adopted_keeps_its_lease_and_tells_its_parent(box):
    children = box.queue("children")
    children.handler(lambda job: Ack(parents.run("p")))
    parents = start(box, children, [Entry(None, key="c")])
    children.enqueue(None, key="c")
    assert children.run("c") == "done"
    box.drain()
    assert parents.result("p") == ["suspended"]


def test_the_twenty_first_parent_is_refused(box):
    family = Family(box)
    family.parents.enqueue_many(Entry(["block"]) for _ in range(21))
    box.drain(concurrency=1)
    [refused] = family.parents.items(state="dead")
    assert "limit of 20 waiting parents" in refused.error
    family.children.cancel("block")
    assert box.drain().done == 20


@on_every_store
@pytest.mark.parametrize("way", ["cancel", "clear"])
def test_a_parents_end_cancels_the_children_that_it_alone_made(box, store, way):
    family, others = Family(box), box.queue("others")
    children = family.children
    others.handler(lambda job: Ack(job.gather("all", children, [Entry(0, key="block-shared")])[0].reason))
    children.enqueue(0, key="block-adopted")
    family.parents.enqueue(["done", "block-own", "block-adopted", "block-shared"], key="p")
    box.drain()
    others.enqueue(None, key="o")
    box.drain()
    family.parents.cancel("p") if way == "cancel" else box.admin.clear("parents")
    assert {item.key: item.state for item in children.items()} == {
        "done": "done",
        "block-own": "obsolete",
        "block-adopted": "blocked",
        "block-shared": "blocked",
    }
    children.cancel("block-shared")
    box.drain()
    assert others.result("o") == "cancelled"
    box.admin.clear()
    assert leftovers(store) == []


def test_a_cancellation_reaches_grandchildren(box):
    tree = box.queue("tree")

    @tree.handler
    async def branch(job):
        depth = job.payload
        return Ack(
            await (job.gather_async("all", tree, [Entry(depth - 1)] * 2) if depth else job.wait_async("x"))
        )

    tree.enqueue(3, key="root")
    assert box.drain().suspended == 15
    asyncio.run(tree.cancel_async("root"))
    assert Counter(item.reason for item in tree.items()) == {"cancelled": 15}


def test_the_children_of_a_dead_parent_go_on_and_count_for_its_redrive(box, store):
    family = Family(box)
    id = family.parents.enqueue(["a", "b"], key="p").id
    family.parents.run("p")
    tamper(store, "parents", id, priority="high")
    box.reconcile()
    box.drain()
    assert family.parents.redrive("p")
    box.drain()
    assert (family.parents.result("p"), family.runs) == (["done", "done"], {"p": 2, "a": 1, "b": 1})


@on_every_store
@pytest.mark.parametrize("lost", ["the part", "the resumption"])
def test_the_tick_makes_up_for_a_crash_after_the_last_childs_commit(box, store, monkeypatch, lost):
    family, write = Family(box), store.write
    id = family.parents.enqueue(["a"], key="p").id
    family.parents.run("p")

    def die(writes):
        first = writes[0].ref
        if first.id == id or (lost == "the part" and first.table == META):
            raise StoreError("this process is no more")
        return write(writes)

    with monkeypatch.context() as patch:
        patch.setattr(store, "write", die)
        assert family.children.run("a") == "done"
    assert (box.drain().done, family.parents.get("p").state) == (0, "suspended")
    with Outbox(store) as ticking:  # which has no handler
        assert ticking.reconcile().ok
        family = Family(ticking)
        ticking.drain()
        assert (family.parents.result("p"), leftovers(store, ["chore"])) == (["done"], [])


@on_every_store
def test_a_child_that_ends_before_its_parent_has_suspended_still_resumes_it(box):
    children, parents = box.queue("children"), box.queue("parents")
    children.handler(lambda job: Ack(1))

    @parents.handler
    def handle(job):
        try:
            return Ack(job.gather("all", children, [Entry(None, key="c")])[0].result)
        finally:
            children.run("c")

    parents.enqueue(None, key="p")
    assert (parents.run("p"), parents.get("p").state, parents.run("p")) == ("suspended", "ready", "done")


@on_every_store
def test_many_children_in_groups_under_a_limit_resume_their_parents_once(box):
    children, parents, runs = box.queue("children", concurrency=5), box.queue("parents"), Counter()
    children.handler(lambda job: Ack(job.payload))

    @parents.handler
    def handle(job):
        runs[job.key] += 1
        entries = [Entry(n, group=f"{job.key}{n % 3}" if n % 2 else None) for n in range(12)]
        return Ack(sum(part.result for part in job.gather("all", children, entries)))

    parents.enqueue_many(Entry(None, key=key) for key in "pq")
    assert box.drain().ok
    assert ([parents.result(key, timeout=0) for key in "pq"], runs) == ([66, 66], {"p": 2, "q": 2})


def test_a_mailboxs_consumer_can_end_a_child(box):
    mailbox = box.queue("mail", mailbox=True)
    parents = start(box, mailbox, [Entry(1)])
    box.drain()
    mailbox.settle({fetched.token: Ack("read") for fetched in mailbox.fetch()})
    box.drain()
    assert parents.result("p") == ["read"]


def test_a_thousand_children_are_allowed(box):
    children = box.queue("children")
    children.handler(lambda job: Ack(job.payload))
    parents = start(box, children, [Entry(n) for n in range(1000)])
    box.drain()
    assert parents.result("p") == list(range(1000))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([Entry(1), Entry(1, group="g")], "entry 1: a child in its parent's own group"),
        ([Entry(1, key="member")], "own group"),
        ([Entry(1, key="p")], "itself"),
        ([Entry(1), Entry({1})], "entry 1: the payload"),
        ([1], "expected an Entry"),
        ([Entry(1, group="h", debounce=1)], "debounced"),
        (iter(lambda: Entry(1), None), "limit of 1000 entries"),
    ],
)
def test_a_gather_that_could_never_end_is_refused_and_makes_no_child(box, entries, cause):
    parents = start(box, box.queue("parents"), entries, group="g")
    parents.enqueue(None, key="member", group="g")
    assert parents.run("p") == "dead"
    assert cause in parents.get("p").error
    assert len(list(parents.items())) == 2


def test_a_queue_of_another_store_is_refused(box):
    parents = start(box, Outbox("memory").queue("children"), [Entry(1)])
    assert parents.run("p") == "dead"
    assert "another store" in parents.get("p").error


def test_two_branches_that_share_a_grandchild_both_resume_and_it_runs_once(box):
    family, roots = Family(box), box.queue("roots")
    branches = [Entry(["shared", "a"], key="p"), Entry(["b", "shared"], key="q")]
    roots.handler(lambda job: Ack([part.result for part in job.gather("all", family.parents, branches)]))
    roots.enqueue(None, key="root")
    box.drain()
    assert (roots.result("root", timeout=0), family.runs["shared"]) == ([["done", "done"]] * 2, 1)


def test_a_parent_that_is_pruned_and_made_again_finds_its_keyed_children_done(box, clock):
    family = Family(box, retention=None)
    for _ in range(2):
        assert not family.parents.enqueue(["a", "b"], key="p").adopted
        box.drain()
        assert family.parents.result("p", timeout=0) == ["done", "done"]
        clock.advance(30 * 86_400)
        assert box.reconcile().pruned == 1
    assert (family.runs["a"], family.runs["b"]) == (1, 1)


def test_children_that_arrive_one_by_one_are_joined_once_a_signal_lists_them(box):
    family = Family(box)

    @family.parents.handler
    def join(job):
        entries = [Entry(key, key=key) for key in job.wait("last")]
        return Ack([part.result for part in job.gather("all", family.children, entries)])

    family.parents.enqueue(None, key="p")
    for key in "abc":
        box.drain()
        family.children.enqueue(key, key=key, delay=3600 * (key == "b"))
    family.parents.signal("p", "last", list("abc"))
    box.drain()
    assert family.parents.get("p").waiting_for == "children"
    family.children.run_now("b")
    box.drain()
    assert (family.parents.result("p", timeout=0), family.runs.total()) == (list("abc"), 3)


@on_every_store
def test_a_child_that_ends_twice_counts_once(box, clock):
    children, runs = box.queue("children", backoff=0), Counter()

    @children.handler
    def child(job):
        run = runs[job.key] = runs[job.key] + 1
        if (job.key, run) == ("twice", 1):  # it stalls past its lease, and another worker takes the item
            clock.advance(3600)
            box.reconcile()
            assert children.get("twice").state == "ready"
        return Ack(run)

    parents = start(box, children, [Entry(0, key="twice"), Entry(0, key="late", delay=7200)])
    parents.run("p")  # in a drain the child could start first, and its stall would end the parent's lease too
    box.drain()
    box.drain()
    assert (runs, parents.get("p").state) == ({"twice": 2}, "suspended")
    clock.advance(3600)
    box.drain()
    assert parents.result("p", timeout=0) == [2, 1]


@pytest.mark.parametrize(
    ("way", "reason"),
    [("raises", "attempts_exhausted"), ("crashes", "lease_expired"), ("unstorable", "invalid_outcome")],
)
def test_a_child_counts_only_once_it_has_failed_for_good(box, clock, way, reason):
    family = Family(box, max_attempts=2)
    family.children.handler(lambda job: Ack({1} if way == "unstorable" else 1 / 0))
    family.parents.enqueue(["a"], key="p")
    family.parents.run("p")
    while (child := family.children.get("a")).state != "dead":
        assert family.parents.get("p").state == "suspended"
        crash(box, "children", child.id) if way == "crashes" else family.children.run("a")
        clock.advance(3600)
        box.reconcile()
        clock.advance(3600)
    box.drain()
    assert ([part.reason for part in family.parts["p"]], family.runs["p"]) == ([reason], 2)


@on_every_store
def test_an_outcome_that_overrides_its_childs_own_cancel_is_what_the_parent_is_told(box, store):
    children, kinds = box.queue("children"), [partial(Ack, "done"), partial(Snooze, 0)]
    children.handler(lambda job: kinds.pop()(writes=lambda tx: children.cancel("c", transaction=tx)))
    parents = start(box, children, [Entry(None, key="c")])
    box.drain()
    assert box.reconcile().ok
    assert (parents.result("p", timeout=0), leftovers(store, ["chore"])) == (["done"], [])


def test_a_damaged_chore_is_reported_and_stops_no_other(box, store):
    set_fields(store, Ref(META, "q", "chore:0"), parents=5)
    set_fields(store, Ref(META, "q", "chore:1"), queue="q", id="1")
    assert "chore:0 is damaged" in box.reconcile().errors[0]
    assert leftovers(store) == ["chore:0"]
