"""The `elbowroom` command, with RAM taken to be full every MOVE_EVERY_MS milliseconds: all that can be moved then
is."""

import os
import select
import sys

from elbowroom.cli import main
from elbowroom.supervisor.mover import brake, moves

PERIOD_S = int(os.environ.get("MOVE_EVERY_MS", "20")) / 1000
wait_for_shortage = brake.Brake.wait


def wait_for_the_period(self):
    if select.select([self._watch.wake_fd], [], [], PERIOD_S)[0]:
        return None
    self.gauges[0].line_bytes = self.gauges[0].raised_line_bytes = 0
    return wait_for_shortage(self)


assert moves.window_bytes and moves._MOST_TIMEOUT_S and moves._danger_bytes
brake.Brake.wait = wait_for_the_period
moves.window_bytes = lambda limit_bytes: 2 << 20
moves._MOST_TIMEOUT_S = 0.4
moves._danger_bytes = lambda gauge: 0
sys.exit(main(sys.argv[1:]))
