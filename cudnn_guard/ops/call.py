"""One call of an operation, with its arguments by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor


@dataclass(slots=True)
class Call:
    """A function and its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the leading positional parameters
    name: str = ""  # of the ATen overload, where the dispatcher has made the call

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def __getitem__(self, name: str) -> Any:
        """None for an argument that was left out."""
        if name in self.names and (index := self.names.index(name)) < len(self.args):
            return self.args[index]
        return self.kwargs.get(name)

    def but(self, /, **changes: Any) -> Call:
        positional = self.names[: len(self.args)]
        args = list(self.args)
        for index, name in enumerate(positional):
            args[index] = changes.get(name, args[index])
        keywords = {name: value for name, value in changes.items() if name not in positional}
        return replace(self, args=tuple(args), kwargs={**self.kwargs, **keywords})

    def through(self, run: Callable[[Call], Any]) -> Call:
        """The same call, made by `run`. So are those that `but` derives from it."""
        return replace(self, function=lambda *args, **kwargs: run(Call(self.function, args, kwargs, self.names)))

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for value in (*self.args, *self.kwargs.values()):
            found += [v for v in (value if isinstance(value, (list, tuple)) else (value,)) if isinstance(v, Tensor)]
        return found
