"""Count skipped steps without asking the device after each one."""

from typing import Self

import torch

_MOST_UNREAD = 1000


class Skips:
    """Counts skipped steps without waiting for the device. `read` brings the counts up to date."""

    def __init__(self, in_a_row: int = 0) -> None:
        self.in_a_row, self.total, self.latest = in_a_row, 0, False
        self._unread: list[torch.Tensor] = []

    def note(self, was_skipped: bool | torch.Tensor) -> None:
        if isinstance(was_skipped, torch.Tensor):
            self._unread.append(was_skipped)
            return
        self.read()
        self.in_a_row = self.in_a_row + 1 if was_skipped else 0
        self.total, self.latest = self.total + was_skipped, was_skipped

    def read(self) -> Self:
        unread, self._unread = self._unread, []
        for flag in torch.stack(unread).tolist() if unread else ():
            self.note(bool(flag))
        return self

    def have_reached(self, limit: int) -> bool:
        """Whether `limit` steps in a row were skipped.

        It waits for the device only if the unread steps could reach the limit, or too many are
        unread.
        """
        if self.in_a_row + len(self._unread) >= limit or len(self._unread) >= _MOST_UNREAD:
            self.read()
        return self.in_a_row >= limit
