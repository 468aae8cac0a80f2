"""From a rescue file back into the objects."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import fileformat, groups, serialization, shards
from cudnn_guard.rescue.fileformat import Contents
from cudnn_guard.rescue.objects import StatefulObjects, innermost, parameters_of


def load(path: Path, objects: StatefulObjects) -> Contents:
    """Load the objects and their gradients. Raises ValueError if the file is another run's."""
    contents = fileformat.read(path)
    try:
        _load(contents, objects)
    except torch.cuda.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"{path} does not fit the objects given to Rescue: {error}. If it is from another model, use another "
            "directory or remove the files."
        ) from error
    for name, parameters in objects.unowned_parameters().items():
        if lost := sorted(parameters.keys() - contents.get("parameters", {}).get(name, {}).keys()):
            log(
                "WARNING",
                f"Rescue: {path} may not resume the run exactly. It does not hold the parameters {lost} of {name!r}, "
                "which belong to none of the modules.",
            )
    return contents


def _load(contents: Contents, objects: StatefulObjects) -> None:
    named = objects.named()
    if set(named) != set(contents["objects"]):
        raise ValueError(f"it holds {sorted(contents['objects'])}, and they are {sorted(named)}")
    optimizers = objects.of_type(Optimizer)
    shard = shards.builder(parameter for _, parameter in objects.parameters())
    devices = {id(tensor): device for tensor, device in contents["devices"]}

    def on_host(state: object) -> Any:
        return serialization.decode(state, lambda tensor: tensor, shard=shard)

    def where_it_was(state: object) -> Any:
        return serialization.decode(state, lambda tensor: _move(tensor, devices.get(id(tensor), "cpu")), shard=shard)

    # Nothing is loaded until everything that can be checked has been.
    weights = {name: on_host(contents["objects"][name]) for name in objects.of_type(Module)}
    for name, state in weights.items():
        _check_module(name, named[name], state)
    # The first release wrote neither "groups" nor "parameters".
    described, unowned = contents.get("groups", {}), on_host(contents.get("parameters", {}))
    added = {name: groups.missing(item, described.get(name, []), objects) for name, item in optimizers.items()}
    for name, optimizer in optimizers.items():
        _check_optimizer(name, optimizer, [len(group) for group in added[name]], contents)
        trained = parameters_of(optimizer) + [parameter for group in added[name] for parameter, _ in group]
        for index, saved in unowned.get(name, {}).items():
            _check_parameter(f"parameter {index} of {name!r}", trained[index], saved)

    for name, state in weights.items():
        named[name].load_state_dict(state)
    for name, optimizer in optimizers.items():
        state = where_it_was(contents["objects"][name])
        groups.add(optimizer, added[name], state.get("param_groups", []))
        trained = parameters_of(optimizer)
        with torch.no_grad():
            for index, saved in unowned.get(name, {}).items():
                trained[index].copy_(saved)
        optimizer.load_state_dict(state)
        for group, settings in zip(optimizer.param_groups, where_it_was(contents["early"].get(name, [])), strict=False):
            group.update(settings)
    for name, item in named.items():
        if not isinstance(item, (Module, Optimizer)):
            item.load_state_dict(where_it_was(contents["early"].get(name, contents["objects"][name])))
    gradients = on_host(contents["gradients"])
    for name, parameter in objects.parameters():
        parameter.grad = gradients[name].to(parameter.device) if name in gradients else None


def _move(tensor: torch.Tensor, device: str) -> torch.Tensor:
    target = torch.device(device)
    present = target.type != "cuda" or target.index < torch.cuda.device_count()
    return tensor.to(target) if present else tensor


def _check_module(name: str, module: Module, saved: dict[str, Any]) -> None:
    live = module.state_dict(keep_vars=True)
    for key in [*live, *saved]:
        if (key in live) != (key in saved):
            raise ValueError(f"{name!r} has {key} {'here' if key in live else 'in the file'} only")
    for key, value in live.items():
        # Buffers may change their shape when they are loaded.
        if isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value):
            _check_parameter(f"{key} of {name!r}", value, saved[key])


def _check_parameter(subject: str, live: torch.Tensor, saved: torch.Tensor) -> None:
    here, there = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (live, saved))
    if here != there:
        raise ValueError(f"{subject} is {here} here and {there} in the file")


def _check_optimizer(name: str, optimizer: Optimizer, added: list[int], contents: Contents) -> None:
    """Raise ValueError unless the saved optimizer fits. `added` has the sizes of the groups that it will get."""
    here, there = type(innermost(optimizer)).__name__, contents["optimizers"].get(name, "no optimizer")
    if here != there:
        raise ValueError(f"{name!r} is {here} here and {there} in the file")
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved = [len(group["params"]) for group in contents["objects"][name].get("param_groups", optimizer.param_groups)]
    if sizes + added != saved:
        problem = f"the groups of {name!r} have {sizes} parameters here and {saved} in the file"
        if saved[: len(sizes)] == sizes:
            problem += (
                f". Add the groups that the run had after {contents['steps']} steps before calling restore(), which "
                "can add a group only if one of the modules owns its parameters"
            )
        raise ValueError(problem)
