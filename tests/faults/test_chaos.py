"""The short form of `make chaos`, and that its audit notices what it is there to notice."""

import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from chaos import memory
from chaos.audit import Contents, Evidence, violations
from chaos.gates import Placing
from chaos.ledger import Ledger, Line, Worker
from chaos.plan import QUEUES, Kind, Order, Planner, children
from chaos.run import STORES


def chaos(*arguments, **environ):
    command = [sys.executable, "-m", "chaos", *arguments]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environ, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
def test_a_short_run_has_no_violation(store, request):
    environ = {}
    if store == "firestore":
        environ["FIRESTORE_EMULATOR_HOST"] = request.getfixturevalue("firestore_emulator").host
    ran = chaos(f"--store={store}", "--items=200", "--lock-seconds=5", "--seconds=240", **environ)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "; 0 violations;" in ran.stdout


@pytest.mark.slow
def test_a_run_that_is_out_of_time_stops_and_fails(tmp_path):
    ran = chaos("--store=sqlite-application", "--items=200", "--seconds=1", TMPDIR=str(tmp_path))
    assert ran.returncode == 1
    assert re.search(r"VIOLATION the fault 'full disk .*' never struck", ran.stdout)
    [evidence] = tmp_path.iterdir()
    assert f"the evidence is in {evidence}" in ran.stdout
    assert (evidence / "ledger.jsonl").read_text()


def test_the_poisons_arrive_together_and_some_meet_gates():
    first, *others = Planner(random.Random(1), has_inbox=True).slices(20_000, 102)
    assert sum(not order["parent"] for each in (first, *others) for order in each.orders) == 20_000
    at = [n for n, order in enumerate(first.orders) if order["kind"] in (Kind.POISON, Kind.POISON_HOOK)]
    assert at == list(range(at[0], at[0] + 50))
    assert {first.orders[n]["queue"] for n in at} == set(QUEUES)
    assert any(first.orders[n]["group"] for n in at)


def order(key, kind=Kind.QUICK, queue="work", account=None, group=None, inbox=False):
    return Order(key=key, kind=kind, queue=queue, account=account, group=group, inbox=inbox, parent=None)


def document(key, **fields):
    return {"payload": json.dumps({"key": key}), "state": "done", "attempt": 1, "at": 0} | fields


def audit(
    kind=Kind.QUICK,
    starts=(1,),
    acks=(1,),
    effects=(("done", 1),),
    letter=False,
    stored=1,
    left=0,
    events=(),
    hooks=0,
    **item,
):
    item = document("k", history=[{"event": event} for event in events], **item)
    lines = [Line("start", 1, 0, "k", attempt) for attempt in starts] + [Line("hook", 1, 0, "k")] * hooks
    lines += [Line("end", 1, 0, "k", attempt, "Ack") for attempt in acks]
    applied = [{"key": "k", "what": what, "attempt": attempt} for what, attempt in (("placed", 0), *effects)]
    contents = Contents([item] * stored, [item] * letter, applied, [document("k")] * left)
    return list(violations(Evidence([order("k", kind)], {}, lines, contents)))


DEAD = {"state": "dead", "reason": "lease_expired", "attempt": 5, "effects": [("dead", 5)], "letter": True}
CRASH = "lease_expired"
POISONED = DEAD | {"kind": Kind.POISON, "starts": range(1, 7), "attempt": 6, "events": [CRASH] * 5}
UNBURIED = DEAD | {
    "kind": Kind.POISON_HOOK,
    "effects": [],
    "hook_failed": True,
    "events": ["hook_failed"] * 5,
}


def test_the_audit_allows_a_start_for_each_crash_that_was_not_charged_and_a_hook_that_says_it_failed():
    assert audit(**POISONED) == audit(**UNBURIED, hooks=5) == []
    assert audit(**POISONED | {"attempt": 7, "events": [CRASH, "failed", *[CRASH] * 4]}) == []


@pytest.mark.parametrize(
    ("facts", "complaint"),
    [
        ({"stored": 0}, "lost"),
        ({"stored": 2}, "became 2 items"),
        ({"left": 1}, "left in the inbox"),
        ({"state": "waiting", "effects": []}, "stranded"),
        ({"state": "leased", "effects": []}, "stranded"),
        (DEAD, "a good item is dead"),
        (POISONED | {"events": ["failed"] * 5}, "over its budget"),
        (POISONED | {"starts": range(1, 8), "attempt": 7, "events": [CRASH] * 6}, "over its budget"),
        (POISONED | {"starts": range(1, 6), "attempt": 5}, "after only 5 attempts"),
        (POISONED | {"effects": []}, "'dead' was applied 0 times"),
        (POISONED | {"effects": [("dead", 6)] * 2}, "'dead' was applied 2 times"),
        (POISONED | {"hook_at": 1}, "still owed"),
        (UNBURIED | {"events": ["hook_failed"] * 4}, "given up after 4 tries"),
        (UNBURIED | {"hooks": 6}, "killed 6 workers"),
        (UNBURIED | {"effects": [("dead", 5)]}, "'dead' was applied 1 times"),
        (UNBURIED | {"kind": Kind.REJECTED, "effects": [("dead", 5)]}, "said to have failed"),
        (DEAD | {"kind": Kind.HOPELESS_HOOK, "effects": []}, "said to have committed"),
        (DEAD | {"kind": Kind.POISON, "attempt": 2}, "after only 2 attempts"),
        (DEAD | {"kind": Kind.POISON, "letter": False}, "without a dead letter"),
        ({"kind": Kind.HOPELESS}, "should be dead"),
        ({"starts": [1, 1]}, "two starts"),
        ({"starts": [1, 2]}, "attempt 2 started"),
        ({"acks": []}, "never acked"),
        ({"effects": []}, "applied 0 times"),
        ({"effects": [("done", 1)] * 2}, "applied 2 times"),
        ({"attempt": 2, "acks": [1, 2]}, "stale attempt's effect"),
    ],
)
def test_the_audit_reports(facts, complaint):
    assert audit() == []
    [violation] = audit(**facts)
    assert complaint in violation


