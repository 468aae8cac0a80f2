"""What people say around an error: when it happens, where, and what else works. Hints, never proof."""

from __future__ import annotations

from dataclasses import dataclass

from cudnn_guard.diagnosis.evidence import FAIR, SLIGHT, WEAK
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.tables.gpus import GTX_16, MODEL_PATTERN
from cudnn_guard.diagnosis.tables.shortages import EVALUATES, GROWS
from cudnn_guard.diagnosis.text import WORKS

_SETUP: tuple[Cause, ...] = ("arch_mismatch", "driver_mismatch", "library_conflict", "library_missing")


@dataclass(frozen=True)
class Hint:
    """A pattern of prose, and the weight that it adds to each cause."""

    pattern: str
    evidence: str
    weights: dict[Cause, int]
    fix: str = ""  # for the first cause
    families: tuple[str | None, ...] = ()  # the symptoms that it bears on, if not all; None is a message with one cause
    unless: str = ""  # a pattern that cancels it
    action: Action | None = None  # what the fix comes to


_FRAMEWORK = r"(?:(?:py)?torch|cudnn|tensorflow|tf|jax|onnxruntime|version|release|nightly)"
_SIZE = r"\b(?:batch(?:[ _]size)?|shapes?|sizes?|channels|kernel|groups|stride|dilation|length)(?: of| ?=)? ?\d{1,5}"
_PASSES = rf"(?:{WORKS}|(?:runs|trains|fine|ok|goes well|gives no error)\b)"
_CARD = r"(?:gpu|card|node|device)"
_NO_ROOM_FOR_CUDA = r"cuda error: out of memory"
_SETUP_IS_SOUND: dict[Cause, int] = dict.fromkeys(_SETUP, -WEAK)

