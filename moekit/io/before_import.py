"""Acting just before a program's first import of a package."""

import importlib
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from moekit.io.messages import RunError


class BeforeImport(MetaPathFinder, Loader):
    """Calls `action` once, when the first of `names` is imported. The action may import them itself, or hide them."""

    def __init__(self, names: Collection[str], action: Callable[[], object]) -> None:
        self.names = names
        self.action = action
        self.has_acted = False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """It is too early to act: the caller may only be asking whether the module is installed."""
        if self.has_acted or name not in self.names:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, BeforeImport))  # they act in turn
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """`sys.modules` has no entry for it yet, so from here it can be imported in the usual way."""
        self.has_acted = True
        self.action()
        module = importlib.import_module(spec.name)
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The module has run already. Python has since given it our spec in place of its own."""
        assert module.__spec__ is not None
        module.__spec__ = module.__spec__.loader_state


def before_megatron(action: Callable[[], object]) -> BeforeImport:
    """If Megatron can be imported and `action` fails, the process ends.

    Tools catch errors around their imports, and would go on to train without moekit.
    """

    def act() -> None:
        try:
            action()
        except RunError as error:
            sys.exit(f"moekit: {error}")
        except Exception:
            if "megatron.core" not in sys.modules:
                raise
            sys.exit(f"{traceback.format_exc()}moekit: this Megatron could not be prepared.")

    # `moekit.megatron` imports Megatron, and could not then be used while it is half imported.
    return BeforeImport(("megatron", "moekit.megatron"), act)