def audit_workflow(*extra, meta=(), parts=None):
    key, result = "workflow-1", json.dumps({"first": 5})
    joined = " ".join(f"{child['key']}=done" for child in children(key, None))
    events = [("step", "first", 3), ("step", "first", 5), ("signal", "accepted x", 0), ("waited", "x", 0)]
    events += [("end", "gathering", 0), ("joined", parts or joined, 0), *extra]
    lines = [Line(event, 1, 0, key, 1, detail, leased_at) for event, detail, leased_at in events]
    items = [document(key, id="w", journal=1, result=result)]
    items += [document(child["key"]) for child in children(key, None)]
    effects = [{"key": key, "what": what} for what in ("placed", "step", "done")]
    contents = Contents(items, [], effects, [], ["journal:w:1:call:a", *meta])
    return list(violations(Evidence([order(key, Kind.WORKFLOW)], {}, lines, contents)))


@pytest.mark.parametrize(
    ("extra", "facts", "complaint"),
    [
        ([("step", "first", 6)], {}, "ran again after its record"),
        ([("step", "first", 5)], {}, "ran again after its record"),
        ([("waited", "timeout", 0)], {}, "disagree"),
        ([("signal", "accepted y", 0)], {}, "disagree"),
        ([("end", "gathering", 0)], {}, "resumed before its children had ended"),
        ([], {"parts": "quick-1.0=dead"}, "but its children are"),
        ([], {"meta": ["journal:gone:1:call:a"]}, "outlasted its item"),
        ([], {"meta": ["chore:w:f"]}, "never done"),
    ],
)
def test_the_audit_of_a_workflow_reports(extra, facts, complaint):
    assert audit_workflow() == []
    [violation] = audit_workflow(*extra, **facts)
    assert complaint in violation


def item_run(key, start, end, *, placed=(0, 0, 0), leased_at=None, lost=False, killed=False, **where):
    """An item whose handler ran from `start` to `end`. After a kill or a lost lease it ran again, much later."""
    lines = [Line("start", 1, start, key, 1, leased_at=start if leased_at is None else leased_at)]
    if not killed:
        lines.append(Line("end", 1, end, key, 1, "Ack", held_until=0 if lost else end))
    if lost or killed:
        end = 100 + start
        lines += [
            Line("start", 2, end, key, 2, leased_at=end),
            Line("end", 2, end, key, 2, "Ack", held_until=end),
        ]
    item = document(key, at=end * 1e6, attempt=lines[-1].attempt)
    return order(key, Kind.PLAIN, **where), Placing(*placed), lines, item


def audit_gates(*runs):
    orders, placings, lines, items = zip(*runs, strict=True)
    by_key = {each["key"]: placing for each, placing in zip(orders, placings, strict=True)}
    ledger = [line for each in lines for line in each]
    return list(violations(Evidence(list(orders), by_key, ledger, Contents(list(items), [], [], []))))


@pytest.mark.parametrize("suspect", ["a", "b"])
def test_the_audit_reports_an_attempt_after_a_crash_that_did_not_run_alone(suspect):
    def ledger(*steps):
        lines = [Line(event, pid, 0, key, 1, follows_crash=key == suspect) for event, pid, key in steps]
        return list(violations(Evidence([], {}, lines, Contents([], [], [], []))))

    first, second = ("start", 1, "a"), ("start", 1, "b")
    assert ledger(first, ("end", 1, "a"), second) == ledger(first, ("boot", 1, ""), second) == []
    assert ledger(first, ("start", 2, "b")) == []
    assert ledger(first, second) == ["b: started beside a, though one of them had to run alone"]


def test_the_audit_reports_members_of_a_group_that_overlap():
    first = item_run("a", 10, 12, group="g")
    assert audit_gates(first, item_run("b", 12.1, 13, group="g")) == []
    assert audit_gates(first, item_run("b", 11, 13, group="g", account="another's")) == []
    assert audit_gates(first, item_run("b", 11, 13, group="g")) == [
        "b: started before a, of its group, had finished"
    ]


