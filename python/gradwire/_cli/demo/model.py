"""A word-level LSTM language model: whole, and split between a trainer and a parameter server."""

from __future__ import annotations

import copy

from torch import Tensor, nn

from gradwire import autograd, rpc
from gradwire.optim import DistributedOptimizer

State = tuple[Tensor, Tensor]


class LanguageModel(nn.Module):
    """The model in one process. Maps words [steps, batch] to scores [steps, batch, vocabulary]."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.lstm = nn.LSTM(width, width)
        self.decoder = nn.Linear(width, vocabulary_size)

    def forward(self, words: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        vectors = self.embedding(words)
        outputs, next_state = self.lstm(vectors, state)
        return self.decoder(outputs), next_state


class SplitLanguageModel(nn.Module):
    """A copy of `whole` with its embedding and decoder on the worker `server`."""

    def __init__(self, whole: LanguageModel, server: str) -> None:
        super().__init__()
        self.embedding = rpc.remote(server, copy.deepcopy, args=(whole.embedding,))
        self.lstm = copy.deepcopy(whole.lstm)
        self.decoder = rpc.remote(server, copy.deepcopy, args=(whole.decoder,))

    def forward(self, words: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        vectors = self.embedding.rpc_sync().forward(words)
        outputs, next_state = self.lstm(vectors, state)
        return self.decoder.rpc_sync().forward(outputs), next_state

    def parameter_rrefs(self) -> list[rpc.RRef[nn.Parameter]]:
        """References to all parameters, in the order of `LanguageModel.parameters()`."""
        return [
            *rpc.rpc_sync(self.embedding.owner(), owned_parameters, args=(self.embedding,)),
            *(rpc.RRef(parameter) for parameter in self.lstm.parameters()),
            *rpc.rpc_sync(self.decoder.owner(), owned_parameters, args=(self.decoder,)),
        ]


def owned_parameters(module: rpc.RRef[nn.Module]) -> list[rpc.RRef[nn.Parameter]]:
    """Runs on the owner of `module`."""
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def word_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy per word."""
    return nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def train_step(
    model: SplitLanguageModel, optimizer: DistributedOptimizer, words: Tensor, targets: Tensor
) -> float:
    """Learns from one batch and returns its loss."""
    with autograd.context() as context_id:
        scores, _ = model(words)  # Crosses to the server twice.
        loss = word_loss(scores, targets)
        autograd.backward(context_id, [loss])  # Reaches the parameters of both processes.
        optimizer.step(context_id)  # Updates each parameter on its owner.
    return loss.item()
