"""Python runs this in each process that a test starts, since conftest.py puts it on the path.

Without it, such a process spends seconds on searching the objects of torch for garbage: many times
while it imports them, and again when it exits. Young garbage is still collected.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 10**6)
atexit.register(gc.freeze)
