"""A server's two entry points: guarded inference, and a health check that knows of a dead CUDA context."""

import torch
from torch import Tensor, nn

from cudnn_guard import cudnn_guard, device_is_healthy
from cudnn_guard.testing import inject

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


@cudnn_guard(exact_only=True)
@torch.inference_mode()
def predict(images: Tensor) -> list[int]:
    return model(images).argmax(1).tolist()


def health() -> int:
    """An HTTP status. Only a restart cures a dead context, and a failed check makes the orchestrator do that."""
    return 200 if device_is_healthy(timeout=5) else 503


if __name__ == "__main__":
    with inject("no_engine"):
        print("With a cuDNN error:", len(predict(torch.randn(2, 3, 8, 8))), "predictions, health", health())
    with inject("dead_context"):
        try:
            predict(torch.randn(2, 3, 8, 8))
        except RuntimeError:
            print("With a dead context: an error, health", health())
