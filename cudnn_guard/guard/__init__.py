"""The decorator and the context manager."""

from cudnn_guard.guard.block import safe_cudnn
from cudnn_guard.guard.decorator import cudnn_guard

__all__ = ["cudnn_guard", "safe_cudnn"]
