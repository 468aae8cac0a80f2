"""What people say around an error: when it happens, where, and what else works. Hints, never proof."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cudnn_guard.diagnosis.case import FAIR, SETUP_CAUSES, SLIGHT, WEAK, Case, Clue
from cudnn_guard.diagnosis.facts import Cause


@dataclass(frozen=True)
class Hint:
    pattern: str
    evidence: str
    weights: dict[Cause, int]
    fix: str = ""  # for the first cause


_WORKS = r"(?:works?|worked|working|passes|passed|pass|runs? fine|ran fine|(?:is|are|was) (?:fine|ok)|succeeds?)\b"
_FRAMEWORK = r"(?:(?:py)?torch|cudnn|tensorflow|tf|jax|onnxruntime|version|release|nightly)"
_SETUP_WORKS: dict[Cause, int] = dict.fromkeys(SETUP_CAUSES, -WEAK)

HINTS = (
    Hint(
        r"\b(?:after|for) (?:about |around |some |a )?(?:[\d,]{1,9}k?|few|several|many|two|three|hundreds of|thousands of)"
        r" (?:epochs|iterations|steps|batches|hours|days)|\b(?:partway|midway|halfway|mid-training)\b"
        r"|\bfirst epoch (?:\w+ )?(?:trained|ran|is fine|was fine|passes|works|finishe)",
        "The job ran for a while before it failed.",
        {"out_of_memory": SLIGHT, "bad_index": SLIGHT // 2, "hardware": SLIGHT // 2, "unknown": SLIGHT, **_SETUP_WORKS},
    ),
    Hint(
        r"\b(?:at|in|during|as|when|start|starts|begin|begins) (?:the )?(?:first )?(?:validat|evaluat)",
        "It fails in validation, where a larger batch or a missing `no_grad` often needs more memory.",
        {"out_of_memory": SLIGHT},
    ),
    Hint(
        r"\b(?:only|just|always) (?:happens |fails |occurs )?on (?:one|that|this|a single|the same) (?:\w+ )?"
        r"(?:node|gpu|card|machine|host|server)|\bon one (?:\w+ )?(?:node|of the (?:gpus|cards|nodes))"
        r"|\b(?:other|identical) (?:\w+ )?(?:nodes|gpus|cards) " + _WORKS,
        "It fails on one card or machine only.",
        {"hardware": FAIR - SLIGHT},
    ),
    Hint(
        r"\b(?:until|needs?|requires?|have to|has to) (?:\w+ ){0,4}(?:reboot|power.cycle)|\berr! "
        r"|\b(?:gpu|card) (?:disappears|vanishes|drops out|is gone)|\b(?:machine|pc|system|screen) "
        r"(?:freezes|reboots|shuts down|goes black)|\b(?:overheat|overclock|undervolt|power supply|psu\b|riser)",
        "The trouble reaches beyond the process, to the card or the machine.",
        {"hardware": FAIR},
    ),
    Hint(
        r"\b(?:randomly|at random|intermittent|sporadic|from run to run|random (?:times|points|crash|epochs|steps)"
        r"|different (?:\w+ )?(?:each|every) (?:time|run))",
        "It does not fail at the same point each time.",
        {"hardware": SLIGHT + 2, "cudnn_bug": SLIGHT // 2, **dict.fromkeys(SETUP_CAUSES, -SLIGHT)},
    ),
    Hint(
        r"\b(?:minimal|standalone|small) (?:repro|example|script)|\b(?:reproducible|reproduces)\b"
        r"|\bsame (?:script|input|shape|snippet) (?:\w+ )?(?:triggers|fails|crashes)|\b(?:lone|single|bare) conv",
        "A fixed input brings it about each time.",
        {"cudnn_bug": SLIGHT + 2, "hardware": -SLIGHT},
    ),
    Hint(
        r"\b(?:batch(?: size)?|shapes?|sizes?|channels|kernel(?: size)?|groups|stride|dilation)(?: of|=)? ?\d{1,5} "
        + _WORKS
        + r"|\bonly (?:\w+ ){0,2}(?:certain|specific|particular|some) (?:\w+ )?(?:shapes?|sizes?)|\bother (?:shapes|sizes) "
        + _WORKS,
        "It depends on the exact shape.",
        {"cudnn_bug": WEAK - 2, "size_limit": SLIGHT, "bad_index": -SLIGHT},
    ),
    Hint(
        rf"\b{_WORKS} (?:fine |well |ok )?(?:with|on|in|under) {_FRAMEWORK} ?v?\d|\bregression\b"
        rf"|\b{_FRAMEWORK} ?v?\d[\d.]{{0,9}} {_WORKS}|\b(?:began|started|since|after) (?:\w+ ){{0,3}}{_FRAMEWORK} ?v?\d",
        "Another version of the same software works.",
        {"cudnn_bug": WEAK - 2, "bad_index": -SLIGHT, "hardware": -SLIGHT},
    ),
    Hint(
        rf"\b(?:fp32|float32|full precision|channels.first|nchw|benchmark ?= ?(?:false|true)|deterministic ?= ?true) "
        rf"(?:\w+ )?(?:{_WORKS}|fixes|avoids)|\bonly (?:\w+ ){{0,2}}(?:fp16|float16|half|amp|autocast|channels.last|benchmark)",
        "It depends on the precision, layout or algorithm, each of which selects other kernels.",
        {"cudnn_bug": WEAK},
    ),
    Hint(
        r"\b(?:own|custom|new|different) (?:data|labels|vocab|tokenizer|classes)|\b(?:num_classes|n_classes|vocab_size)\b"
        r"|\b(?:added|new) (?:special )?tokens|\bnumber of classes",
        "The data or the labels are new, and may not fit the model's tables.",
        {"bad_index": SLIGHT + 2},
    ),
    Hint(
        r"\b(?:memory|vram) (?:\w+ ){0,2}(?:full|exhausted|maxed|fills up|at the limit)\b|\b(?:another|other|second) "
        r"(?:\w+ )?(?:process|job|program|notebook|model|user)\w* (?:\w+ ){0,3}(?:gpu|card)|\bshared gpu\b(?! memory)"
        r"|\ballow_growth\b.{0,40}(?:fix|solve|help|work)",
        "The report says that the GPU's memory is full or shared.",
        {"out_of_memory": FAIR - SLIGHT},
    ),
    Hint(
        r"\b(?:plenty of|lots of|enough) (?:free )?(?:gpu )?(?:memory|vram)(?<!not enough memory)\b(?! for)"
        r"|\b(?:memory|vram) is (?:not full|mostly free|nearly empty)",
        "",
        {"out_of_memory": -WEAK},
    ),
    Hint(
        r"\bld_library_path\b.{0,200}(?:cuda|cudnn)|\bsystem(?:-wide|'s)? (?:cuda|cudnn)|\b(?:two|several|multiple) "
        r"(?:\w+ ){0,2}(?:cudnn|cuda) (?:versions|install|copies)|\bmodule load (?:cuda|cudnn)",
        "Another installation of CUDA or cuDNN is within the loader's reach.",
        {"library_conflict": WEAK},
    ),
    Hint(
        r"\bimport(?:ing|ed|s)? (?:\w+ ){0,2}(?:tensorflow|jax|torch|paddle|onnxruntime) (?:first|before|after)\b"
        r"|\bimport order|\bafter installing (?:tensorflow|jax|torch|paddle|onnxruntime)",
        "It depends on another framework, which brings a cuDNN of its own.",
        {"library_conflict": FAIR - SLIGHT},
    ),
    Hint(
        r"\b(?:os\.fork|forked|forks|forking|popen_fork|gunicorn|uwsgi|celery)\b",
        "The program forks, and CUDA does not work in a child forked after its first use.",
        {"usage_error": WEAK},
        "Start CUDA only after the fork, or start the workers with `spawn`.",
    ),
    Hint(
        r"\b(?:empty|zero.sized?|zero.length) (?:batch|tensor|input|sequence)|\bbatch(?: size)?(?: of| is|=)? ?0\b"
        r"|\b(?:float64|doubletensor|double precision|uint8|longtensor) input|\binput (?:is|was) (?:float64|a double)",
        "The input is empty, or of a type that the layer may not take.",
        {"usage_error": WEAK},
    ),
    Hint(
        r"\b(?:after|since) (?:\w+ ){0,2}(?:suspend|resum\w+ from|hibernat|driver (?:update|upgrade))",
        "It began with a suspend or a change of driver.",
        {"driver_mismatch": WEAK},
        "Reboot, or reload the driver with `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`.",
    ),
)


def clues(case: Case) -> Iterator[Clue]:
    if case.live or case.symptom is None:  # an exception's message has no narrative
        return
    for hint in HINTS:
        if case.matches(hint.pattern):
            for place, (cause, weight) in enumerate(hint.weights.items()):
                yield Clue(cause, weight, "" if cause == "unknown" else hint.evidence, "" if place else hint.fix)
    if case.windows and case.family == "launch_failure":
        yield Clue(
            "hardware",
            SLIGHT,
            "Windows resets a display GPU whose kernel runs for more than two seconds.",
            "Raise `TdrDelay` in the registry and reboot. If that does not help, check the card's power and cooling.",
        )
