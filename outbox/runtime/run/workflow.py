"""One attempt's use of its item's journal: it replays the calls that are recorded, and records the others.

The methods that wait for the store are coroutines of the runtime's own. Each gives its answer, or an `Awaited` if the
handler must be suspended first.
"""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, TypeVar

from outbox.errors import ConfigError, HandlerMistake, InvalidInput, LeaseLost, StoreError, WaitTimeout
from outbox.model import journal, step_values, workflow_transitions
from outbox.model.own_outcomes import PAUSE, Awaited, Failure, Suspend
from outbox.model.payload import Codec
from outbox.model.record import Reason, Record
from outbox.model.text import quoted
from outbox.runtime.process import surroundings
from outbox.runtime.process.state import process, token
from outbox.runtime.process.tasks import Future, Throttle, first, on_loop, run_here, spawn
from outbox.runtime.read import journal as journals
from outbox.runtime.settle.lease import Lease
from outbox.runtime.settle.outcomes import PATIENCE_SECONDS, call_writes
from outbox.stores.protocol import Write

if TYPE_CHECKING:
    from outbox.runtime.run.attempt import Runner

T = TypeVar("T")

# An async call suspends the handler only once no other call has been under way for this long, so that the tasks
# beside it can get to their own. A call from the handler's own task seldom has any beside it.
_QUIET_SECONDS = 0.25
_QUIET_SECONDS_IN_THE_HANDLERS_TASK = 0.002
_JSON = Codec()

_inside_step_of: ContextVar["Workflow | None"] = ContextVar("inside_step_of", default=None)


class Suspended(BaseException):
    """Ends this run of the handler. It is no `Exception`, so that a handler's own error handling lets it pass."""


@dataclass(slots=True, repr=False)
class OpenStep:
    """A step that has been let start, or that is recorded already."""

    name: str
    codec: Codec
    started_at: int = 0
    recorded: Record = field(default_factory=dict)

    def value(self) -> Any:
        try:
            return self.codec.decode(self.recorded["value"])
        except InvalidInput as error:
            raise InvalidInput(
                f"the record of the step {quoted(self.name)} cannot be read: {error}"
            ) from None


