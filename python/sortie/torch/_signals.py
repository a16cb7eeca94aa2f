"""While a Pipeline is open, a signal to stop waits for the end of a step."""

import os
import signal
import sys
import threading
import traceback
import weakref
from typing import Any, NoReturn

from sortie import _native
from sortie.torch._world import launched, script_rank

_STOPPED = 75  # as in launch/exit_status.h

_listeners: weakref.WeakSet[object] = weakref.WeakSet()
_replaced: dict[int, Any] = {}


def listen(listener: object) -> None:
    """A handler of the script's own stays."""
    _listeners.add(listener)
    if threading.current_thread() is not threading.main_thread():
        return
    # The launcher counts Ctrl-C, and ends all ranks at the second.
    for number in (signal.SIGTERM, signal.SIGUSR1, *([signal.SIGINT] if launched() else [])):
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            _replaced[number] = signal.signal(number, _note)


def leave(listener: object) -> None:
    _listeners.discard(listener)


def stop(text: str) -> NoReturn:
    """No RunError, which a script may catch in order to go on."""
    script_rank().request_stop()
    script_rank().send_last_words(_native.Ending.STOPPED, text, "")
    if script_rank().rank == 0 and not launched():
        print(f"sortie: {text}", file=sys.stderr)
    raise SystemExit(_STOPPED)


def _note(number: int, _: object) -> None:
    if _listeners or script_rank().stopping:
        script_rank().request_stop()
    else:
        _restore()
        signal.raise_signal(number)


def _restore() -> None:
    for number, handler in _replaced.items():
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)
    _replaced.clear()


def _after_fork() -> None:
    """Launchers and terminals signal all of a rank's processes, and a DataLoader fails the step
    under way once a worker has died. Any other child is as it would be without a Pipeline."""
    noted = {number for number in _replaced if signal.getsignal(number) is _note}
    _restore()
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if _listeners and noted and "torch.utils.data.dataloader" in callers:
        signal.pthread_sigmask(signal.SIG_BLOCK, noted)
        threading.Thread(target=_obey_only, args=(os.getppid(), noted), daemon=True).start()


def _obey_only(parent: int, numbers: set[int]) -> None:
    while signal.sigwaitinfo(numbers).si_pid != parent:
        pass
    os._exit(0)  # as a worker does when its DataLoader ends it


os.register_at_fork(after_in_child=_after_fork)
