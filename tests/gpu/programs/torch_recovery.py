"""Two workers train on NCCL, and print a digest of their model. With "kill", each dies once."""

import hashlib
import os
import signal
import sys

try:
    import torch
except ModuleNotFoundError:
    torch = None
if torch is None or not torch.cuda.is_available():
    print(f"skip: {sys.executable} has no PyTorch that can use this machine's GPUs")
    sys.exit(77)

import rankwire
import rankwire.torch

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
KILLS = {("before the backward pass", 1, 4), ("before the commit", 0, 8)}

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.cuda.set_device(DEVICE)
torch.manual_seed(0)
layers = torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.3)
model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 1)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4.0, growth_interval=3)
loader = rankwire.torch.DataLoader(torch.randn(48, 8), 4, shuffle=True)
torch.manual_seed(RANK)


def maybe_die(place, step):
    first_life = os.environ["RANKWIRE_RESTART_COUNT"] == "0"
    if sys.argv[1] == "kill" and first_life and (place, RANK, step) in KILLS:
        os.kill(os.getpid(), signal.SIGKILL)


@rankwire.torch.resilient("nccl", device_id=DEVICE)
def train(state):
    print(f"starts from step {state.step}", flush=True)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    while loader.epoch < 2:
        for batch in loader:
            optimizer.zero_grad()
            loss = parallel(batch.to(DEVICE)).square().mean()
            maybe_die("before the backward pass", state.step)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            maybe_die("before the commit", state.step)
            state.commit()


train(
    rankwire.torch.State(
        model=model, optimizer=optimizer, schedule=schedule, scaler=scaler, loader=loader
    )
)
values = [each.tolist() for each in model.state_dict().values()]
print(f"digest {hashlib.sha256(repr(values).encode()).hexdigest()}")
torch.distributed.destroy_process_group()
rankwire.shutdown()
