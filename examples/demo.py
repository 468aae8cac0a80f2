"""Train a small denoiser through a cuDNN error, and show the guard's report.

With a GPU the error is real: cuDNN's LSTM takes at most 65,535 time steps. Without one it is injected.
"""

import contextlib

import torch
from torch import Tensor, nn

from cudnn_guard import Incident, cudnn_guard
from cudnn_guard.testing import inject


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.smooth = nn.Conv1d(1, 4, 9, padding=4)
        self.lstm = nn.LSTM(4, 8, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, signal: Tensor) -> Tensor:
        features, _ = self.lstm(self.smooth(signal[:, None]).transpose(1, 2))
        return self.head(features)[..., 0]


def main() -> None:
    torch.manual_seed(0)
    has_gpu = torch.cuda.is_available()
    device, length = ("cuda", 66_000) if has_gpu else ("cpu", 500)
    model = Denoiser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    incidents: list[Incident] = []

    @cudnn_guard(on_incident=incidents.append)
    def train_step(noisy: Tensor, clean: Tensor) -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimizer.step()
        return loss.item()

    if has_gpu:
        print(f"Training on sequences of {length:,} steps, which cuDNN really refuses.", flush=True)
    else:
        print("There is no GPU here, so the cuDNN error is an injected one.", flush=True)
    with contextlib.nullcontext() if has_gpu else inject("not_supported", layer=model.lstm):
        for step in range(31):
            clean = torch.sin(torch.arange(length, device=device) / 20 + 6 * torch.rand(2, 1, device=device))
            loss = train_step(clean + 0.3 * torch.randn_like(clean), clean)
            if step % 10 == 0:
                print(f"step {step:2}: loss {loss:.3f}", flush=True)
    for incident in incidents:
        print(f"Survived an error in {incident.layer} by {incident.remedy}; exact: {incident.exact}.")


if __name__ == "__main__":
    main()
