import logging
import re
import sys
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test

from outbox.model import chores, dead_hook, gates, lines, transitions
from outbox.model.record import without
from outbox.stores import MemoryStore
from tests.faults.gates_machine import LIMITS, Fetched, Pushed
from tests.faults.machine import STORES, Machine, is_renewal
from tests.faults.workflow_machine import Workflows
from tests.support.internals import in_lockstep, seed_tokens

pytestmark = pytest.mark.slow


def explore(machine, examples, phases=(Phase.generate, Phase.shrink)):
    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        stateful_step_count=40,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: seed_tokens() or machine(), settings=seeded)


@pytest.fixture(autouse=True)
def quietly_in_lockstep(caplog, monkeypatch):
    in_lockstep(monkeypatch)
    caplog.set_level(logging.CRITICAL, "outbox")


@pytest.mark.parametrize("kind", STORES)
def test_the_runtime_agrees_with_the_model(kind):
    explore(partial(Machine, kind), {"memory": 40, "sqlite": 8, "sqlite_application": 5}[kind])


def let_any_lease_write(store, writes, write=MemoryStore.write):
    def rebased(each):
        is_from_a_lease = each.base and each.base.record.get("state") == "leased" and not is_renewal(each)
        return replace(each, base=store.read([each.ref])[0]) if is_from_a_lease else each

    return write(store, list(map(rebased, writes)))


def charge_every_crash(record, now, recover=transitions.recover, **options):
    return recover(record | {"suspect": True}, now, **options)


def charge_no_crash(record, now, recover=transitions.recover, **options):
    return recover(without(record, "suspect"), now, **options)


def check_complaint(machine, pattern):
    """Threads and the real clock can make Hypothesis's replay of a failure differ, so the first one is noted here."""
    complaints = []

    def noting():
        made = machine()
        teardown = made.teardown

        def note_and_tear_down():
            try:
                teardown()
            finally:  # which sees the failure of the last checks, or else that of a rule
                complaints.append(sys.exception())

        made.teardown = note_and_tear_down
        return made

    with pytest.raises((AssertionError, ExceptionGroup, Flaky)):
        explore(noting, 500, phases=[Phase.generate])
    first = next(each for each in complaints if isinstance(each, AssertionError))
    if not re.search(pattern, f"{first} {first.__context__}"):
        raise first


@pytest.mark.parametrize(
    ("removal", "complaint"),
    [
        ((MemoryStore, "write", let_any_lease_write), "a stale writer|an item differs"),
        ((transitions, "recover", charge_every_crash), "the budget"),
        ((transitions, "recover", charge_no_crash), "the budget"),
        ((dead_hook, "TRIES", 4), "a hook's tries"),
        ((dead_hook, "TRIES", 6), "a hook's tries"),
    ],
    ids=["fence", "a bystander's crash", "a suspect's crash", "too few tries", "too many tries"],
)
def test_the_machine_fails_without_a_rule(removal, complaint, monkeypatch):
    monkeypatch.setattr(*removal)
    check_complaint(partial(Machine, "memory"), complaint)


