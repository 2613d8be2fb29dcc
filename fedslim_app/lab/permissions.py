"""Restricts the file permissions of a bundle's keys and configuration."""

import contextlib
import stat
import sys
from pathlib import Path

from fedslim_app.lab.bundles import Bundle
from tasks.errors import FedslimError

OTHERS_ACCESS_MASK, OTHERS_WRITE_MASK = 0o077, 0o022


def _has_mode_bits(path: Path, mask: int) -> bool:
    return path.exists() and bool(path.stat().st_mode & mask)


def restrict_permissions(bundle: Bundle) -> None:
    """Removes the permissions by which other accounts could act as `bundle`, or raises FedslimError.

    They may still enter its directory, so that a data logger can write recordings there.
    """
    if not _has_mode_bits(bundle.path, OTHERS_ACCESS_MASK):
        return
    masks = dict.fromkeys((bundle.key, bundle.cache), OTHERS_ACCESS_MASK)
    for path, mask in (masks | dict.fromkeys(bundle.list_trusted_paths(), OTHERS_WRITE_MASK)).items():
        if not _has_mode_bits(path, mask):
            continue
        with contextlib.suppress(OSError):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~mask)
        if _has_mode_bits(path, mask):
            raise FedslimError(
                f"{path} has mode {stat.S_IMODE(path.stat().st_mode):o}, which is open to other accounts, "
                f"and fedslim cannot change it. Run `chmod 700` on {bundle.path}, or move it to a file "
                "system that has permissions. If you trust every account here, add "
                f"`trust-local-accounts = true` to {bundle.config_file.name}."
            )
        print(f"{path} was open to other accounts, and is now restricted.", file=sys.stderr)