class Workflow:
    """`ending` is the attempt's outcome once a call has decided it, whatever the handler then catches or returns."""

    def __init__(self, runner: "Runner", lease: Lease) -> None:
        self.lease = lease
        self.records: dict[str, Record] = {}  # by label
        self.ending: Suspend | Failure | None = None
        self._runner = runner
        self._claimed = lease.row.record
        self._signals = self._claimed.get("signals", 0)  # how many the item had when they were last read
        self._is_unread = "journal" in self._claimed
        self._recorded_names: set[str] = set()
        self._names: dict[str, object] = {}  # those that this run has used
        self._new_names: set[str] = set()
        self._awaited: list[Awaited] = []
        self._under_way = 0  # calls
        # Ends when no call is under way, and is replaced when the next begins.
        self._idle: Future[None] = Future()
        self._idle.set()
        self._has_recorded = self._is_closed = False
        # All records are written with the item, so two at once could only conflict.
        self._in_turn = Throttle(1, patience=60, most=1)

    def call(self, work: Coroutine[Any, Any, T | Awaited]) -> T:
        if isinstance(answer := run_here(work), Awaited):
            self._awaited.append(answer)
            raise self._suspension()
        return answer

    async def call_async(self, work: Coroutine[Any, Any, T | Awaited]) -> T:
        """On the handler's loop. The calls that overlap this one end, or suspend with it, before it suspends."""
        import asyncio

        with self._working():
            try:
                answer = await on_loop(working := spawn(work))
            except asyncio.CancelledError:
                await on_loop(first(working))  # a step that has been paid for is still recorded
                raise
        if not isinstance(answer, Awaited):
            return answer
        self._awaited.append(answer)
        is_own_task = self.lease.call is not None and self.lease.call.is_current_task
        try:
            idle = None
            while idle is not self._idle:
                await on_loop(idle := self._idle)
                await asyncio.sleep(_QUIET_SECONDS_IN_THE_HANDLERS_TASK if is_own_task else _QUIET_SECONDS)
        except asyncio.CancelledError:
            self._awaited.remove(answer)
            raise
        # A task that has outlived its handler ends quietly.
        raise asyncio.CancelledError if self._is_closed else self._suspension()

    def close(self) -> Suspend | Failure | None:
        """The handler has ended, so no further call may start. Gives the `ending`. No suspension changes that now."""
        self._is_closed = True
        return self.ending

    async def idle(self) -> None:
        """A step may outlast its handler, as when another beside it fails. It has its timeout to be recorded in."""
        await first(self._idle, seconds=self.lease.spec.timeout.seconds)

    async def open(self, name: str, kind: str) -> Record | None:
        """Every call begins here. Gives its record, if it has one."""
        what, mark = f"the {kind} {quoted(str(name))}", object()
        if _inside_step_of.get() is self:
            raise HandlerMistake(f"{what} was called inside a step's function; call it from the handler")
        if isinstance(self.ending, Suspend):
            raise Suspended
        if self.ending is not None:
            raise HandlerMistake(self.ending.error)
        try:
            label = journal.call_label(name)
            if not name:
                raise InvalidInput("its name is empty")
        except InvalidInput as error:
            raise self.fail(f"{what} cannot be recorded: {error}") from None
        if self._names.setdefault(name, mark) is not mark:
            raise self.fail(f"the name {quoted(name)} was used twice in one run; give each call its own")
        with self.freeing_on_error(name):
            if self._is_unread:
                await self._in_turn.run(self._read())
            if (record := self.records.get(label)) is None:
                await self._check_new(name, what)
            elif record["kind"] != kind:
                raise self.fail(f"{what} was recorded as a {record['kind']}; give it another name")
            return record

    @contextmanager
    def freeing_on_error(self, name: str) -> Iterator[None]:
        """A call that raised has recorded nothing, so the handler may try it again under the same name."""
        try:
            yield
        except BaseException:
            self._names.pop(name, None)
            if journal.call_label(name) not in self.records:
                self._new_names.discard(name)
            raise

    def fail(self, error: str) -> HandlerMistake:
        """Makes the item a dead letter, even if the handler catches what this gives it to raise."""
        if not isinstance(self.ending, Failure):
            self.ending = Failure(Reason.INVALID_OUTCOME, error)
        return HandlerMistake(error)

    async def record(
        self, label: str, record: Record, writes: Callable[[Any], object] | None = None
    ) -> Record:
        """Gives the record that stands, which is another's if that came first."""
        return await self._in_turn.run(self._record(label, record, writes))

    async def open_step(self, name: str, function: Callable[..., object]) -> OpenStep | Awaited:
        recorded, spec = await self.open(name, "step"), self.lease.spec
        try:
            codec = step_values.codec_for(function, spec.policy.max_value_bytes)
        except ConfigError as error:
            raise self.fail(f"the step {quoted(name)} was not run, since {error}") from None
        if recorded is not None:
            return OpenStep(name, codec, recorded=recorded)
        if self._has_recorded and not self._runner.has_time_for(spec.timeout.seconds):
            return PAUSE
        with self.freeing_on_error(name):
            return OpenStep(name, codec, self.lease.core.store.now())

    @contextmanager
    def running(self, step: OpenStep) -> Iterator[None]:
        """Around a step's function and its recording."""
        trace, outer = self.lease.core.hooks.stepping, _inside_step_of.set(self)
        try:
            with (
                self._working(),
                self.freeing_on_error(step.name),
                trace(step.name) if trace else nullcontext(),
            ):
                yield
        finally:
            _inside_step_of.reset(outer)

    async def run_plain_step(self, step: OpenStep, call: Callable[[], object], writes: Any) -> object:
        """For an async handler. Its thread cannot be cancelled, so what it returns is recorded in any case.

        If that is something to await, it is given back instead.
        """
        with surroundings.of_call():
            value = call()
        if not isawaitable(value):
            await self.close_step(step, value, writes, may_await=True)
        return value

    async def close_step(self, step: OpenStep, value: object, writes: Any, may_await: bool) -> None:
        lease = self.lease
        try:
            record = {"kind": "step", "name": step.name, "started_at": step.started_at}
            record["value"] = text = step.codec.encode(value)
        except InvalidInput as error:
            raise self.fail(f"the value of the step {quoted(step.name)} cannot be stored: {error}") from None

        def write(transaction: Any) -> None:
            call_writes(lease.core, lease.spec, writes, may_await, transaction, step.codec.decode(text))

        step.recorded = await self.record(journal.call_label(step.name), record, write if writes else None)

    async def sleep(self, name: str, length: int) -> Awaited | None:
        record = await self._open_timed(name, "sleep", length)
        until = journal.end_of_sleep(record, self._claimed)
        return Awaited("sleep", name, until) if until > self.lease.core.store.now() else None

    async def wait(self, name: str, timeout: int | None) -> Any:
        until, label = (
            (await self._open_timed(name, "wait", timeout)).get("until"),
            journal.signal_label(name),
        )
        item, signals = self.lease.row.record, self._signals
        if label not in self.records and item.get("signals", 0) != signals:
            self.records |= journals.read(self.lease.core.store, item, "signal:")
            self._signals = signals = item["signals"]
        if label not in self.records:
            if until is None or until > self.lease.core.store.now():
                return Awaited("signal", name, until, label, signals=signals)
            await self.record(label, {"kind": "timeout", "name": name})
        if self.records[label]["kind"] == "timeout":
            raise WaitTimeout(f"the signal {quoted(name)} did not come in time")
        return _JSON.decode(self.records[label]["value"])

    async def _open_timed(self, name: str, kind: str, length: int | None) -> Record:
        if (recorded := await self.open(name, kind)) is not None:
            return recorded
        with self.freeing_on_error(name):
            until = {} if length is None else {"until": self.lease.core.store.now() + length}
            return await self.record(journal.call_label(name), {"kind": kind, "name": name, **until})

    async def _read(self) -> None:
        if self._is_unread:
            self.records |= journals.read(self.lease.core.store, self._claimed)
            calls = (record for label, record in self.records.items() if label.startswith("call:"))
            self._recorded_names = {record["name"] for record in calls if "name" in record}
            self._is_unread = False

    async def _check_new(self, name: str, what: str) -> None:
        lease = self.lease
        if lease.is_lost and not lease.is_taken:
            await lease.renew()
        if self._is_closed or lease.is_lost or (lease.call is not None and lease.call.is_given_up):
            raise LeaseLost(f"{what} was not started, since this attempt at item {lease.row.id} is over")
        self._new_names.add(name)
        if len(self._recorded_names) + len(self._new_names) > journal.MOST_CALLS:
            limit = f"the limit of {journal.MOST_CALLS} named calls for an item"
            raise self.fail(f"{what} is past {limit}; gather children that each make some")

    async def _record(self, label: str, record: Record, writes: Callable[[Any], object] | None) -> Record:
        lease, store, mark = self.lease, self.lease.core.store, token()
        record, ref = record | {"at": store.now()}, journals.ref(self._claimed, label)

        def transition(item: Record, now: int) -> Record | None:
            return workflow_transitions.record_call(item, now, lease.spec.policy, mark)

        if not await lease.write(transition, Write(ref, None, record), writes, PATIENCE_SECONDS):
            # A signal has beaten this timeout, or the reply to an earlier try of this very write was lost.
            if (row := store.read([ref])[0]) is None:
                raise StoreError(f"the record {ref.id} was deleted while its item was running")
            record = journals.checked(row)
        self.records[label], self._has_recorded = record, True
        if lease.call is not None:
            lease.spec.timeout.watch("the handler", lease.call)
        return record

    @contextmanager
    def _working(self) -> Iterator[None]:
        with process.lock:
            if not self._under_way:
                self._idle = Future()
            self._under_way += 1
        try:
            yield
        finally:
            with process.lock:
                self._under_way -= 1
                idle = None if self._under_way else self._idle
            if idle is not None:
                idle.set()

    def _suspension(self) -> Suspended:
        if not self._is_closed:
            self.ending = self.ending or Suspend(tuple(self._awaited))
        return Suspended()
