"""Take out what a report says of other set-ups and other errors than the one that failed."""

from __future__ import annotations

import re

from cudnn_guard.diagnosis.tables.gpus import MODEL_PATTERN
from cudnn_guard.diagnosis.text import WORKS, pattern

# "This is not a CUDA out of memory error"; and source code that looks for a message, or would print one.
_NO_ERROR = (
    r"\b(?:(?:not|isn't|never|no)(?: get| see| getting| seeing)?|instead of|rather than|if you (?:get|see|hit)"
    r"|(?:may|might|could) be|maybe|probably|looks like|similar to)(?: an?| the| any| just)? ['\"]?"
    r"(?:runtimeerror: )?(?:cuda (?:error: )?out of memory|(?:cuda error: )?(?:device-side assert|no kernel image))"
    r"|(['\"])[^'\"]{5,80}\1 (?:not )?in (?:str\(|repr\(|[\w.]{1,30}(?:\[0\]|\(\))?[:)]|\w{1,8} (?:or|and) )"
    r"|\bexcept \(?[\w., ]{1,80}\)?:"
    r"|\b(?:raise [\w.]{1,40}|print|warn|warning|info|debug|startswith|match|search)\([fr]?(['\"])[^'\"]{5,200}\2"
)
_CLAUSE = r"(?:(?!\b(?:but|while|whereas|however|although)\b)(?:[^.;!?\n]|\.(?=\w))){1,300}"
_ELSEWHERE = (
    r"\b(?:(?:an)?other|different|old|older|previous|second|\w+'s) (?:\w+ )?(?:machine|pc|server|laptop|desktop"
    r"|computer|workstation|node|gpu|card|env\w*|system|setup)|\bsame (?:code|script|model|program)"
    r"|\b(?:colleague|friend)|\b(?:used to|previously|for me)\b|^\W*on an? "
)
_IS_WELL = rf"\b(?:{WORKS}|fine\b|no (?:problem|issue|error)|without (?:any )?(?:problem|issue|error))"
_IS_ILL = r"n't\b|\b(?:not|never|fail\w*|crash\w*|until|only)\b|(?<!no )(?<!without )(?<!any )error"
_PART = (
    r"(?:(?:py)?torch|cuda(?:toolkit)?|cudnn|tensorflow|tf|jax(?:lib)?|onnxruntime|driver)(?: version)?"
    r"[ =<>~:-]{0,4}v?\d[\w.+*]{0,30}"
    rf"|{MODEL_PATTERN}|\d0[5-9]0\b"
)
_SETUP = rf"(?:(?:an?|the|my|our|nvidia|geforce|tesla) ){{0,2}}(?:{_PART})(?: (?:and|with|\+) (?:{_PART})){{0,2}}"
# A version or a card that works, is required, or was left behind.
_NOT_IN_USE = (
    rf"(?:(?<!not )(?<!n't )\b(?:{WORKS}|fine|ok)(?: fine| well)? (?:with|on|in|using)|\b(?:requires?|needs|try|unlike"
    rf"|so does|but not(?: on)?|must (?:\w+ ){{0,2}}\w+|how (?:can|do) i (?:use|install)|tested (?:with|on)"
    r"|are you using|(?:is it|is that|if it is)\??(?: an? \w+, or)?"
    r"|(?:need to|please|should) (?:upgrade to|install|use)"
    rf"|(?:upgrad|updat|mov|switch)(?:ed|ing) from)) {_SETUP}|\bfrom {_SETUP}(?=(?: \([^)]{{0,30}}\))? to )"
    rf"|(?<![a-z]){_SETUP}(?=,?(?: it| which)? (?:{WORKS}|(?:fix|solv)e[sd] it)"
    r"(?! (?:\w+ )?(?:on|in|with|for|until|when|if|without|at|after)\b))"
)


def drop_supposed_errors(text: str) -> str:
    return pattern(_NO_ERROR).sub(";", text)


def drop_working_machines(text: str) -> str:
    """Drop the clauses of a cleaned text that say where else the program works."""

    def keep(clause: re.Match[str]) -> str:
        is_other = all(pattern(cue).search(clause[0]) for cue in (_ELSEWHERE, _IS_WELL))
        return ";" if is_other and not pattern(_IS_ILL).search(clause[0]) else clause[0]

    lines = text.split("\n")
    return "\n".join(pattern(_CLAUSE).sub(keep, line) if pattern(_IS_WELL).search(line) else line for line in lines)


def drop_other_setups(text: str) -> str:
    return pattern(_NOT_IN_USE).sub(";", text)
