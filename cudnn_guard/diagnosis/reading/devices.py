"""Find the GPUs in a text, with their memory and the driver's Xid codes."""

from __future__ import annotations

import re
from dataclasses import replace

from cudnn_guard.diagnosis.facts import Gpu
from cudnn_guard.diagnosis.tables.gpus import GENERATIONS, MODEL_PATTERN, Capability, capability_of
from cudnn_guard.diagnosis.text import first, pattern

LANDMARKS = ("geforce", "tesla", "quadro", "nvidia", "capability", "nvrm: xid", "bytes free")

_MOST_GPUS = 8
# "3090" alone is a GPU only among words that make it one: it may as well be a step or a line number.
_BARE_MODEL = (
    r"\b(?:(?:gpus?|cards?|geforce|nvidia)(?: is| model)?[ :=]{1,3}(?:an? )?|(?:on|with|using|have|use) (?:an?|my|two|four|\d) "
    r"|\d ?[x*] ?)((?:10|16|[2-5]0)[5-9]0)(?:s|ti)?\b(?![.,]\d| ?(?:x|\*|p\b|[gm]i?b))|\b((?:10|16|[2-5]0)[5-9]0) ?(?:ti|super|gpu|card)\b"
)
_CAPABILITY = r"(?:(?<!minimum )(?<!required )(?<!min )(?:compute|cuda)[ _]?capability(?: of| is)?[ :=(]{1,3}|, capability )(?:sm_)?(\d{1,2})(?:\.|, )?(\d)\b(?!\)? (?:or|and) (?:higher|later|above))"
_SM = r"(?<!capabilities )(?<![\d,'] )(?<![\w'])sm_?(\d{1,2})(\d)\b(?!,? '?sm_)"
_AMOUNT = r"(?<![\d.,])(\d[\d.,]{0,14} ?(?:[kmg]i?b|bytes))"
_UNITS = {"b": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def read_gpus(text: str) -> tuple[Gpu, ...]:
    gpus = _models(text)
    return tuple(
        replace(gpu, **memory) for gpu in gpus or [Gpu()] for memory in _memory(text) or [{}] if gpus or memory
    )


def read_xids(text: str) -> tuple[int, ...]:
    codes = pattern(r"\bxid(?: \(pci:[\w:.]{1,20}\):| error| code)?:? (\d{1,3})\b").findall(text)
    return tuple(dict.fromkeys(map(int, codes)))


def _models(text: str) -> list[Gpu]:
    names = [match[1] for match in pattern(MODEL_PATTERN).finditer(text)]
    for match in pattern(_BARE_MODEL).finditer(text):
        number = match[1] or match[2]
        names.append(f"{'gtx' if number < '2' else 'rtx'} {number}")
    models: dict[Capability | None, str] = {}
    for name in names:
        models.setdefault(
            capability_of(name), name.upper().replace("TI", "Ti") if name.endswith("ti") else name.upper()
        )
    if stated := pattern(_CAPABILITY).search(text) or (not models and pattern(_SM).search(text)):
        capability = int(stated[1]), int(stated[2])
        return [Gpu(models.get(capability), capability=capability)]
    if not models and (generation := first(text, rf"\b({'|'.join(GENERATIONS)})\b(?![ _-]?voc|[/_])")):
        return [Gpu(f"{generation.capitalize()} GPU", capability=GENERATIONS[generation])]
    # A tool lists the cards of one machine. In prose, the later ones are mostly other people's.
    listed = "gpu 1: " in text or "persistence-m" in text
    return [Gpu(name, capability=key) for key, name in models.items() if key][: _MOST_GPUS if listed else 1]


def _memory(text: str) -> list[dict[str, int | None]]:
    """From the best source there is: torch's own message, XLA's, TensorFlow's start-up, `nvidia-smi`, or prose."""
    if total := _size(text, rf"total capac\w+ of {_AMOUNT}", rf"{_AMOUNT} total capacity"):
        live = _size(text, rf"{_AMOUNT} (?:is allocated by pytorch|already allocated)")
        unused = _size(text, rf"{_AMOUNT} (?:is reserved by pytorch but|cached\))")
        reserved = _size(text, rf"{_AMOUNT} reserved in total")
        return [
            {
                "memory_total": total,
                "memory_free": _size(text, rf"of which {_AMOUNT} is free", rf"; {_AMOUNT} free"),
                "memory_allocated": live,
                "memory_reserved": reserved if live is None or unused is None else live + unused,
            }
        ]
    if total := _size(text, rf"bytes free, {_AMOUNT} total"):
        return [{"memory_total": total, "memory_free": _size(text, rf"memory usage: {_AMOUNT} free")}]
    if total := _size(text, rf"total ?memory: {_AMOUNT}(?= free ?memory)"):
        return [{"memory_total": total, "memory_free": _size(text, rf"free ?memory: {_AMOUNT}")}]
    if rows := pattern(r"\b(\d{1,6}) ?mib / (\d{3,6}) ?mib").findall(text)[:_MOST_GPUS]:
        return [
            {"memory_total": int(size) << 20, "memory_free": max(0, int(size) - int(used)) << 20} for used, size in rows
        ]
    size = r"\b(\d{1,3} ?g)i?b?\b"
    total = _size(
        text,
        rf"{size}(?: of)? (?:vram|gpu|card|video)",
        rf"(?:gpu|card|vram|\d0[5-9]0(?: ?ti)?)(?: has| with|:)? \(?{size}",
    )
    return [{"memory_total": total}] if total else []


def _size(text: str, *expressions: str) -> int | None:
    match = re.match(r"(\d[\d,]*(?:\.\d+)?) ?([bkmg])", first(text, *expressions) or "")
    return int(float(match[1].replace(",", "")) * _UNITS[match[2]]) if match else None
