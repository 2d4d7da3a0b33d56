"""Finding the user's `Worker` from APP."""

import importlib
import os
import sys
from contextlib import redirect_stdout
from types import ModuleType

from .._util.errors import ConfigurationError
from ..worker.worker import Worker


def load_worker(app: str) -> Worker:
    """Import `module:name` from the current folder. An error in the module passes through."""
    module_name, _, name = app.partition(":")
    if module_name.endswith(".py") and os.path.isfile(module_name):
        dotted = os.path.relpath(module_name).removesuffix(".py").replace(os.sep, ".")
        hint = "" if dotted.startswith(".") else f": try {dotted}:{name or 'worker'}"
        raise ConfigurationError(f"APP names a module under the current folder, not a file{hint}")
    if not name.isidentifier() or not all(module_name.split(".")):
        raise ConfigurationError(f"APP must be module:name, such as orders:worker, not {app!r}")
    module = _import(module_name)
    if not hasattr(module, name):
        workers = [each for each, value in vars(module).items() if isinstance(value, Worker)]
        raise ConfigurationError(
            f"{getattr(module, '__file__', None) or module_name} has no {name!r}; "
            f"the workers in it are: {', '.join(workers) or 'none'}"
        )
    worker = getattr(module, name)
    if not isinstance(worker, Worker):
        raise ConfigurationError(f"{app} must be a Worker, but its type is {type(worker).__name__}")
    return worker


def load_worker_quietly(app: str) -> Worker:
    """For commands whose output programs read: what the module prints goes to standard error."""
    with redirect_stdout(sys.stderr):
        return load_worker(app)


def _import(name: str) -> ModuleType:
    folder = os.getcwd()
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module was found, and one of its own imports was not
        raise ConfigurationError(
            f"there is no module {name!r} in {folder} or among the installed packages"
        ) from None
