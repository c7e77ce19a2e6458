"""The command: flags, the user's files, run folders, several processes, the paper's ablations."""

import os
import signal
from importlib import import_module
from types import ModuleType


def start() -> ModuleType:
    """Importing torch takes seconds, and does not survive an exception. So Ctrl-C just exits."""
    before = signal.getsignal(signal.SIGINT)
    if before is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        return import_module("rteafor.app.cli")
    finally:
        signal.signal(signal.SIGINT, before)


def main() -> None:
    start().main()


def convert_main() -> None:
    start().convert_main()
