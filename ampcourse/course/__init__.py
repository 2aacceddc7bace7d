"""What a lesson calls: `check` judges an answer and `hint` helps towards one."""

from ampcourse.course.notebook_tools import check, hint

__all__ = ["check", "hint"]
