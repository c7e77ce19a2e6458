"""The installed package, which offers what rteafor.py does. In a checkout, that file is found.

It is imported at first use, so that the commands can answer Ctrl-C while torch is loading.
"""

import signal
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .extras.library import *  # noqa: F403
    from .rteafor import *  # noqa: F403
else:

    def __dir__() -> list[str]:
        module = import_module(".rteafor", __package__)
        return [*dir(module), *module.IN_EXTRAS]

    def __getattr__(name: str) -> Any:
        if not __package__ or name.startswith("_"):
            raise AttributeError(name)
        module = import_module(".rteafor", __package__)
        return globals().get(name) or getattr(module, name)  # a submodule, or a name in rteafor.py


def start(module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C quietly ends the slow import of torch
    import_module(module, __package__).main()


def rteafor_command() -> None:
    start(".rteafor")


def convert_command() -> None:
    start(".convert_weights")
