"""`plugins`: a user's modules, imported so that the heads which they register can be named."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from lface_tf.errors import LfaceError
from lface_tf.runtime import start_tensorflow


def import_plugins(plugins: str) -> None:
    """Each is a module's name or a `.py` file. An error in its code keeps its traceback."""
    for plugin in filter(None, map(str.strip, plugins.split(","))):
        is_file = plugin.endswith(".py")
        folder, module = (Path(plugin).parent, Path(plugin).stem) if is_file else (Path(), plugin)
        missing = LfaceError(
            f"`plugins`: there is no {plugin!r}. Give a .py file, or the name of a module that is "
            "installed or in the working folder."
        )
        if not (Path(plugin).is_file() if is_file else all(module.split("."))):
            raise missing
        start_tensorflow()  # Its settings would come too late once the plugin has imported Keras.
        try:
            with _searching(folder):
                found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise missing from None
            raise
        if is_file and Path(getattr(found, "__file__", "")).resolve() != Path(plugin).resolve():
            raise LfaceError(f"`plugins`: another module is called {module}. Rename {plugin}.")


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)