def test_the_audit_reports_a_follower_that_ran_between_the_attempts_of_its_head():
    head = item_run("a", 10, 11, group="g", placed=(1, 2, 0), killed=True)
    assert audit_gates(head, item_run("b", 120, 121, group="g", placed=(3, 4, 0))) == []
    assert "b: ran before a, which was committed to its group first" in audit_gates(
        head, item_run("b", 20, 21, group="g", placed=(3, 4, 0))
    )


@pytest.mark.parametrize(
    ("placed", "is_violation"),
    [((1, 2, 0), True), ((3, 5, 0), True), ((3, 5, 2), False), ((1, 4, 0), False), ((6, 7, 0), False)],
    ids=["confirmed earlier", "earlier in the batch", "later in the batch", "at the same time", "sent later"],
)
def test_the_audit_reports_a_member_that_was_overtaken(placed, is_violation):
    found = audit_gates(
        item_run("a", 10, 11, group="g", placed=(3, 5, 1)), item_run("b", 12, 13, group="g", placed=placed)
    )
    assert found == ["a: ran before b, which was committed to its group first"] * is_violation


@pytest.mark.parametrize(
    ("accounts", "complaint"),
    [("abcd", "capped: concurrency reached 4 of 3"), ("aaa", "capped: account_concurrency reached 3 of 2")],
)
def test_the_audit_reports_a_peak_over_the_limit(accounts, complaint):
    runs = [
        item_run(str(n), 10 + n, 20, queue="capped", account=account) for n, account in enumerate(accounts)
    ]
    assert audit_gates(*runs[1:]) == []
    assert audit_gates(*runs) == [complaint]


def test_the_audit_counts_a_batch_once():
    def peak(is_led):
        runs = [item_run(key, 10, 20, queue="capped-batches") for key in "ab"]
        runs[1][2][0] = runs[1][2][0]._replace(is_led=is_led)
        return audit_gates(*runs)

    assert peak(is_led=True) == []
    assert peak(is_led=False) == ["capped-batches: account_concurrency reached 2 of 1"]


@pytest.mark.parametrize("fate", ["killed", "lost"])
def test_an_attempt_that_was_cut_off_holds_its_slot_for_one_lease(fate):
    def beside_it(start):
        others = [item_run(key, start, 20, queue="capped") for key in "bc"]
        return audit_gates(item_run("a", 10, 15, queue="capped", **{fate: True}), *others)

    assert beside_it(12.1) == []
    assert beside_it(11.9) == ["capped: account_concurrency reached 3 of 2"]


@pytest.mark.parametrize(
    ("accounts", "per_second", "complaint"),
    [("abcd", 8, "paced: rate's burst reached"), ("a", 5, "paced: account_rate's burst reached")],
)
def test_the_audit_reports_a_rate_that_is_a_little_too_high(accounts, per_second, complaint):
    def at(pace):
        starts = enumerate(10 + n / pace for n in range(100))
        return audit_gates(
            *(
                item_run(str(n), at, at + 0.01, queue="paced", account=accounts[n % len(accounts)])
                for n, at in starts
            )
        )

    assert at(per_second) == []
    [violation] = at(per_second * 1.03)
    assert complaint in violation


def test_the_audit_counts_a_burst_by_its_claims():
    def claimed(*times):
        return audit_gates(
            *(item_run(str(n), 30 + n, 30.5 + n, leased_at=at, queue="paced") for n, at in enumerate(times))
        )

    assert claimed(10, 20, 20, 20.2) == []
    assert claimed(10, 20, 20, 20) == ["paced: account_rate's burst reached 3 of 2"]


@pytest.mark.parametrize(
    ("megabytes", "is_growing"),
    [
        (lambda starts: 50 + min(starts, 2000) / 100, False),
        (lambda starts: 90 if starts == 9000 else 50, False),
        (lambda starts: 50 + starts / 1000, True),
    ],
    ids=["warms up", "one spike", "keeps 1 kB for each item"],
)
def test_the_audit_reports_memory_that_grows(megabytes, is_growing):
    samples = [memory.Sample(starts, megabytes(starts)) for starts in range(0, 10_000, 100)]
    assert memory.trend(samples).is_growing == is_growing
    assert memory.trend(samples[:5]) is None


@pytest.mark.slow
def test_the_samples_show_what_a_process_allocates():
    this = Worker(os.getpid(), master=0)
    with memory.sampling(lambda: [this]) as samples:
        while not samples:
            time.sleep(0.05)
        ballast = b"x" * (100 << 20)
        this.starts = 1
        while not samples[this][-1].starts:
            time.sleep(0.05)
        del ballast
    assert samples[this][-1].megabytes - samples[this][0].megabytes > 50


def test_the_ledger_tells_apart_two_workers_with_one_process_id():
    lines = [
        Line("boot", 7, 0, detail="1"),
        Line("start", 7, 1, "poison-0", 1),
        Line("exit", 1, 2, detail="7"),
    ]
    with Ledger() as ledger:
        for line in (*lines, Line("boot", 7, 3, detail="1")):
            os.write(ledger.pipe, json.dumps(line).encode() + b"\n")
    dead, living = ledger.workers
    assert ledger.living() == [living]
    assert (dead.starts, living.starts, living.running) == (1, 0, {})
