"""Finds and loads user-defined classes, which are named as `module:Class`."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Iterable
from functools import cache, reduce
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from tasks.errors import FedslimError
from tasks.files import compute_digest

PACKAGES = ("fedslim", "fedslim_app", "simulations", "strategies", "tasks")
INSTALL_DIRECTORY = Path(__file__).parent.parent


def is_class_path(name: str) -> bool:
    """Returns whether `name` has the form `module:Class`."""
    return ":" in name


def get_class_path(cls: type) -> str:
    """Returns the `module:Class` path under which another process can load `cls`."""
    if "<locals>" in cls.__qualname__:
        raise FedslimError(
            f"Define {cls.__name__} at the top level of a module, so that sites can import it."
        )
    return f"{cls.__module__}:{cls.__qualname__}"


def load_class[Base](path: str, base: type[Base]) -> type[Base]:
    """Imports the subclass of `base` at `path`, from the working directory if it is not installed."""
    module, _, name = path.partition(":")
    if find_local_modules([path]) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        cls = reduce(getattr, name.split("."), import_module(module))
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise FedslimError(f"Cannot load {path}. {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise FedslimError(f"{path} is not a subclass of {base.__module__}.{base.__name__}.")
    return cls


def list_constructor_parameters(cls: type) -> list[str]:
    """Returns the parameter names of the constructor of `cls`."""
    # Evaluating the annotations would fail on a type that only a type checker imports.
    return list(inspect.signature(cls, annotation_format=Format.FORWARDREF).parameters)


def find_local_modules(paths: Iterable[str]) -> list[Path]:
    """Returns the modules and packages in the working directory that define the classes at `paths`."""
    locations = set()
    for path in filter(is_class_path, paths):
        package = path.partition(":")[0].partition(".")[0]
        if spec := PathFinder.find_spec(package, [str(Path.cwd())]):
            location = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
            if package not in PACKAGES:
                locations.add(location)
            elif spec.origin and not location.with_name("fedslim_app").is_dir():  # as in a clone
                raise FedslimError(f"{location} hides fedslim's own package `{package}`. Rename it.")
    return sorted(locations)


def find_modules_to_bundle(paths: Iterable[str]) -> list[Path]:
    """Returns the uninstalled modules and packages that other processes need for the classes at `paths`."""
    class_paths = [path for path in paths if is_class_path(path)]
    locations = set(find_local_modules(class_paths))
    for path in class_paths:
        package = path.partition(":")[0].partition(".")[0]
        if package == "__main__":
            raise FedslimError(
                f"Other processes can't import {path} from a script or notebook. Move it into a module, or "
                "use the engine `inprocess`."
            )
        # A script's directory is on this process's path only.
        if package not in PACKAGES and (spec := PathFinder.find_spec(package, sys.path[:1])) and spec.origin:
            locations.add(Path(next(iter(spec.submodule_search_locations or ()), spec.origin)))
    return sorted({location.name: location for location in sorted(locations)}.values())


@cache
def _compute_source_digest() -> str:
    paths = (path for package in PACKAGES for path in (INSTALL_DIRECTORY / package).rglob("*"))
    sources = (path.relative_to(INSTALL_DIRECTORY) for path in paths if path.suffix in (".py", ".toml"))
    # Reports and studies do not affect a run's results.
    return compute_digest(
        sorted(INSTALL_DIRECTORY / path for path in sources if {"reports", "studies"}.isdisjoint(path.parts))
    )


def compute_code_digest(*paths: str) -> str:
    """Returns a digest of fedslim's source, and of the modules that define the classes at `paths`."""
    files = [getattr(sys.modules[load_class(path, object).__module__], "__file__", None) for path in paths]
    return compute_digest(map(Path, filter(None, files)), _compute_source_digest())
