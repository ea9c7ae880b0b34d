"""The entry point of the `skyhop` command, and of `python -m skyhop`. Ctrl-C never prints a traceback."""

import gc
import sys

try:
    import signal
except KeyboardInterrupt:
    sys.exit(1)


def main() -> None:
    # A shell starts background commands with SIGINT ignored, and that stays so.
    is_interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_interruptible:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to clean up during the imports
    gc.disable()  # modules last as long as the process, so searching them for garbage only costs time
    from skyhop.cli.main import main as run_command

    gc.freeze()
    gc.enable()
    if not is_interruptible:
        return run_command()
    signal.signal(signal.SIGINT, _interrupt)
    try:
        run_command()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _interrupt(*_: object) -> None:
    """Lets the command clean up and say what goes on. A second Ctrl-C ends it at once.

    The exception may surface outside the command, in a finalizer, or as an import's failure.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.excepthook = sys.unraisablehook = _end_by_interrupt
    raise KeyboardInterrupt


def _end_by_interrupt(*_: object) -> None:
    signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
