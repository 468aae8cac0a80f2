"""Survive and understand cuDNN errors in PyTorch."""
