"""Intercepting a compiled model's operations for one pass, without having it compiled again.

Dynamo's guards include the dispatcher's keys. So interception is on only where Dynamo does not listen: inside its
graphs, and inside those of torch's layers that it has left out of them, as it does with every RNN.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine.scope import run_in_model
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.torch_private import interception

_HOMES = frozenset(f"torch.nn.modules.{kind}" for kind in ("conv", "batchnorm", "instancenorm", "rnn"))


def is_scripted(call: ModelCall) -> bool:
    """TorchScript loses the text of an error that passes an intercepted operation, so it is left alone."""
    return call.index.compiled and any(isinstance(each(), torch_private.ScriptModule) for each in call.index.modules)


def run_intercepted(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run_in_model(partial(interception.run_intercepting_graphs, run), (args, kwargs), _on_module, False)


def _on_module(module: Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(module.forward, "__module__", None) not in _HOMES or torch_private.is_compiled(module):
        return run(*args, **kwargs)
    with interception.intercepting_ops(True):
        return torch_private.call_eagerly(module, *args, **kwargs)
