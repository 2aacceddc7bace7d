"""Stop a script from inside one of its calls, whatever its own handlers catch."""

import sys
from types import FrameType
from typing import Any, NoReturn, Self


class Stopper:
    """Stops a script: `stop` ends the `with` block, and the script's `finally` blocks run."""

    def __init__(self) -> None:
        self.has_stopped = self._is_open = False

    def __enter__(self) -> Self:
        self._is_open, self._debugger = True, sys.gettrace()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        self._is_open = False
        if self.has_stopped:
            sys.settrace(self._debugger)
        return isinstance(error, _Stop | KeyboardInterrupt)

    def stop(self, *_: object) -> NoReturn:
        self.has_stopped = True
        raise _Stop(self)

    def stop_at_the_next_line(self, frame: FrameType) -> None:
        """Stop before the frame's next line, through a trace function as a debugger does."""
        if self._is_open:
            frame.f_trace = self.stop
            sys.settrace(lambda *_: None)


class _Stop(BaseException):
    """Raised to stop the script. It is no Exception, so that most handlers let it through."""

    def __del__(self) -> None:
        """Raise the stop again once a bare `except:` has dropped it."""
        self.args[0].stop_at_the_next_line(sys._getframe(1))
