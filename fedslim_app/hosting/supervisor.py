"""Runs a command while its parent process lives, and then kills the command and all its descendants.

The supervisor watches a pipe from the parent, which closes however the parent ends, `kill -9` included.
"""

import contextlib
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

GRACE_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def run_supervised(
    command: Sequence[str],
    environment: Mapping[str, str],
    directory: Path,
    log: IO[bytes],
    *,
    remove_directory: bool = False,
    graceful: bool = False,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` in `directory`, and yields the supervisor's process, which exits when the command does.

    With `graceful`, the command gets SIGTERM and GRACE_SECONDS before it is killed.
    """
    supervisor = subprocess.Popen(
        [sys.executable, "-P", __file__, str(directory) if remove_directory else "", *command],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=environment,
        cwd=directory,
        start_new_session=True,  # only the parent handles Ctrl-C
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate(b"graceful" if graceful else None)


def _supervise_command(directory_to_remove: str, command: Sequence[str]) -> int:
    import psutil

    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then stay in this tree
    child, supervisor = subprocess.Popen(command, stdin=subprocess.DEVNULL), psutil.Process()
    descendants: set[psutil.Process] = set()
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.5)[0]:
        if sys.platform != "linux":
            descendants.update(supervisor.children(recursive=True))
    exit_code = child.returncode or 0
    if child.returncode is None and sys.stdin.read():
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
    for _ in range(20):  # a process may start another just before it is killed
        descendants = {*filter(psutil.Process.is_running, descendants), *supervisor.children(recursive=True)}
        if not descendants:
            break
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.5)
    if directory_to_remove:
        shutil.rmtree(directory_to_remove, ignore_errors=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(_supervise_command(sys.argv[1], sys.argv[2:]))