HINTS = (
    Hint(
        r"thread: \[[\d,]{5,20}\] assertion|\.cuh?:\d{1,5}:? assertion",
        "A kernel failed an assertion, which is nearly always a check of a label or an index.",
        {"bad_index": FAIR},
    ),
    Hint(
        r"\brun_backward|\.backward\(|\b(?:in|during) (?:the )?backward|\bbackward (?:pass|of|fails)",
        "It fails in the backward pass, so the installation was good enough for the forward pass.",
        {"arch_mismatch": -SLIGHT, "driver_mismatch": -SLIGHT, "cudnn_bug": 2},
    ),
    Hint(
        r"\bflatten_parameters\b|\b(?:very first|first) (?:conv\w*|forward|call|operation|op)\b|\b(?:any|every) "
        r"(?:conv\w*|model|cudnn call)\b (?:\w+ )?(?:fails|raises|crashes)|\b(?:fresh|new|clean) (?:\w+ )?install",
        "The report speaks of a new installation or of a first call, which points to the set-up.",
        {**dict.fromkeys(_SETUP, SLIGHT // 2), "bad_index": -SLIGHT, "size_limit": -SLIGHT},
    ),
    Hint(
        r"\b(?:new|newer|upgraded(?: the| my)?|very old|older|old) (?:\w+ )?(?:gpu|card)\b(?! memory| driver)",
        "The report calls the GPU new or old.",
        {"arch_mismatch": SLIGHT + 2},
    ),
    Hint(
        r"\b(?:tried|reinstalled|reinstalling) (?:\w+ ){0,2}(?:each|every|all|several|many|different) (?:\w+ )?"
        r"(?:cuda|cudnn|driver|(?:py)?torch)",
        "Other versions of the software fail too.",
        {"hardware": SLIGHT, "library_conflict": -SLIGHT // 2},
    ),
    Hint(
        r"\b(?:hidden|initial) states? (?:\w+ ){0,3}(?:cpu|wrong|float64|double|(?:never|not) moved)"
        r"|\b(?:cpu|non-cuda) (?:\w+ ){0,2}(?:hidden|initial) state"
        r"|\b(?:[hc]_?0|hx|input|weights?|model) (?:is |was |are |left |still |stays )+(?:on (?:the )?|an? )?cpu\b"
        r"|\b(?:model|weights?|input|data) (?:is )?on (?:cuda:|gpu ?)(\d)\b.{0,30} on (?:cuda:|gpu ?)(?!\1)\d"
        r"|\b(?:weights?|filters?|inputs?|tensors?|model) (?:are |is )?on (?:a )?different (?:gpu|card|device)",
        "The layer's input or state has the wrong device, shape or type, which older releases do not check.",
        {"usage_error": FAIR + SLIGHT},
        "Create the state and the input on the layer's device and with its type, as with `x.new_zeros(...)`.",
    ),
    Hint(
        rf"\b(?:cuda:|gpu ?|device )0 (?:\w+ )?{_PASSES}|\b(?:switch\w*|only) (?:\w+ )?(?:to|on|with) cuda:[1-9]"
        rf"|\bfirst (?:graphics )?{_CARD}\W+(?:\w+ ){{0,2}}(?:{_PASSES}|no problem).{{0,60}}\bsecond\b"
        r"|\b(?:cuda|gpu|device)s?[: ](?:\w+ )?(?:other than|except|!= ?|> ?)\W{0,2}(?:cuda:|device:|gpu )?0\b",
        "It fails on a GPU other than the first, as when some code takes the current device for the tensor's.",
        {"usage_error": FAIR},
        "Choose the GPU with `CUDA_VISIBLE_DEVICES`, or call `torch.cuda.set_device` before anything else.",
        action=Action.CHOOSE_GPU,
    ),
    Hint(
        r"\bcuda:[1-7]\b|--(?:gpu|device)(?:[_-]?ids?)?[ =][1-7]\b(?!,)",
        "The report names a GPU other than the first, and compiled extensions often run on the first regardless.",
        {"usage_error": FAIR - SLIGHT},
        "Choose the GPU with `CUDA_VISIBLE_DEVICES`, and let the program use it as `cuda:0`.",
        families=("illegal_access",),
        unless=r"\brank|parallel|distributed|device_map|\bcuda:0",
        action=Action.CHOOSE_GPU,
    ),
    Hint(
        r"(?:\.cuda\(|\.to\(|_cuda_init|_cuda_setdevice|emptycache|memgetinfo|default_restore_location)"
        rf"(?:(?! file ).){{0,160}}{_NO_ROOM_FOR_CUDA}|torch\.load\(.{{0,1500}}{_NO_ROOM_FOR_CUDA}",
        "CUDA itself, not torch's allocator, found no room as the work began, as on a GPU that another job has filled.",
        {"out_of_memory": SLIGHT + 1},
        "Name a free GPU in `CUDA_VISIBLE_DEVICES`, or stop the other programs that `nvidia-smi` lists.",
        action=Action.CHOOSE_GPU,
    ),
    Hint(
        rf"(?:\bpin_memory|pin memory thread|\bwsl).{{0,1000}}{_NO_ROOM_FOR_CUDA}|{_NO_ROOM_FOR_CUDA}.{{0,1000}}\bwsl",
        "CUDA gives this error also when it cannot pin host memory, of which WSL allows little.",
        {"out_of_memory": SLIGHT + 2},
        "Turn pinned memory off, as with the data loader's `pin_memory=False`. Otherwise use a smaller batch.",
        action=Action.NO_PINNING,
    ),
    Hint(f"{GROWS}|{EVALUATES}", "", {"out_of_memory": SLIGHT + 2}),
    Hint(
        r"\bcuda_visible_devices=\[",
        "CUDA cannot read a list in brackets in CUDA_VISIBLE_DEVICES, and then sees no GPU.",
        {"usage_error": FAIR},
        "Give the numbers alone, as in `CUDA_VISIBLE_DEVICES=1,2`.",
    ),
    Hint(
        rf"\b(?:{_PASSES}(?: \w+)? on|so does|but not on) (?:an? |my |the |our )?(?:nvidia |geforce |tesla )?"
        rf"(?:{MODEL_PATTERN}|\d0[5-9]0\b)",
        "It works on another model of GPU, which runs other kernels.",
        {"arch_mismatch": SLIGHT, "cudnn_bug": SLIGHT, "bad_index": -SLIGHT, "usage_error": -SLIGHT},
    ),
    Hint(
        r"(?<!starting training )\b(?:after|for) (?:about |around |some |a )?"
        r"(?:[\d,]{1,9}k?|few|several|many|two|three|hundreds of|thousands of)"
        r" (?:epochs|iterations|steps|batches|hours|days)|\b(?:partway|midway|halfway|mid-training)\b"
        r"|\bfirst epoch (?:\w+ )?(?:trained|ran|is fine|was fine|passes|works|finishe)",
        "The job ran for a while before it failed.",
        {
            "out_of_memory": SLIGHT,
            "bad_index": SLIGHT // 2,
            "hardware": SLIGHT // 2,
            "unknown": SLIGHT,
            **_SETUP_IS_SOUND,
        },
    ),
    Hint(
        r"\b(?:only|just|always) (?:happens |fails |occurs )?on (?:one|that|this|a single|the same) (?:\w+ )?"
        r"(?:node|gpu|card|machine|host|server)|\bon one (?:\w+ )?(?:node|of the (?:gpus|cards|nodes))"
        rf"|\b(?:other|identical) (?:\w+ )?(?:nodes|gpus|cards) {WORKS}"
        rf"|\b(?:only|always) (?:(?:\w+ )?on )?(?:the )?{_CARD} ?#?\d+\b|\bfollows the (?:card|gpu)"
        rf"|\b(?:one|the same) {_CARD} (?:only|of (?:the )?(?:\d|two|four|eight))"
        rf"|\bthe other (?:\w+ )?{_CARD}s {_PASSES}"
        rf"|\b{_CARD}s,? (?:\w+ ){{0,2}}one of them|\b(?:stable|{_PASSES}) on (?:an)?other (?:{_CARD}|machine|server)"
        rf"|\b(?:an )?identical (?:{_CARD}|machine|server) {_PASSES}",
        "It fails on one card or machine only.",
        {"hardware": FAIR - SLIGHT},
    ),
    Hint(
        r"\b(?:until|needs?|requires?|have to|has to) (?:\w+ ){0,4}(?:reboot|power.cycle)|\berr! "
        r"|\b(?:gpu|card) (?:disappears|vanishes|drops out|is gone)|\b(?:machine|pc|system|screen) "
        r"(?:freezes|reboots|restarts|shuts down|powers off|goes black)"
        r"|\b(?:overheat|overclock|undervolt|power supply|psu\b|riser|power limit)"
        r"|\b(?:gpu.burn|memtest\w*|stress test) (?:also )?(?:reports?|finds?|shows?|fails?)(?! no)"
        r"|\b(?:gpu|card|temperature) (?:\w+ ){1,2}(?:9\d|1[01]\d) ?°?c\b"
        r"|\bartifacts on (?:the )?screen",
        "The trouble reaches beyond the process, to the card or the machine.",
        {"hardware": FAIR},
    ),
    Hint(
        r"\b(?:randomly|at random|intermittent|sporadic|from run to run|random (?:times|points|crash|epochs|steps)"
        r"|never (?:at|in) the same|different (?:\w+ )?(?:each|every) (?:time|run))",
        "It does not fail at the same point each time.",
        {"hardware": SLIGHT + 2, "cudnn_bug": SLIGHT // 2, **dict.fromkeys(_SETUP, -SLIGHT)},
    ),
    Hint(
        r"\b(?:minimal|standalone|small|simple) (?:\w+ )?(?:repro|example|script|snippet)"
        r"|(?<!not )(?<!clearly )(?<!reliably )\b(?:reproducible|reproduces|repro)\b"
        r"|\bcan reproduce|\bsame (?:script|input|shape|snippet) (?:\w+ )?(?:triggers|fails|crashes)"
        r"|\b(?:lone|single|bare|plain) (?:nn\.)?(?:conv|lstm|gru|layer)|\b(?:on|across) (?:two|three|several|both|\d) "
        r"(?:\w+ )?(?:computers|machines|servers|nodes)",
        "The report speaks of reproducing it, so it is no random fault.",
        {"cudnn_bug": SLIGHT + 2, "hardware": -SLIGHT},
    ),
    Hint(
        r"\b(?:torch|random|tf)\.(?:randn?|normal|uniform)\(|\b(?:random|dummy|synthetic) (?:inputs?|tensors?|data)",
        "The report uses random inputs, which have no labels that could be wrong.",
        {"cudnn_bug": SLIGHT, "bad_index": -SLIGHT},
    ),
    Hint(
        rf"\b(?:{WORKS}|ok|fine|runs \w+|no error) (?:\w+ )?(?:on|with|in|using) (?:the )?cpu"
        rf"|\bcpu (?:mode )?{_PASSES}|\bso (?:does|is) the cpu",
        "",  # the CPU checks every index and argument
        {"bad_index": -WEAK, "usage_error": -2 * SLIGHT},
    ),
    Hint(
        rf"{_SIZE} {_PASSES}|{WORKS} (?:\w+ )?(?:on|with|for|at) {_SIZE}|\b\d{{1,5}} (?:channels|groups|heads) {WORKS}"
        rf"|(?:\dx|[;,] |instead of )\d{{1,5}} {_PASSES}"
        r"|\b(?:certain|specific|particular) (?:\w+ )?(?:shapes?|sizes?|batch ?sizes?)"
        r"|\bother (?:\w+ )?(?:shapes|sizes) " + WORKS,
        "It depends on the exact shape.",
        {"cudnn_bug": WEAK - 2, "size_limit": SLIGHT, "bad_index": -SLIGHT},
    ),
    Hint(
        rf"\b(?:{WORKS}|fine|ok|goes away|fixed) (?:fine |well |ok )?(?:with|on|in|under) "
        rf"(?:{_FRAMEWORK} ?v?\d|v?\d+\.\d)"
        rf"|\bregression\b(?! model| task| loss| head)"
        rf"|\b(?:{_FRAMEWORK} ?v?|v?\d+\.)\d[\w.+]{{0,12}} (?:(?:and|it|also|still) ){{0,3}}{_PASSES}"
        rf"|\b(?:began|started|since|after|only (?:with|in|on)) (?:\w+ ){{0,3}}{_FRAMEWORK} ?v?\d"
        rf"|\b(?:older|earlier|previous|newer|stable) (?:\w+ )?{_FRAMEWORK}s? {_PASSES}|\bnew in {_FRAMEWORK}"
        rf"|\b(?:after|since) (?:upgrading|updating|moving) (?:to |from )?{_FRAMEWORK}",
        "Another version of the same software works.",
        {"cudnn_bug": WEAK, **dict.fromkeys(("bad_index", "hardware", "out_of_memory"), -SLIGHT)},
    ),
    Hint(
        r"\b(?:fp32|float32|fp16|bf16|full precision|channels.first|nchw|(?:benchmark|deterministic) ?= ?(?:false|true)"
        rf"|(?:math|flash|efficient|other) (?:attention|backends?)) (?:\w+ )?(?:{_PASSES}|fixes|avoids)"
        r"|\bonly (?:\w+ ){0,2}(?:fp16|float16|bf16|half|amp|autocast|channels.last|benchmark|deterministic)"
        rf"|{WORKS} (?:\w+ )?(?:with|in|without) (?:fp32|float32|amp|autocast|benchmark|channels.last)",
        "It depends on the precision, layout or algorithm, each of which selects other kernels.",
        {"cudnn_bug": WEAK},
    ),
    Hint(
        r"\b(?:channels.last|depthwise|dilated|grouped conv|conv_?transpose|transposed conv)",
        "The report names a less common layout or kind of convolution, where more of cuDNN's bugs are found.",
        {"cudnn_bug": SLIGHT},
    ),
    Hint(
        rf"{GTX_16}.{{0,300}}\b(?:nans?|black)\b|\b(?:nans?|black)\b.{{0,300}}{GTX_16}",
        "cuDNN's float16 convolutions are known to give NaN on GTX 16 cards.",
        {"cudnn_bug": FAIR},
        "Run the model in float32 on this card, or move to a newer cuDNN.",
        action=Action.FLOAT32,
    ),
    Hint(
        r"\b(?:large|huge|big|long|high.res\w*|4k|8k) (?:input|image|video|volume|batch|tensor|sequence|audio)",
        "The input is large.",
        {"out_of_memory": SLIGHT, "size_limit": SLIGHT},
    ),
    Hint(
        r"\b(?:labels?|masks?|targets?|ids?|indices) (?:\S+ ){0,4}(?:255|-1|out of range|from 1|start at 1|exceeds?"
        r"|too large)\b|\bunique(?:[ _]values)?\W{1,9}[\d ,]{0,120}\b255\b",
        "The labels or ids take values that may be outside the model's tables.",
        {"bad_index": WEAK},
    ),
    Hint(
        r"\b(?:own|custom|new|different) (?:data|labels|vocab|tokenizer|classes)|\b(?:num_classes|vocab_size)\b"
        r"|\b(?:added|new) (?:\w+ ){0,2}tokens?\b"
        r"|\bnumber of classes|\b(?:class|token|label) ids?\b",
        "The report speaks of its own data, classes or tokens, which may not fit the model's tables.",
        {"bad_index": SLIGHT + 2},
    ),
    Hint(
        rf"\b(?:sample|example|demo|provided|original|default|other) data(?:sets?)? {_PASSES}"
        r"|\b(?:same|particular|specific|certain) (?:sample|sentence|batch(?![ _]?size))\b"
        r"|\b(?:always at|exactly at|at exactly|at the same) (?:iteration|step)"
        r"|\b(?:iteration|step) [\d or]{1,16}exactly",
        "It fails with certain data or at a fixed step, which points to the data's values.",
        {"bad_index": WEAK, **dict.fromkeys(_SETUP, -SLIGHT)},
    ),
    Hint(
        r"\b(?:memory|vram|card|gpu) (?:\w+ ){0,2}(?<!not )(?<!in )"
        r"(?:full(?! precision)|exhausted|maxed|fills up|at the limit)\b|\b(?:gpu|cuda) r[ua]ns? out of memory"
        r"|\b(?:another|other|second) "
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
        r"\bld_library_path\b[=:].{0,200}(?:cuda|cudnn)|\bsystem(?:-wide|'s)? (?:cuda|cudnn)|\b(?:two"
        r"|several|multiple) "
        r"(?:\w+ ){0,2}(?:cudnn|cuda) (?:versions|install|copies)|\bmodule load (?:cuda|cudnn)"
        r"|\b(?:cudnn|dlls) (?:\w+ ){0,2}(?:copied|replaced)|\b(?:copied|replaced) (?:the )?cudnn",
        "The report names a system installation of CUDA or cuDNN, which the loader may take instead.",
        {"library_conflict": WEAK},
    ),
    Hint(
        r"nvidia-cudnn-cu(\d\d)\b.{0,600}nvidia-cudnn-cu(?!\1)\d\d",
        "pip's cuDNN is installed for two versions of CUDA, and both packages write to the same folder.",
        {"library_conflict": FAIR - SLIGHT},
        "Uninstall every `nvidia-cudnn` package, then reinstall the framework, which brings back the one it needs.",
    ),
    Hint(
        r"\bimport(?:ing|ed|s)? (?:\w+ ){0,2}(?:tensorflow|jax|torch|paddle|onnxruntime) (?:first|before|after)\b"
        r"|\bimport order|\bafter installing (?:tensorflow|jax|torch|paddle|onnxruntime)",
        "It depends on another framework, which brings a cuDNN of its own.",
        {"library_conflict": FAIR - SLIGHT},
    ),
    Hint(
        r"\b(?:\d{2,3}|ten|twenty|half an|an?|one|two) ?-?(?:min(?:ute)?s?|hours?)(?:-| )(?:long"
        r"|of audio|audio|file|song|rec)"
        r"|\b(?:long(?:er)?|large) (?:audio|song|recording|wav)|\b(?:audio|file"
        r"|song)s? (?:\w+ ){0,2}(?:longer than|too long)",
        "The input is a long recording, and cuDNN's RNNs take at most 65,535 time steps.",
        {"size_limit": FAIR},
        families=("not_supported",),
    ),
    Hint(
        r"\.permute\(|\.transpose\(",
        "The code permutes a tensor, and some releases of torch hand cuDNN strides that it rejects.",
        {"cudnn_bug": WEAK},
        "Call `.contiguous()` on the permuted tensor, or upgrade torch.",
        families=("not_supported",),
        unless=r"contiguous.{0,40}(?:nothing|n't|not|still|same)",
    ),
    Hint(
        r"conv3d|3d conv",
        "torch 2.9 runs half-precision 3D convolutions without cuDNN if that is older than 9.15.",
        {"cudnn_bug": WEAK},
        "Move to torch 2.9.1 or later with cuDNN 9.15 or later. Until then, run those layers in float32.",
        families=("slow", "waste"),
    ),
    Hint(
        r"benchmark ?= ?true|cudnn\.benchmark\b|exhaustive|cudnn_conv_algo_search",
        "cuDNN's search for the fastest algorithm is named, and that runs again for every new input shape.",
        {"usage_error": FAIR},
        "Turn the search off (`torch.backends.cudnn.benchmark = False`; in ONNX Runtime, set `cudnn_conv_algo_search` "
        "to `HEURISTIC`), or pad the inputs to a few fixed shapes.",
        families=("slow",),
        action=Action.BENCHMARK,
    ),
    Hint(
        r"\b(?:first|initial) (?:\w+ )?(?:call|run|iteration|step|batch|inference|epoch)\b.{0,80}\bminutes|\bptx\b",
        "A first call that takes minutes is usually the driver compiling kernels for a GPU that the build lacks.",
        {"arch_mismatch": FAIR},
        families=("slow", "hang"),
    ),
    Hint(
        r"\b(?:empty|zero.sized?|zero.length) (?:batch|tensor|input|sequence)|\bbatch size(?: of| is|=)? ?0\b"
        r"|\b(?:float64|doubletensor|double precision|uint8|longtensor) input"
        r"|\binput (?:is|was) (?:an? )?(?:float64|double|longtensor)",
        "The input is empty, or of a type that the layer may not take.",
        {"usage_error": WEAK + SLIGHT},
    ),
    Hint(
        r"\beps(?:ilon)?(?: ?= ?| of | is )(?:1e-0?[6-9]|1e-1\d)\b.{0,60}batch[ _]?norm"
        r"|batch[ _]?norm.{0,60}\beps(?:ilon)?(?:(?: ?= ?| of | is )(?:1e-0?[6-9]|1e-1\d)\b| below| ?<)",
        "Older versions of cuDNN refuse a batch norm whose epsilon is below 1e-5.",
        {"usage_error": SLIGHT + 2},
        "Use an epsilon of 1e-5 or more.",
    ),
    Hint(
        rf"\b{_PASSES} (?:\w+ )?(?:outside|on the host)\b|\bonly (?:in|inside|under) (?:\w+ )?(?:docker|container|tmux)"
        r"|\b(?:docker|container) image\b|\bnvidia/cuda:\d",
        "The report names a container or a shell with libraries of its own, which may not suit the host's driver.",
        {"library_conflict": SLIGHT, "driver_mismatch": SLIGHT // 2},
    ),
    Hint(
        r"\b(?:after|since) (?:\w+ ){0,2}(?:suspend|resum\w+ from|hibernat|driver (?:update|upgrade))"
        r"|\b(?:until|after|since) (?:\w+ ){0,2}(?:updat|upgrad)\w+ (?:of )?(?:the |my )?(?:nvidia )?driver",
        "It began with a suspend or a change of driver.",
        {"driver_mismatch": WEAK},
        "Reboot, or reload the driver with `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`.",
        action=Action.REBOOT,
    ),
    Hint(
        r"cuda unknown error|_cuda_init|cuda initialization",
        "CUDA could not start, as happens after a suspend or an unfinished update of the driver.",
        {"driver_mismatch": WEAK},
        "Reboot. If the error stays, reinstall the NVIDIA driver.",
        families=("cuda_unknown",),
        action=Action.REBOOT,
    ),
)
