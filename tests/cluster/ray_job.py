"""A Ray Train job and Ray Core tasks, guarded by one line: ray_job.py DISK STORAGE TEMP."""

import os
import sys

import ray
import ray.train
from ray.train.torch import TorchTrainer

disk, storage, temp = sys.argv[1:]
ray.init(
    runtime_env={"py_executable": "elbowroom run -- python"},
    address="local",
    num_cpus=3,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
    _temp_dir=temp,
)


@ray.remote(max_retries=0)
def write(name, size_bytes):
    with open(os.path.join(disk, name), "wb") as file:
        file.write(bytes(size_bytes))
    return size_bytes


def train():
    import torch

    if ray.train.get_context().get_world_rank() == 1:
        torch.save(torch.zeros(500_000), os.path.join(disk, "model.pt"))
    torch.distributed.barrier()


scaling, where = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=storage)
TorchTrainer(train, scaling_config=scaling, run_config=where).fit()
print("trained", flush=True)
print("wrote", ray.get(write.remote("small", 1000)), flush=True)
sys.stdin.read()  # until the test has looked at the run without a failure in it
ray.get(write.remote("large", 20_000_000))
