"""Take out what a thread says of set-ups and errors other than the one that failed."""

from __future__ import annotations

from cudnn_guard.diagnosis.tables.gpus import MODEL_PATTERN
from cudnn_guard.diagnosis.text import pattern

_NAME = (
    r"(?:(?:py)?torch(?:vision|audio)?|cuda ?toolkit|pytorch-cuda|cuda|(?:lib|nvidia-)?cudnn(?:-cu\d\d)?|tensorflow"
    r"(?:-gpu)?|tf|jax(?:lib)?|onnxruntime(?:-gpu)?|ctranslate2|python|driver|cu(?=\d))"
)
_NUMBER = r"v?\d[\w.+*]{0,30}"
_GLUE = r"(?:the|a|an|your|my|it|this|to|with|and|or|for|of|nvidia|version|build|wheel|release|later|newer|at least)\b"
_ITEM = rf"{_NAME}(?: version)?(?: to| of)?[ =<>~:-]{{0,4}}{_NUMBER}"
# A run of versions, as in "torch 1.10 with CUDA 11.3". It ends at the first word that is about something else.
_VERSIONS = rf"(?:{_GLUE} |--?[\w-]{{1,20}} ){{0,4}}['\"]?{_ITEM}(?:[ ,+/&('\")]{{1,3}}(?:{_GLUE} |torch\w+ ){{0,3}}{_ITEM}){{0,6}}"
_INDEX = r"(?: (?:--?[\w-]{1,20} )?https?://\S{1,200})?"

_INSTALL = r"(?:(?:pip3?|conda|mamba) )?(?:re)?install"
_WORKS = (
    r"(?:works?|worked|working|passes|passed|runs? fine|ran fine|(?:is|was|are|were) (?:fine|ok)|succeeds|no problems?)"
)
_ADVICE = (
    r"\b(?:try(?: using| installing| with| running)?|(?:you|please|instead|better|(?:need|have|has|had) to)(?: \w+){0,2}? "
    rf"(?:use|need|{_INSTALL})|recommends?|recommended|suggests?|suggested|requires?|required|needs|supports|tested (?:with|on)"
    r"|(?:up|down)grade|update|switch|downgrad(?:ed|ing)|(?:go|going|went|roll|rolled|rolling) back|revert(?:ed|ing)?"
    r"|(?:fixed|solved|resolved|cured)(?: it| this)? (?:in|with|by \w+ing)|how about|what about"
    rf"|(?<!not )(?<!n't )(?<!never ){_WORKS}(?: fine| well| ok| for me| again){{0,2}} (?:with|on|in|under|using)"
    r"|(?:upgrad|updat|mov|switch)(?:ed|ing) from|(?<!\bi )(?<!\bwe )(?<!\bto )(?<!\balso )(?<!\band )use|(?<=[a-z][.:?!] )install)"
    rf":? (?:{_INSTALL} )?{_VERSIONS}{_INDEX}"
)
_RELEASE = r"(?:torch|tensorflow|jax|onnxruntime)(?:-gpu)?(?: version)?[ =:]{0,3}v?\d"
_COMMAND = r"(?<!with )(?<!using )(?<!via )(?<!by )(?<!ran )\b(?:pip3?|conda|mamba) install(?: (?:-\S*|\S*(?:torch|tensorflow|jax|onnx|nvidia|cud|://)\S*))+"
_CURE = (
    rf"\b(?:{_VERSIONS})(?=,?(?: it| this| which| everything)? (?:(?:fixe[sd]|solve[sd]|cure[sd]|resolve[sd])\b|should "
    rf"|{_WORKS}(?! (?:\w+ )?(?:on|in|with|for|until|when|if|without|at|after)\b)|works for me|before\b))"
)
_OTHER_GPU = (
    rf"\b(?:(?<!not )(?<!n't ){_WORKS}(?: fine| well| ok)?|so does|fine|but not|unlike) (?:(?:on|with|a|an|my|the|our|other|older"
    rf"|old|nvidia|geforce|tesla) ){{1,4}}(?:{MODEL_PATTERN}|\d0[5-9]0(?: ?ti)?\b)|{MODEL_PATTERN}(?= {_WORKS}(?! \w+ \d))"
)
# "This is not a CUDA out of memory error", "if you see no kernel image is available".
_SUPPOSED_ERROR = (
    r"\b(?:(?:not|isn't|never|no)(?: get| see| getting| seeing)?|instead of|rather than|if you (?:get|see|hit)"
    r"|do you (?:get|see)|(?:may|might|could) be|maybe|probably|looks like|similar to)(?: an?| the| any| just)? ['\"]?"
    r"(?:runtimeerror: )?(?:cuda (?:error: )?out of memory|(?:cuda error: )?(?:device-side assert|no kernel image))"
)


def without_other_setups(text: str) -> str:
    """Drop the versions and GPUs that are suggested, required or said to work."""
    # The first command may be how the reporter installed; one that follows a version is somebody's remedy.
    if known := pattern(_RELEASE).search(text):
        text = text[: known.end()] + pattern(_COMMAND).sub(";", text[known.end() :])
    for expression in (_ADVICE, _CURE, _OTHER_GPU):
        text = pattern(expression).sub(";", text)
    return text


def without_supposed_errors(text: str) -> str:
    return pattern(_SUPPOSED_ERROR).sub(";", text)
