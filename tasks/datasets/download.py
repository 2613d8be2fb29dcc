"""Downloads a file from a server that may interrupt transfers."""

import time
from collections.abc import Callable
from pathlib import Path

from tasks.errors import FedslimError

MAX_STALLED_ATTEMPTS = 4  # an attempt that received more of the file does not count


def download_file(url: str, path: Path, is_intact: Callable[[Path], bool]) -> None:
    """Download `url` to `path`, which appears only once `is_intact`. An interrupted transfer is resumed."""
    import httpx
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path, stalled_count, max_size = path.with_name(f".{path.name}.part"), 0, 0
    with FileLock(path.with_name(f".{path.name}.lock")):
        while not path.exists():
            partial_path.touch()
            headers = {"Range": f"bytes={partial_path.stat().st_size}-", "Accept-Encoding": "identity"}
            try:
                with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
                    status = response.status_code
                    if status != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:  # which means it is complete
                        response.raise_for_status()
                        mode = "ab" if status == httpx.codes.PARTIAL_CONTENT else "wb"
                        with partial_path.open(mode) as file:
                            file.writelines(response.iter_raw())
                if is_intact(partial_path):
                    partial_path.replace(path)
                    return
                partial_path.write_bytes(b"")
                cause = "its hash is not that of the published file"
            except httpx.HTTPError as error:
                cause = str(error).partition("\n")[0]
            size = partial_path.stat().st_size
            stalled_count, max_size = stalled_count + (size <= max_size), max(max_size, size)
            if stalled_count >= MAX_STALLED_ATTEMPTS:
                if not size:
                    partial_path.unlink()
                raise FedslimError(
                    f"Could not download {url}: {cause}. If you have the files, pass --data-dir."
                )
            time.sleep(0.25 * stalled_count)
