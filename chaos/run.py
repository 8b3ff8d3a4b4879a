"""One run: place the orders slice by slice, strike after each, wait for the end and audit."""

import json
import random
import shutil
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from chaos import audit, gates, memory, plan
from chaos.cloud import Cloud, cloud
from chaos.fleet import Fleet, eventually
from chaos.ledger import Ledger
from chaos.local import Local, local
from chaos.producers import Deadline, Producers

STORES = ("firestore", "sqlite", "sqlite-application")
_ITEMS_PER_ROUND = 600
_MOST_ROUNDS = 50  # a round's blows take some seconds, however many items it has
_BACKLOG = 100
_SPARE_TURNS = 5
_ITEMS_TO_JUDGE_MEMORY = 5000
_PROGRESS_SECONDS = 60
_KEPT_TO_FINISH = 0.15  # of the time limit, so that a run that is too slow can still audit what it placed


@dataclass(frozen=True)
class Report:
    states: Counter[str]
    starts: int
    struck: Counter[str]
    observations: list[str]
    violations: list[str]
    seconds: float


def run(
    store: str, items: int, seed: int, seconds: float, lock_seconds: float, tell: Callable[[str], None]
) -> Report:
    started = time.monotonic()
    deadline = Deadline(seconds)
    rng = random.Random(seed)
    planner = plan.Planner(rng, has_inbox=store == "firestore")
    slices = planner.slices(items, 3 * min(-(-items // _ITEMS_PER_ROUND), _MOST_ROUNDS))  # one for each blow
    judges_memory = items >= _ITEMS_TO_JUDGE_MEMORY
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outbox-chaos-")))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        ledger = Ledger()
        fleet = Fleet(listener, ledger, rng, spares_eldest=judges_memory)
        target: Cloud | Local
        if store == "firestore":
            target = stack.enter_context(cloud(fleet, rng, lock_seconds))
        else:
            target = stack.enter_context(local(fleet, folder / "disk", items, application=store != "sqlite"))
        producers = Producers(fleet.url, deadline, target.write_inbox if isinstance(target, Cloud) else None)
        log = folder / "gunicorn.log"
        with (
            ledger,
            fleet.serving(target.services, target.environ | memory.ENVIRON, log),
            memory.sampling(ledger.living) as samples,
        ):
            struck = _storm(fleet, target, producers, planner, slices, deadline, tell)
            in_time = eventually(lambda: not target.unfinished(), deadline.left(), pause=0.5)
        listener.close()  # fails the requests that no worker will accept now
        contents = target.contents()
        orders = [order for each in slices for order in each.orders]
        struck.update(target.hits())
        struck["poison item killed a worker"] = sum(
            line.key.startswith(f"{plan.Kind.POISON}-") for line in ledger.of("start")
        )
        violations = [f"the fault {name!r} never struck" for name, count in struck.items() if not count]
        if (placed := len(producers.placings)) < items:
            violations.append(f"there was time for only {placed} of {items} items")
        if not in_time:
            violations.append(f"the run did not end within {seconds:g} s")
        evidence = audit.Evidence(orders, producers.placings, ledger.lines, contents)
        violations += audit.violations(evidence)
        observations = [
            _mix(orders, ledger),
            _joins(orders, ledger),
            _aftermath(contents.items, ledger),
            *map(str, gates.reaches(orders, audit.runs_by_key(ledger.lines))),
        ]
        for service, workers in fleet.lineage().items():
            starts = sum(worker.starts for worker in workers)
            trends = sorted(
                filter(None, (memory.trend(samples[each]) for each in workers if each in samples))
            )
            seen = f"its longest-serving worker had {trends[-1]}" if trends else "too few to judge its memory"
            observations.append(f"{service}: {starts} starts; {seen}")
            violations += [f"a worker of {service} grew: {trend}" for trend in trends if trend.is_growing]
            if not starts:
                violations.append(f"{service} ran nothing")
        if violations:
            observations.append(f"the evidence is in {_keep(evidence, log)}")
    states = Counter(item["state"] for item in contents.items)
    return Report(
        states, len(ledger.of("start")), struck, observations, violations, time.monotonic() - started
    )


def _storm(
    fleet: Fleet,
    target: Cloud | Local,
    producers: Producers,
    planner: plan.Planner,
    slices: list[plan.Slice],
    deadline: Deadline,
    tell: Callable[[str], None],
) -> Counter[str]:
    blows = {"kill -9": fleet.kill, "SIGSTOP past the lease": fleet.stall, **target.blows}
    struck = Counter(dict.fromkeys(blows, 0))
    told_at = time.monotonic()

    def turns() -> Iterator[tuple[plan.Slice, str]]:
        for n, turn in enumerate(zip(slices, cycle(blows))):
            if n and deadline.left() < deadline.seconds * _KEPT_TO_FINISH:
                del slices[n:]
                break
            yield turn
        # A blow needs a handler that is running just then, so it can miss.
        for name in list(blows) * _SPARE_TURNS:
            if not struck[name] and deadline.left() > 0:
                slices.append(planner.spare_slice())
                yield slices[-1], name

    # Repeats and groups have their own threads, since a killed request can leave keys and gates locked for a minute.
    with ThreadPoolExecutor(16) as patient, ThreadPoolExecutor(3) as placers, deadline:
        slow: list[Future[None]] = []

        def place(batch: plan.Batch) -> None:
            is_grouped = any(order["group"] for order in batch)
            if is_grouped or not producers.place(batch):
                slow.append(patient.submit(producers.insist, batch))

        for part, name in turns():
            list(placers.map(place, part.limited))
            producers.insist(part.bait)
            placed = placers.map(place, part.rest)
            if deadline.left() > 0:
                struck[name] += blows[name]()
            list(placed)
            # The next slice's faults should meet its items, not a backlog.
            eventually(lambda: target.unfinished() <= _BACKLOG, deadline.left(), pause=0.5)
            if isinstance(target, Cloud):
                target.set_aside(producers.repeated)
            if time.monotonic() > told_at + _PROGRESS_SECONDS:
                told_at = time.monotonic()
                tell(f"{len(producers.placings)} placed")
        for each in slow:
            each.result()
    return struck


def _mix(orders: list[plan.Order], ledger: Ledger) -> str:
    grouped = {order["key"] for order in orders if order["group"]}
    limited = {order["key"] for order in orders if order["queue"] in plan.LIMITS}
    lost = [line for worker in ledger.workers for line in worker.running.values()]
    lost += [line for line in ledger.of("end") if not line.held_until]
    cut = sum(line.key in grouped or line.key in limited for line in lost)
    return (
        f"{sum(order['inbox'] for order in orders)} items through the inbox, {len(grouped)} in groups, "
        f"{len(limited)} behind limits; {cut} attempts at gates lost their lease"
    )


def _joins(orders: list[plan.Order], ledger: Ledger) -> str:
    timed_out = {line.key for line in ledger.of("waited") if line.detail == "timeout"}
    repeats = len(ledger.of("step")) - len({(line.key, line.detail) for line in ledger.of("step")})
    return (
        f"{sum(order['kind'] == plan.Kind.WORKFLOW for order in orders)} workflows, "
        f"with {sum(bool(order['parent']) for order in orders)} children; {len(timed_out)} waits timed out; "
        f"{repeats} steps ran again for want of a record; "
        f"{sum(order['queue'] in plan.BATCHED for order in orders)} items for batch handlers"
    )


def _aftermath(items: list[audit.Document], ledger: Ledger) -> str:
    alone = sum(line.follows_crash for line in ledger.of("start"))
    failed = sum("hook_failed" in item for item in items)
    return (
        f"{alone} attempts ran alone after a crash; "
        f"{len(ledger.of('hook'))} calls of the dead-letter hook, which failed for good on {failed} items"
    )


def _keep(evidence: audit.Evidence, log: Path) -> Path:
    """A run's timing cannot be repeated, so this is all there is to explain a violation."""
    folder = Path(tempfile.mkdtemp(prefix="outbox-chaos-evidence-"))
    shutil.copy(log, folder)
    placed = [[order, evidence.placings.get(order["key"])] for order in evidence.orders]
    for name, records in {"orders": placed, "ledger": evidence.lines, **evidence.contents._asdict()}.items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(each, default=str) + "\n" for each in records)
        )
    return folder
