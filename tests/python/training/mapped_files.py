"""Apart from the tests, so that another process imports it without torch."""

import mmap
import os
import resource


def cut_and_read(files):
    """Ends the process with SIGBUS, and leaves no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with files[0].open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    os.truncate(files[0], 0)
    return content[0]
