"""Log-probabilities of chosen tokens, and of the likeliest ones."""

import torch
from torch import Tensor

from oarlock.messages.requests import Logprobs
from oarlock.runner.transfer import download

FLOOR = -9999.0  # JSON has no infinity


class Scores:
    """Starts the work on the device. `read` it after the step has been waited for."""

    def __init__(self, logits: Tensor, tokens: Tensor, num_top: int) -> None:
        logprobs = torch.log_softmax(logits, dim=1).nan_to_num_(FLOOR, FLOOR, FLOOR)
        chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
        ranks = (logprobs > chosen).sum(dim=1, dtype=torch.int32) + 1
        top = logprobs.topk(num_top, dim=1)
        self._columns = [download(column) for column in (chosen[:, 0], ranks, top.indices, top.values)]

    def read(self) -> list[Logprobs]:
        return [Logprobs(*row) for row in zip(*(column.tolist() for column in self._columns), strict=True)]
