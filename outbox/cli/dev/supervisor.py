"""`outbox dev`. This process never imports the application: it holds the lock and restarts the one that does."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import cache_from_source
from pathlib import Path
from queue import Empty, Queue
from types import FrameType

import click

from outbox.cli.dev.child import GO, STOP, Failed, Loaded, Message, Plan, Ready, run_child
from outbox.cli.dev.cloud import Cloud
from outbox.cli.invocation import Invocation, with_invocation
from outbox.cli.output.events import log_event, show_events
from outbox.cli.process import EXIT_SECONDS, concurrency_option, require_app
from outbox.errors import ConfigError
from outbox.runtime.config.settings import project_root
from outbox.serving.server import listen, url_of
from outbox.stores.sqlite.session import session_lock

DASHBOARD_PORT, APPLICATION_PORT = 8765, 8766

Events = Queue[Callable[[], None]]


@click.command()
@click.option("--keep", is_flag=True, help="Keep the items of earlier sessions.")
@click.option(
    "--cloud", is_flag=True, help="Use the Firestore emulator, and deliver through local Cloud Tasks."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The dashboard's port.  [default: {DASHBOARD_PORT}, or a free one]",
)
@click.option(
    "--serve",
    metavar="MODULE:NAME",
    help="Run this WSGI or ASGI application too.  [default with --cloud: the one beside the box]",
)
@click.option(
    "--serve-port",
    type=click.IntRange(0, 65535),
    help=f"The application's port.  [default: {APPLICATION_PORT}, or a free one]",
)
@concurrency_option
@with_invocation
def dev(
    invocation: Invocation,
    keep: bool,
    cloud: bool,
    port: int | None,
    serve: str | None,
    serve_port: int | None,
    concurrency: int,
) -> None:
    """Run a worker, ticks and the dashboard, and reload when the code changes.

    Starts by clearing the managed SQLite store, and never clears another.
    """
    app = require_app(invocation)
    show_events(invocation.json)
    with ExitStack() as held:
        dashboard = held.enter_context(_listen(port, DASHBOARD_PORT, "the dashboard"))
        listener = None
        if cloud or serve is not None or serve_port is not None:
            listener = held.enter_context(_listen(serve_port, APPLICATION_PORT, "the application"))
        plan = Plan(invocation, keep, concurrency, serve, listener, dashboard)
        emulators = Cloud(held, app, url_of(listener), concurrency) if cloud and listener else None
        if emulators:
            emulators.print_environment(invocation.json)
        _Supervisor(plan, held, emulators).run(project_root() or Path.cwd())


def _listen(port: int | None, default: int, what: str) -> socket.socket:
    """The socket outlives reloads, so a request that arrives during one waits for the new code."""
    if port is None:
        with suppress(ConfigError):
            return listen(default, what)
    return listen(port or 0, what)


class _Supervisor:
    """Everything happens in the main thread: the other threads only post calls to `_events`.

    A signal handler must not post there, since the main thread may be holding the queue's lock.
    """

    def __init__(self, plan: Plan, held: ExitStack, cloud: Cloud | None) -> None:
        self._plan = plan if cloud is None else replace(plan, environ=cloud.environ)
        self._held = held
        self._cloud = cloud
        self._events: Events = Queue()
        self._child: _Child | None = None
        self._locked: set[Path | None] = set()
        self._is_first_run = True
        self._is_stopping = False

    def run(self, root: Path) -> None:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            with _watching(root, self._events, self._reload):
                self._child = _Child(self._plan, self._events, self._on_message)
                while not self._is_stopping:
                    with suppress(Empty):
                        self._events.get(timeout=0.1)()
        finally:
            status = self._child.stop() if self._child else 0
        if status:
            raise click.ClickException(f"the worker did not stop cleanly (exit status {status})")

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_stopping and number == signal.SIGINT and self._child:
            self._child.process.kill()
        self._is_stopping = True

    def _reload(self, paths: list[str]) -> None:
        if self._child:
            self._child.stop()
        # Only now, or the child's live table would erase the line.
        log_event("reloading", f"reloading: {', '.join(map(os.path.relpath, paths[:3]))} changed")
        for path in paths:
            with suppress(OSError):  # Python would trust it after an edit of the same size in the same second
                os.unlink(cache_from_source(path))
        self._is_first_run = False
        self._plan = replace(self._plan, keep=True)
        self._child = None if self._is_stopping else _Child(self._plan, self._events, self._on_message)

    def _on_message(self, child: "_Child", message: Message | None) -> None:
        if child is not self._child:
            return
        match message:
            case Loaded(folder, tasks_queues):
                self._lock(folder)
                if self._cloud:
                    self._cloud.create_queues(tasks_queues)
                child.send(GO)
            case Ready():
                self._is_first_run = False
                if self._cloud:
                    self._cloud.start_ticking()
            case Failed(error) if self._is_first_run:
                raise ConfigError(error)
            case Failed(error):
                log_event("failed", error, logging.ERROR)
            case None:
                self._child = None
                text = f"the worker ended (exit status {child.stop()}); save a file to start it again"
                log_event("waiting", text, logging.ERROR)

    def _lock(self, folder: Path | None) -> None:
        if folder not in self._locked:
            self._held.enter_context(session_lock(folder, "dev"))
            self._locked.add(folder)


class _Child:
    def __init__(
        self, plan: Plan, events: Events, on_message: Callable[["_Child", Message | None], None]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=run_child, args=(plan, theirs))
        self.process.start()
        theirs.close()

        def relay() -> None:
            with suppress(EOFError, OSError):
                while True:
                    events.put(partial(on_message, self, self._pipe.recv()))
            events.put(partial(on_message, self, None))

        threading.Thread(target=relay, daemon=True).start()

    def send(self, word: str) -> None:
        with suppress(OSError):  # it has ended, which `relay` reports
            self._pipe.send(word)

    def stop(self) -> int | None:
        self.send(STOP)
        self.process.join(EXIT_SECONDS + 1)
        self.process.kill()
        self.process.join()
        return self.process.exitcode


@contextmanager
def _watching(root: Path, events: Events, on_change: Callable[[list[str]], None]) -> Iterator[None]:
    """Enters only once the watch is in place, so that no edit falls between the import and the watch."""
    from watchfiles import PythonFilter, watch

    began, ended = threading.Event(), threading.Event()

    def fail(error: Exception) -> None:
        raise ConfigError(f"cannot watch {root} for changes: {error}")

    def run() -> None:
        is_code = PythonFilter(extra_extensions=["pyproject.toml"])
        try:
            # Filtered here: a batch that watchfiles filters out entirely would not show that it has begun.
            for changes in watch(
                root,
                watch_filter=None,
                debounce=400,
                rust_timeout=50,
                yield_on_timeout=True,
                stop_event=ended,
                ignore_permission_denied=True,
            ):
                began.set()
                if paths := sorted({path for change, path in changes if is_code(change, path)}):
                    events.put(partial(on_change, paths))
        except Exception as error:
            events.put(partial(fail, error))
            began.set()

    thread = threading.Thread(target=run, name="outbox-watch")
    thread.start()
    try:
        began.wait()
        yield
    finally:
        ended.set()
        thread.join()
