"""One rank of a job that saves in shards, when told to: shards.py PATTERN ORDERS.

Each line appended to the file ORDERS is `save STEP`, `begin STEP` (leaves the shard open), `append PATH` or `end`.
A PATTERN with `|` in it makes several files a save.
"""

import os
import sys
import time

pattern, orders = sys.argv[1:]
SHARD = bytes(1 << 20)
left_open = []
print("ready", flush=True)
with open(orders) as lines:
    while (line := lines.readline()) != "end\n":
        if not line:
            time.sleep(0.02)
            continue
        order, argument = line.split()
        for file in left_open:
            file.close()
        left_open.clear()
        paths = [argument] if order == "append" else pattern.format(step=argument, rank=os.environ["RANK"]).split("|")
        for path in paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if order == "save":
                with open(path, "wb") as file:
                    file.write(SHARD)
            else:
                left_open.append(open(path, "ab", buffering=0))  # noqa: SIM115
                left_open[-1].write(SHARD)
        print("done", line, end="", flush=True)
