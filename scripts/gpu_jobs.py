"""The jobs of scripts/gpu_check.py and benchmarks/gpu.py: python gpu_jobs.py NAME [JSON of its arguments]

They know nothing of elbowroom. Lines that begin with @ are for the process that started them, which plays the
neighbour on the card.
"""

import contextlib
import hashlib
import importlib
import json
import os
import sys
import tempfile
import threading
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

MIB = 1 << 20
WIDTH, VOCABULARY = 1024, 32000
TROUBLE_STEP = 10


def ask(*words):
    print("\n@" + " ".join(map(str, words)), flush=True)
    sys.stdin.readline()


def crowd(free_bytes):
    """Has the neighbour take all of the card that is free, but for this much."""
    torch.cuda.synchronize()
    ask("crowd", int(free_bytes))


def squeeze(share):
    """Leaves the job less than its steps have taken so far."""
    needed_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    crowd(needed_bytes * (1 - share) - torch.cuda.memory_reserved())


def digest(*tensors):
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy())
    return hashed.hexdigest()[:12]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.mix(x).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self, depth, recomputes=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.recomputes = recomputes

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def new_tokens(length=1024, batch=8):
    return torch.randint(VOCABULARY, (batch, length + 1), device="cuda")


def train(steps=16, depth=8, long=1.0, short=0.0, leaves_at=None, leak_mib=0, way="", between=None):
    """From TROUBLE_STEP on the card is full. That step is `long` times as long, or every step is `short` of a share."""
    with torch.device("cuda"):
        model = forward = Transformer(depth, recomputes=way == "checkpointing")
    if way == "ddp":
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        forward = nn.parallel.DistributedDataParallel(model)
    if way == "compile":
        for layer in model.layers:
            layer.compile()
    if way == "cudnn-attention":
        torch.use_deterministic_algorithms(False)
    if way == "never-fits":
        crowd(1024 * MIB)
    if way == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    saving = (lambda: torch.autograd.graph.save_on_cpu(True)) if way == "save_on_cpu" else contextlib.nullcontext
    seconds, losses, kept = [], [], []
    for step in range(steps):
        if step == TROUBLE_STEP:
            squeeze(short) if short else crowd(300 * MIB)
        if step == leaves_at:
            ask("leave")
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16), saving():
            loss = forward(new_tokens(int(1024 * long) if step == TROUBLE_STEP else 1024))
        if between:
            between(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if leak_mib:
            kept.append(torch.full((leak_mib * MIB // 4,), step, dtype=torch.int32, device="cuda"))
        seconds.append(time.perf_counter() - began)
    ask("leave")
    assert all(bool((tensor == step).all()) for step, tensor in enumerate(kept))
    return {"digest": digest(torch.tensor(losses), *model.layers[0].parameters()), "seconds": seconds}


def threads():
    """Another thread keeps adding to a tensor that was made on the host, while that is brought back."""
    counts, added, stop = [], [0], threading.Event()

    def add():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                counts[0] += 1
                added[0] += 1
                torch.cuda.current_stream().synchronize()

    thread = threading.Thread(target=add)

    def between(step):
        if step == TROUBLE_STEP:
            counts.append(torch.zeros(128 * MIB, dtype=torch.int32, device="cuda"))
            torch.cuda.synchronize()
            thread.start()
        elif step == TROUBLE_STEP + 1:
            ask("leave")

    result = train(long=1.5, between=between)
    stop.set()
    thread.join()
    assert added[0] and bool((counts[0] == added[0]).all()), "additions were lost"
    return result


def pinned(cold_mib):
    """Fills the job's RAM with cold data, while the card writes to two kinds of pinned memory."""
    registered = torch.zeros(16 * MIB, dtype=torch.int32)
    torch.cuda.init()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(registered.data_ptr(), registered.nbytes, 0))
    buffers, cold = [registered, torch.zeros_like(registered).pin_memory()], []

    def between(step):
        cold.append(torch.full((cold_mib * MIB // 4,), step, dtype=torch.int32))
        for buffer in buffers:
            buffer.copy_(torch.full_like(buffer, step, device="cuda"), non_blocking=True)
            torch.cuda.synchronize()
            assert bool((buffer == step).all()), "the card's copy was lost"

    result = train(steps=24, long=1.5, between=between)
    assert all(int(tensor.min()) == int(tensor.max()) == step for step, tensor in enumerate(cold))
    return result


def inference():
    with torch.device("cuda"):
        model = Transformer(4)
    seconds = []

    def serve(length):
        torch.manual_seed(length)
        began = time.perf_counter()
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
            loss = model(new_tokens(length)).cpu()
        seconds.append(time.perf_counter() - began)
        return loss

    while sum(seconds[1:]) < 3:
        serve(1024)
    crowd(300 * MIB)
    losses, first = [serve(2048)], len(seconds)
    while sum(seconds[first:]) < 2:
        losses[1:] = [serve(1024)]
    return {"digest": digest(*losses), "seconds": seconds[first - 11 : first] + seconds[-5:]}


def convolutions(benchmark=False, is_short_before=False):
    torch.backends.cudnn.benchmark = benchmark
    widths = [3, 64, 64, 128, 128, 256, 256]
    layers = [
        layer
        for number, (before, after) in enumerate(zip(widths, widths[1:], strict=False))  # noqa: RUF007
        for layer in (nn.Conv2d(before, after, 3, 1 + number % 2, 1), nn.BatchNorm2d(after), nn.ReLU())
    ]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    seconds = []
    for step in range(16):
        if step == TROUBLE_STEP:
            crowd(300 * MIB)
        if step == TROUBLE_STEP and is_short_before:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                torch.empty(torch.cuda.memory_reserved() + 400 * MIB, dtype=torch.uint8, device="cuda")
        side, began = 320 if step == TROUBLE_STEP else 224, time.perf_counter()
        model(torch.randn(64, 3, side, side, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return {"digest": digest(*model.parameters()), "seconds": seconds}


def graphs():
    """A graph from before the shortage is replayed throughout. A capture that does not fit has to fail."""
    total, graph, refused = torch.zeros(MIB, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        total += torch.ones_like(total)

    def between(step):
        graph.replay()
        if step == TROUBLE_STEP + 3:
            size_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
            try:
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    total.add_(0)
                    torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
            except torch.cuda.OutOfMemoryError:
                refused.append(step)

    result = train(long=1.5, between=between)
    assert refused and bool((total == 16).all())
    return result


def trainer():
    """An evaluation with `compute_metrics` keeps all its logits on the card."""
    import transformers

    class Crowd(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == TROUBLE_STEP - 1:
                crowd(300 * MIB)
            control.should_evaluate = state.global_step == TROUBLE_STEP

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=256, n_head=4))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50000, (128, 256))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=14, report_to=[], disable_tqdm=True, save_strategy="no"
        )
        sums = []
        transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            eval_dataset=rows[:40],
            compute_metrics=lambda result: sums.append(result.predictions[..., :100].sum()) or {},
            callbacks=[Crowd()],
        ).train()
    return {"digest": digest(torch.tensor(sums), *model.parameters())}


def _wide_step(model, rows):
    return model(torch.ones(rows, 1024, 1024, device="cuda")).square().mean()


def accelerate_finder():
    """Its batches get longer late, so that the error comes after steady steps."""
    from accelerate.utils import find_executable_batch_size

    model = nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    crowd(2048 * MIB)

    @find_executable_batch_size(starting_batch_size=64)
    def fit(batch_size):
        for step in range(12):
            _wide_step(model, batch_size * (3 if step == TROUBLE_STEP else 1)).backward()
            optimizer.step()
        return batch_size

    return {"digest": f"batch size {fit()}"}


def lightning_finder():
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.batch_size = nn.Linear(1024, 1024), 2

        def training_step(self, batch, index):
            return _wide_step(self.layer, len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(100_000), self.batch_size)

    torch.zeros(1, device="cuda")
    crowd(2048 * MIB)
    with tempfile.TemporaryDirectory() as folder:
        fitter = lightning.Trainer(devices=1, default_root_dir=folder, logger=False, enable_progress_bar=False)
        return {"digest": f"batch size {Tuner(fitter).scale_batch_size(Module(), steps_per_trial=8)}"}


_IMPORTS = {"trainer": "transformers.trainer", "lightning_finder": "lightning", "accelerate_finder": "accelerate"}

if __name__ == "__main__":
    name, arguments = sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {}
    importlib.import_module(_IMPORTS.get(name, "torch._dynamo"))
    torch.use_deterministic_algorithms(True)
    if hasattr(torch.utils, "deterministic"):  # since 2.2
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    ask("ready")  # imports overlap, and the card is used in turn
    ask("result", json.dumps(globals()[name](**arguments)))