@pytest.mark.parametrize("machine", [Pushed, Fetched])
@pytest.mark.parametrize(
    ("kind", "limits", "may_die"),
    [
        ("memory", [], True),
        *[("memory", [name], True) for name in LIMITS],
        ("memory", ["concurrency", "account_concurrency"], False),
        ("memory", ["rate", "account_concurrency"], False),
        ("memory", list(LIMITS), False),
        *[(kind, list(LIMITS), True) for kind in STORES],
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else None,
)
def test_groups_debounce_and_limits_agree_with_their_model(machine, kind, limits, may_die):
    explore(partial(machine, kind, limits, may_die), 4 if kind == "memory" else 2, phases=[Phase.generate])


def join_as_head(record, gate, now, join=lines.join):
    return join(record, gate._replace(holders=()), now)


def cancel_and_let_go(record, now, cancel=transitions.cancel):
    cancelled = cancel(record, now)
    return cancelled and without(cancelled, "held_until")


@pytest.mark.parametrize(
    ("machine", "limits", "removal", "complaint"),
    [
        (Pushed, [], (lines, "join", join_as_head), "in spite of its group"),
        (
            Fetched,
            ["concurrency"],
            (gates.Gate, "obstacle", lambda *_: None),
            "in spite of the concurrency of the queue",
        ),
        (
            Fetched,
            ["account_concurrency"],
            (gates.Gate, "obstacle", lambda *_: None),
            "in spite of the concurrency",
        ),
        (
            Pushed,
            ["rate"],
            (gates.Gate, "_starts_allowed", lambda *_: 99),
            "in spite of the rate of the queue",
        ),
        (Fetched, ["account_rate"], (gates.Gate, "_starts_allowed", lambda *_: 99), "in spite of the rate"),
        (Fetched, [], (gates.Gate, "hold", lambda gate, until: gate), "in spite of a pause or hold"),
        (
            Pushed,
            ["concurrency"],
            (lines, "let_through", lambda gate, *_, **__: (gate, [])),
            "a line stands still",
        ),
        (Pushed, [], (transitions, "cancel", cancel_and_let_go), "in spite of its group"),
        (Fetched, [], (transitions, "let_go", lambda *_: None), "a line stands still|a gate outlasts"),
    ],
    ids=[
        "group",
        "concurrency",
        "account_concurrency",
        "rate",
        "account_rate",
        "hold",
        "advance",
        "a cancelled head stays",
        "a cancelled head leaves",
    ],
)
def test_the_machine_fails_without_a_gates_check(machine, limits, removal, complaint, monkeypatch):
    monkeypatch.setattr(*removal)
    check_complaint(partial(machine, "memory", limits, False), complaint)


@pytest.mark.parametrize("kind", STORES)
def test_workflows_and_batches_keep_their_promises(kind):
    explore(partial(Workflows, kind), 15 if kind == "memory" else 3, phases=[Phase.generate])


def chores_without(*names, after=chores.after):
    def lesser(*arguments):
        chore = after(*arguments)
        return chore and chore._replace(record=without(chore.record, *names))

    return chores, "after", lesser


def scan_past_journals(store, span, limit, scan=MemoryStore.scan):
    return [row for row in scan(store, span, limit) if row.record.get("kind") != "step"]


def suspend_blindly(record, now, calls, suspended=transitions._suspended):
    return suspended(record, now, [call._replace(signals=None) for call in calls])


@pytest.mark.parametrize(
    ("removal", "complaint"),
    [
        ((MemoryStore, "scan", scan_past_journals), "a recorded step ran again"),
        (chores_without("parents"), "a child's end was lost"),
        (chores_without("journal"), "outlived|outlasted"),
        ((transitions, "_suspended", suspend_blindly), "still suspended"),
        (
            (chores, "awaited_parts", lambda item: dict.fromkeys(item.get("awaits", ()), 0)),
            "resumed before|never end",
        ),
    ],
    ids=[
        "replay",
        "a part",
        "a journal's end",
        "a signal meanwhile",
        "all parts",
    ],
)
def test_the_machine_fails_without_a_workflows_rule(removal, complaint, monkeypatch):
    monkeypatch.setattr(*removal)
    check_complaint(partial(Workflows, "memory"), complaint)


def overtake_a_parent_at_each_commit():
    """The child ends while its parent is stalled. Random steps seldom stall it just before it suspends."""
    for point in range(8):
        machine = Workflows("memory")
        try:
            machine.declare(limited=[False] * 3, batch_wait=0, backlog=[(["step"], None)] * 2)
            machine.overtake(["plain", [["ack", None, None]]], ("stalls", point), signals=False)
        finally:
            machine.teardown()


def test_a_parent_goes_on_whose_child_ended_before_it_suspended(monkeypatch):
    overtake_a_parent_at_each_commit()
    monkeypatch.setattr(*chores_without("counts"))
    with pytest.raises(AssertionError, match="still suspended"):
        overtake_a_parent_at_each_commit()
