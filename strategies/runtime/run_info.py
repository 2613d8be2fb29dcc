"""The description of the run that every request carries."""

from typing import Any

from pydantic import Field

from tasks.data.task import Task
from tasks.settings import Section

RUN_INFO = "run-info"  # its key in a message's config


class RunInfo(Section):
    """All that a site needs to answer a request, even if it has just restarted."""

    run: str = Field(pattern="^[0-9a-f]{32}$")  # names the directory of a site's store
    strategy: str  # module:Class of the method, which names its client and its settings
    settings: dict[str, Any] = Field(default_factory=dict)
    state_folder: str = ""  # for simulated sites; a lab's nodes keep their state where they choose
    traceback: str = ""  # likewise, the file for an error in a client's code
    task: Task | None = None  # agreed in the handshake
    server_has_test: bool = True
    sites: tuple[str, ...] | None = None  # the site of each simulated node, if not all of the source's
    owners: tuple[int, ...] | None = None  # the site of each block, under `--clients`
