"""A stand-in for a training job, for the tutorial: `python3 train.py OUTPUT_DIR` saves twelve checkpoints of 10 MB."""

import hashlib
import pickle
import random
import sys
import time
from pathlib import Path

EPOCHS = 12
WEIGHT_BYTES = 10_000_000


def main(output: Path) -> None:
    output.mkdir(exist_ok=True)
    digest = hashlib.sha256()
    for epoch in range(1, EPOCHS + 1):
        time.sleep(1)
        weights = random.Random(epoch).randbytes(WEIGHT_BYTES)
        digest.update(weights)
        with open(output / f"checkpoint_epoch{epoch}.pkl", "wb") as file:
            pickle.dump({"epoch": epoch, "state_dict": weights}, file)
        print(f"epoch {epoch}/{EPOCHS} saved", flush=True)
    print("done, digest", digest.hexdigest()[:16])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
