"""The modules that use Flower's internals, and so need a review at each new release of Flower."""

import re

from helpers import ROOT

from tasks.plugins import PACKAGES

PUBLIC_MODULE = re.compile(r"flwr\.(app|client|clientapp(\.mod)?|serverapp(\.strategy)?)")


def test_private_flower_imports_are_confined_to_listed_modules():
    modules = {
        path.relative_to(ROOT).as_posix()
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for module in re.findall(r"^\s*(?:from|import) (flwr\.[\w.]+)", path.read_text(), re.M)
        if not PUBLIC_MODULE.fullmatch(module)
    }
    assert modules == {
        "fedslim_app/lab/control.py",
        "fedslim_app/lab/superexec.py",
        "fedslim_app/lab/superlink.py",
        "fedslim_app/lab/supernode.py",
        "fedslim_app/lab/task_process.py",
        "simulations/engines/inprocess.py",
        "simulations/engines/ray_backend.py",
        "strategies/runtime/flower_internals.py",
    }
