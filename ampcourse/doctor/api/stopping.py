"""Stop a script from inside one of its calls, whatever its own handlers catch."""

import sys
from types import FrameType
from typing import Any, NoReturn, Self


class Stopper:
    """`stop` ends the `with` block. The script's `finally` blocks run on the way out."""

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
        """Python calls a frame's trace function before each line, as it does for a debugger."""
        if self._is_open:
            frame.f_trace = self.stop
            sys.settrace(lambda *_: None)


class _Stop(BaseException):
    """Not an Exception, so that most handlers let it through."""

    def __del__(self) -> None:
        """A bare `except:` drops it when its block ends, and then it is raised again."""
        self.args[0].stop_at_the_next_line(sys._getframe(1))
