"""Rank 0 holds a classifier of handwritten digits, and the other ranks train it.

pip install torch scikit-learn
rankwire run -n 4 -- python parameter_server.py
"""

import os
import sys
import threading

import torch
from sklearn.datasets import load_digits  # type: ignore[import-not-found]

import rankwire.torch.rpc as rpc  # was: import torch.distributed.rpc as rpc

STEPS, BATCH, REQUIRED_ACCURACY = 300, 32, 0.93

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


class Server:
    """Takes a step whenever every trainer has sent its gradients."""

    def __init__(self, trainers: int) -> None:
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.trainers = trainers
        self.lock = threading.Lock()
        self.received: dict[int, list[torch.Tensor]] = {}
        self.stepped = torch.futures.Future()

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: values.clone() for name, values in self.model.state_dict().items()}

    @rpc.functions.async_execution
    def update(self, trainer: int, gradients: list[torch.Tensor]) -> torch.futures.Future:
        """Replies with the next weights. A trainer that waits for the others holds no thread."""
        with self.lock:
            stepped = self.stepped
            self.received[trainer] = gradients
            if len(self.received) == self.trainers:
                rows = [self.received.pop(each) for each in range(self.trainers)]
                for parameter, *parts in zip(self.model.parameters(), *rows, strict=True):
                    parameter.grad = torch.stack(parts).mean(dim=0)
                self.optimizer.step()
                self.stepped = torch.futures.Future()
                stepped.set_result(self.weights())
        return stepped


def train(server: rpc.RRef[Server], trainer: int, trainers: int) -> float:
    """Trains on this trainer's share of the data, and returns its last loss."""
    x, y = images[~held_out][trainer::trainers], labels[~held_out][trainer::trainers]
    model = make_model()
    model.load_state_dict(server.rpc_sync().weights())
    for _ in range(STEPS):
        batch = torch.randint(len(y), (BATCH,))
        loss = torch.nn.functional.cross_entropy(model(x[batch]), y[batch])
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        model.load_state_dict(server.rpc_sync().update(trainer, gradients))
    return float(loss.item())


def serve(trainers: int) -> float:
    """Has the trainers train, and returns the accuracy on images that none of them has seen."""
    server = rpc.RRef(Server(trainers))
    runs = [
        rpc.rpc_async(f"trainer{each}", train, args=(server, each, trainers), timeout=0)
        for each in range(trainers)
    ]
    print("last losses:", *(f"{loss:.3f}" for loss in torch.futures.wait_all(runs)))
    guesses = server.local_value().model(images[held_out]).argmax(dim=1)
    return float((guesses == labels[held_out]).float().mean())


if __name__ == "__main__":
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if world_size < 2:
        sys.exit("it needs a trainer: rankwire run -n 4 -- python parameter_server.py")
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    rpc.init_rpc(f"trainer{rank - 1}" if rank else "server", rank=rank, world_size=world_size)
    accuracy = serve(world_size - 1) if rank == 0 else None
    rpc.shutdown()  # The trainers serve in here until rank 0 has finished.
    if accuracy is not None:
        print(f"accuracy on {int(held_out.sum())} held-out images: {accuracy:.3f}")
        if accuracy < REQUIRED_ACCURACY:
            sys.exit(f"that is below {REQUIRED_ACCURACY}")
