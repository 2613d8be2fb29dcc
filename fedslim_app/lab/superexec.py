"""A bundle's SuperExec: starts a process for each Flower task, and kills a ClientApp at its deadline.

Flower's executor puts a task's token on a command line, where every account can read it, and has no timeout.
"""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, override

from flwr.app import Message
from flwr.supercore.constant import TaskType
from flwr.supercore.superexec import run_superexec as flower_superexec
from flwr.supercore.superexec.executor import ExecutionSpec, LaunchResult, SubprocessExecutor

from fedslim_app.hosting.host import LOOPBACK, START_TIMEOUT_SECONDS, is_listening
from fedslim_app.lab.task_process import load_entry_point, parse_report, run_task, send_error_reply
from strategies.runtime.transport import get_remaining_ttl, wait_until
from tasks.process import process_settings

REPLY_TIMEOUT_SECONDS = 60  # for a ClientApp to push its finished reply to the SuperNode, and exit
USES_FORK = sys.platform == "linux"  # a fork inherits the imported modules, but is unsafe elsewhere


class RunningTask:
    """Starts the process of a task, and tracks its unanswered message and its deadline."""

    def __init__(self, spec: ExecutionSpec) -> None:
        context: Any = multiprocessing.get_context("fork" if USES_FORK else "spawn")
        self.reports, sender = context.Pipe(duplex=False)
        self.spec, self.process = spec, context.Process(target=run_task, args=(spec, sender))
        self.unanswered: Message | None = None
        self.deadline = math.inf
        self.imported_modules: list[str] = []
        self.process.start()
        sender.close()

    def _read_reports(self) -> None:
        with contextlib.suppress(EOFError):
            while self.reports.poll():
                self.imported_modules, self.unanswered = parse_report(self.reports.recv_bytes())
                timeout = get_remaining_ttl(self.unanswered) if self.unanswered else REPLY_TIMEOUT_SECONDS
                self.deadline = time.monotonic() + timeout

    def _kill_process(self) -> None:
        print("The ClientApp has passed its deadline, and is killed here:", file=sys.stderr)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGUSR1)
            time.sleep(0.1)
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(1)  # SIGKILL does not end a process that is blocked in a driver

    def poll_process(self) -> bool:
        """Returns whether the task still runs. Kills it if it is overdue, and replies if it ended without."""
        is_alive = self.process.is_alive()
        self._read_reports()
        if not is_alive:
            reason = f"its ClientApp ended with status {self.process.exitcode}"
        elif time.monotonic() > self.deadline:
            self._kill_process()
            self._read_reports()
            reason = "its ClientApp was ended at the deadline"
        else:
            return True
        if self.unanswered:
            send_error_reply(self.spec, self.unanswered, reason)
        elif self.spec.task_type == TaskType.CLIENT_APP and self.process.exitcode not in (0, 1):
            # The SuperNode would wait for ever for the rest of a reply. The bundle restarts both.
            print(f"The node restarts, since {reason} outside the app's code.", file=sys.stderr)
            os._exit(1)
        self.reports.close()
        return False


class SupervisingExecutor(SubprocessExecutor):
    """Runs only ServerApps and ClientApps, each as a RunningTask."""

    def __init__(self) -> None:
        self.tasks: list[RunningTask] = []

    @override
    def launch(self, spec: ExecutionSpec) -> LaunchResult:
        load_entry_point(spec)  # imported once here, and not in each fork
        self.tasks.append(RunningTask(spec))
        return LaunchResult.accepted()

    @override
    def get_eligible_capacity(self, *_: object, **__: object) -> tuple[set[TaskType], set[str]]:
        """Also polls the tasks: this is the only hook that Flower calls in each iteration of its loop."""
        ended = [task for task in self.tasks if not task.poll_process()]
        self.tasks = [task for task in self.tasks if task not in ended]
        for name in [name for task in ended for name in task.imported_modules]:
            if USES_FORK and name not in sys.modules:
                with contextlib.suppress(ImportError, OSError):  # a ClientApp that needs it will report this
                    importlib.import_module(name)
                gc.freeze()
        return {TaskType.SERVER_APP, TaskType.CLIENT_APP}, set()


def run_superexec(port: int, ca_certificate: str, secret_path: Path) -> None:
    """Runs `flower-superexec` in this process, for the SuperLink or SuperNode on a loopback `port`."""
    wait_until(lambda: is_listening(port), START_TIMEOUT_SECONDS)
    # A patch, because Flower offers only its subprocess and Kubernetes executors.
    vars(flower_superexec)["get_executor"] = lambda *_, **__: SupervisingExecutor()
    flower_superexec.run_superexec(
        f"{LOOPBACK}:{port}",
        False,
        ca_certificate,
        secret_path.read_bytes(),
        runtime_dependency_install=False,
    )


if __name__ == "__main__":
    with process_settings():
        run_superexec(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
