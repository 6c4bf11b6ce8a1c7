"""Moves a file that has no name, and so is known only to the process that is writing it."""

import os
import tempfile
from collections.abc import Callable

from elbowroom.fileops.copying import Progress, copy_file
from elbowroom.fileops.lease import InUse, users_of
from elbowroom.fileops.swap import SPARE_PREFIX


def move_nameless(
    writer: int, fd: int, expected: os.stat_result, folder: str, switch: Callable[[str], bool], progress: Progress
) -> None:
    """Has the frozen process `writer` go on in a copy in `folder`. Raises InUse or OSError with the file as it was.

    The copy has no name either, so it goes when the job closes it, whoever is killed and whenever.
    """
    link = f"/proc/{writer}/fd/{fd}"
    with open(link, "rb", buffering=0) as source, tempfile.TemporaryFile(dir=folder, prefix=SPARE_PREFIX) as copy:
        if not os.path.samestat(os.fstat(source.fileno()), expected):
            raise InUse("it was replaced meanwhile")
        copy_file(source.fileno(), copy.fileno(), progress)
        os.fchmod(copy.fileno(), 0o600)  # the writer opens it anew, whatever mode it had given the file
        if users_of(os.readlink(link), expected, besides=[writer]):
            raise InUse("another process has it open")
        if not switch(f"/proc/{os.readlink('/proc/self')}/fd/{copy.fileno()}"):
            raise InUse("the job could not switch to the copy")
