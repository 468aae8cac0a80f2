"""A training loop with no step function, inside `with safe_cudnn():`, on a GPU that is too small for its batch.

The lack of memory is injected, so that this runs anywhere. The weights end as those of an undisturbed run.
"""

import contextlib

import torch
from torch import Tensor, nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject


def train(short_of_memory: bool) -> Tensor:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    fault = inject("out_of_memory", layer=model[1], max_batch=12) if short_of_memory else contextlib.nullcontext()
    with fault, safe_cudnn() as guard:
        for _ in range(5):
            images, labels = torch.randn(32, 3, 8, 8), torch.randint(4, (32,))
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    for incident in guard.incidents:
        print(incident.action)
    return nn.utils.parameters_to_vector(model.parameters())


if __name__ == "__main__":
    print("Same weights:", torch.allclose(train(short_of_memory=True), train(short_of_memory=False), atol=1e-5))
