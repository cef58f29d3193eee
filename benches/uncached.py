"""Keeps a folder's files out of the page cache until it is killed: uncached.py FOLDER

That takes no privilege, and works in any container.
"""

import contextlib
import os
import sys
import time

PERIOD_S = 0.02

while True:
    for parent, _, names in os.walk(sys.argv[1]):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                file = os.open(f"{parent}/{name}", os.O_RDONLY)
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                os.close(file)
    time.sleep(PERIOD_S)
