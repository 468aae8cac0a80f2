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
_SIZE = r"\b(?:batch(?:[ _]size)?|shapes?|sizes?|channels|kernel(?: size)?|groups|stride|dilation|length)(?: of| ?=)? ?\d{1,5}"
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
        "Validate with a smaller batch and without gradients, and cap the length of its inputs. Save a checkpoint "
        "before each validation, and run one at the start, so that a failure costs no training.",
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
        r"\b(?:minimal|standalone|small|simple) (?:\w+ )?(?:repro|example|script|snippet)|\b(?:reproducible|reproduces|repro)\b"
        r"|\bcan reproduce|\bsame (?:script|input|shape|snippet) (?:\w+ )?(?:triggers|fails|crashes)"
        r"|\b(?:lone|single|bare|plain) (?:nn\.)?(?:conv|lstm|gru|layer)|\b(?:on|across) (?:two|three|several|both|\d) "
        r"(?:\w+ )?(?:computers|machines|servers|nodes)",
        "A fixed input brings it about each time.",
        {"cudnn_bug": SLIGHT + 2, "hardware": -SLIGHT},
    ),
    Hint(
        r"\b(?:torch|random|tf)\.(?:randn?|normal|uniform)\(|\b(?:random|dummy|synthetic) (?:inputs?|tensors?|data)",
        "It fails on made-up data, which has no labels that could be wrong.",
        {"cudnn_bug": SLIGHT, "bad_index": -SLIGHT},
    ),
    Hint(
        rf"\b(?:{_WORKS}|ok|fine|runs \w+|no error) (?:\w+ )?(?:on|with|in|using) (?:the )?cpu"
        r"|\bcpu (?:mode )?" + _WORKS,
        "",  # the CPU checks every index and argument
        {"bad_index": -WEAK, "usage_error": -SLIGHT},
    ),
    Hint(
        rf"{_SIZE} {_WORKS}|{_WORKS} (?:\w+ )?(?:on|with|for|at) {_SIZE}|\b\d{{1,5}} (?:channels|groups|heads) {_WORKS}"
        r"|\b(?:certain|specific|particular) (?:\w+ )?(?:shapes?|sizes?|batch ?sizes?)|\bother (?:\w+ )?(?:shapes|sizes) "
        + _WORKS,
        "It depends on the exact shape.",
        {"cudnn_bug": WEAK - 2, "size_limit": SLIGHT, "bad_index": -SLIGHT},
    ),
    Hint(
        rf"\b(?:{_WORKS}|fine|ok|goes away|fixed) (?:fine |well |ok )?(?:with|on|in|under) (?:{_FRAMEWORK} ?v?\d|v?\d+\.\d)"
        rf"|\bregression\b(?! model| task| loss| head)|\b(?:{_FRAMEWORK} ?v?|v?\d+\.)\d[\w.+]{{0,12}} (?:and it |also |still )*{_WORKS}"
        rf"|\b(?:began|started|since|after|only (?:with|in|on)) (?:\w+ ){{0,3}}{_FRAMEWORK} ?v?\d"
        rf"|\b(?:older|earlier|previous|newer) (?:\w+ )?{_FRAMEWORK}s? {_WORKS}",
        "Another version of the same software works.",
        {"cudnn_bug": WEAK, "bad_index": -SLIGHT, "hardware": -SLIGHT, "usage_error": -SLIGHT},
    ),
    Hint(
        r"\b(?:fp32|float32|fp16|bf16|full precision|channels.first|nchw|(?:benchmark|deterministic) ?= ?(?:false|true)"
        rf"|(?:math|flash|efficient|other) (?:attention|backends?)) (?:\w+ )?(?:{_WORKS}|fixes|avoids)"
        r"|\bonly (?:\w+ ){0,2}(?:fp16|float16|bf16|half|amp|autocast|channels.last|benchmark|deterministic)"
        rf"|{_WORKS} (?:\w+ )?(?:with|in|without) (?:fp32|float32|amp|autocast|benchmark|channels.last)",
        "It depends on the precision, layout or algorithm, each of which selects other kernels.",
        {"cudnn_bug": WEAK},
    ),
    Hint(
        r"\b(?:channels.last|depthwise|dilated|grouped conv|conv_?transpose|transposed conv)",
        "It involves a less common layout or kind of convolution, where more of cuDNN's bugs are found.",
        {"cudnn_bug": SLIGHT},
    ),
    Hint(
        r"\b(?:very )?(?:large|huge|big|long|high.res\w*|4k|8k) (?:input|image|video|volume|batch|tensor|sequence|audio)",
        "The input is large.",
        {"out_of_memory": SLIGHT, "size_limit": SLIGHT},
    ),
    Hint(
        r"\b(?:own|custom|new|different) (?:data|labels|vocab|tokenizer|classes)|\b(?:num_classes|vocab_size)\b"
        r"|\b(?:added|new) (?:special )?tokens|\bnumber of classes|\b(?:class|token|label) ids\b",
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
        r"|\b(?:float64|doubletensor|double precision|uint8|longtensor) input|\binput (?:is|was) (?:float64|a double)"
        r"|\b(?:hidden state|h0|input|weights?) (?:\w+ ){0,2}(?:on (?:the )?cpu|wrong (?:shape|size|type))",
        "The input is empty, or of a type, shape or device that the layer may not take.",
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
