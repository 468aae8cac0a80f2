"""Find what the author of a report has already tried, and how it went. A suggestion is no attempt."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from cudnn_guard.diagnosis.reading.context import follows, precedes
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.text import WORKS, flatten, pattern

_LESS = (
    r"\b(?:smaller|reduc\w+|decreas\w+|cut|lower\w*|halv\w+|half|shorter|shorten\w*|truncat\w+|trimm?\w*)"
    r" (?:the |my |your )?"
)
_TO = r"(?: from \d+)?(?: to \d+| of \d+)?"
_SOFTWARE = r"(?:(?:py)?torch|tensorflow|tf|jax|onnxruntime|cudnn|ctranslate2|nightly)"
_VERSION = r"(?:[ =-]{1,2}(?:version )?(?:to )?v?\d[\w.+]{0,20}\w)?"
_ACTIONS = {
    Action.SMALLER_BATCH: rf"{_LESS}(?:\w+ and (?:the )?)?batch(?:es|[ _-]?sizes?)?{_TO}"
    r"|batch(?:[ _]?size(?: of| to| as| =|=)?| of) ?[1248]\b"
    r"|\b(?:chang|modif|adjust|different|various)\w* (?:the |my |any )?batch[ _-]?sizes?",
    Action.SMALLER_INPUT: rf"{_LESS}(?:(?:image |input )?(?:sizes?|resolutions?)|(?:image|input|crop|clip|file|text)s?"
    r"|(?!batch)(?:\w+[ _])?(?:size|length|resolution)|(?:number of )?frames"
    rf"|audio|video)(?: (?:track|file|clip)s?)?{_TO}",
    Action.SMALLER_MODEL: r"\b(?:smaller|quanti[sz]ed) (?:\w+ )?model|load_in_[48]bit|--(?:low|med)vram|cpu_offload",
    Action.CHECKPOINTING: r"\b(?:gradient|activation)[ _-]checkpoint\w*",
    Action.LEANER_OPTIMIZER: r"\badamw?\w{0,5}8.?bit|\b8.?bit (?:adam|optim)|\badafactor",
    Action.LEANER_ATTENTION: r"\bflash.?att\w+|\bxformers\b|\bsdpa\b",
    Action.CHUNKED_LOSS: r"liger",
    Action.TILING: r"\btiled\b|\btiling\b|enable_(?:vae_)?tiling",
    Action.NO_GRAD: r"\b(?:torch\.)?(?:no_grad|inference_mode)\b(?:\(\))?",
    Action.NO_PINNING: r"\bpin_memory ?(?:=|to) ?false",
    Action.FEWER_WORKERS: rf"(?:{_LESS}|\bfewer )(?:num_|number of )?workers{_TO}"
    r"|(?<![a-z])workers?(?: ?= ?| to | )[01]\b",
    Action.CHOOSE_GPU: r"\bcuda_visible_devices\W{1,6}(?:to )?\d\b(?!,\d)['\"]?|\bset_device\b(?:\([^)]{0,30}\))?",
    Action.DISABLE_CUDNN: r"cudnn\.(?:flags\()?enabled? ?= ?false|\b(?:disabl\w+|without|turn\w* off) (?:the )?cudnn"
    r"|cudnn (?:is )?(?:turned )?(?:off|disabled)|enable_cudnn_sdp\(false\)",
    Action.RELEASE_MEMORY: r"empty_cache(?:\(\))?|\b(?:clear|empty)\w* (?:the )?(?:cuda |gpu )?cache",
    Action.ALLOCATOR_SETTING: r"(?:pytorch_cuda_alloc_conf\W{1,3})?(?:expandable_segments|max_split_size_mb)(?::\w+)?"
    r"|(?:allow|memory)_growth(?:\W{1,4}true)?|xla_python_client_\w+(?:=\S+)?",
    Action.STOP_OTHERS: r"\b(?:clos|kill|stopp?)\w* (?:\w+ ){0,3}(?:process|program|app|job|notebook)\w*",
    Action.LIBRARY_PATH: r"\b(?:unset|clear|chang|sett?|remov|export|add|put)\w* (?:\S+ ){0,5}\$?ld_library_path"
    r"|\b(?:have|add\w*|put|is|are) (?:\S+ ){0,5}(?:in|to|on) (?:the |my )(?:system |environment )?path\b(?![/\\])",
    Action.REMOVE_CUDNN: r"\b(?:uninstall|remov|delet|purg)\w* (?:\S+ ){0,3}(?:lib|nvidia[-_])?cu(?:dnn|blas)[\w-]*",
    Action.REINSTALL: rf"\bre-?install\w*(?: {_SOFTWARE}| everything| it)?(?! (?:the )?(?:nvidia )?(?:driver|cuda))\b"
    r"|\b(?:fresh|new|clean) (?:conda |virtual |python )?v?env\w*",
    Action.CHANGE_VERSION: r"\b(?:upgrad|downgrad|updat|switch|revert)(?:ed|ing|e)? (?:back )?"
    r"(?:to |my |your |the ){0,2}"
    rf"(?:latest |version of )?{_SOFTWARE}{_VERSION}"
    rf"|\b(?:newer|older|latest|newest|recent) (?:version of )?{_SOFTWARE}",
    Action.UPDATE_DRIVER: r"\b(?:upgrad|downgrad|updat|re-?install)\w* "
    r"(?:(?:the|my|your|to|latest|nvidia|gpu|graphics) )*"
    rf"drivers?{_VERSION}|\binstall\w* (?:an? |the )?(?:new|newer|latest) (?:nvidia )?driver",
    Action.REBOOT: r"\breboot\w*|\brestart\w* (?:the |my )?(?:pc|computer|machine|server|system)",
    Action.FLOAT32: r"\b(?:(?:switch|chang)\w+ to|using|forcing) (?:fp32|float32|full precision)|--no-half[\w-]*"
    r"|\b(?:disabl\w+|turn\w* off) (?:amp|fp16|half|mixed precision|autocast)|\bamp ?= ?false"
    r"|\b(?:half|fp16)(?: ?= ?| to | )false"
    r"|\b(?:remov|replac)\w+ (?:the |with )?(?:torch\.[a-z.]+)?autocast",
    Action.BENCHMARK: r"\b(?:cudnn\.)?benchmark ?(?:=|to) ?(?:false|true)",
    Action.FIX_INDICES: r"\b(?:fix|correct|chang|increas|remapp)(?:ed|ing) (?:\w+ ){0,2}"
    r"(?:labels?|n(?:um)?_?class\w*|number of classes|vocab\w*|annotations?)",
    Action.SPAWN: r"(?:set_start_method|get_context)\(['\"]spawn['\"][^)]{0,20}\)|\b(?:using|to) spawn\b",
    Action.REPLACE_HARDWARE: r"\b(?:replac|swapp|reseat)(?:ed|ing) (?:the |my )?(?:gpu|card|psu"
    r"|power supply|riser|ram)",
}
_FILL = r",? (?:(?:it|this|that|which|and|but|then|everything|training|the error|the problem|the issue) ){0,3}"
_FAILED = (
    r"(?:(?:does|did|do|has|have)(?: not|n'?t) (?:seem to )?(?:help|work|fix|solve|change|make)|still "
    r"|(?:changes|changed|does|did) nothing|(?:makes|made|has|had) no (?:diff|effect)|also fails|persist|remains"
    r"|fails (?:too|as well|in the same|the same|with the same)|(?:gives |with )?the same (?:error"
    r"|problem|issue|result)"
    r"|no (?:luck|avail|change|success|effect)|same (?:error|problem|issue)|without success|no(?:ne"
    r"|thing) (?:of|work|help))"
)
_FAILED_BEFORE = (
    r"\b(?:no (?:change|difference|luck)|even(?: though)?|although|despite|still \w+|same error|also \w+|persists) "
    r"(?:(?:at|with|after|when|if|for|a|i|i've|have|set|use|using) ){1,3}(?:torch\.backends\.|--)?"
)
_HELPED_AFTER = (
    rf"{_FILL}(?:{WORKS}|trains|(?:goes|runs|went) (?:\w+ )?(?:well|normally)|makes it (?:run|work)"
    r"|help(?:s|ed)|(?:fix|solv|resolv|cur)e[sd]|avoid(?:s|ed)"
    r"|(?:goes|went) away|disappear\w*)\b"
)
_HELPED_BEFORE = (
    rf"(?<!not )(?<!n't )\b(?:{WORKS}|runs|ran|trains|fine|ok|fixed|solved|resolved|(?:goes|went) away|disappear\w+)"
    r"(?: fine| it| this| that| the| my| problem| issue| error){0,2} "
    r"(?:(?:at|with|by|after|when|if|for|a|i|setting|using|set|add\w*|adopting|just|simply) ){0,4}"
    r"(?:torch\.[a-z.]+)?"
    r"|\b(?:solution|fix|workaround)(?: for me)? (?:is|was):? (?:to )?(?:set )?(?:torch\.[a-z.]+)?"
)
_HELPED_LATER = (
    r"(?<!not )(?<!n't )\b(?:(?:fix|solv|resolv)e[sd] (?:it|th|my)|(?:is|was) (?:gone|solved|fixed|resolved)|went away"
    r"|(?:it|everything|now it) (?:now )?(?:work(?:s|ed)|runs)|work(?:s|ed) (?:now|for me)|did the trick"
    r"|(?:error|problem|issue) (?:disappear\w+|goes away)|(?:fix|solv)e[sd] the (?:error|problem|issue))"
)
_SUGGESTED = r"\b(?:try|if(?! i | we )|whether|does|did|maybe|should) (?:\w+ )?\S{0,20}"
_TRIED = r"(?<!n't )(?<!not )\b(?:tried(?! to allocate)|already(?! allocated)|attempted)\b"
_OWN_DEED = r"\b(?:i|we|i've|after)\b"
# Nobody does these but against the error, so whoever tells of one and still asks has done it in vain.
_IN_VAIN_UNLESS_SAID = (Action.SMALLER_BATCH, Action.RELEASE_MEMORY, Action.ALLOCATOR_SETTING, Action.CHECKPOINTING)
_LIST_ITEM = r" {0,4}(?:[-*+]|\d{1,2}[.)]) "
_REACH = 160  # characters
_MOST_MENTIONS = 50


def read_attempts(text: str) -> tuple[frozenset[Action], frozenset[Action]]:
    """The actions that helped, and those that did not, from a cleaned text."""
    mentions = _mentions(_with_full_stops(text))  # the last word on each action counts
    outcomes = {action: helped for action, match in mentions if (helped := _helped(action, match)) is not None}
    failed = frozenset(action for action, helped in outcomes.items() if not helped)
    return frozenset(outcomes) - failed, failed


def _mentions(text: str) -> Iterator[tuple[Action, re.Match[str]]]:
    for action, expression in _ACTIONS.items():
        for match in itertools.islice(pattern(expression).finditer(text), _MOST_MENTIONS):
            yield action, match


def _with_full_stops(text: str) -> str:
    """Flatten the text, ending a sentence with each paragraph. Each item of a list of attempts comes to say "tried"."""
    lines, in_attempts = [], False
    for line in text.split("\n"):
        if pattern(_LIST_ITEM).match(line):
            line = f". i tried {line}" if in_attempts else f". {line}"
        elif line.strip():
            in_attempts = bool(pattern(rf"{_TRIED}|n't (?:help|work)|not (?:help|work)").search(line[-80:]))
        lines.append(line if line.strip() else ".")
    return flatten(" ".join(lines))


def _has_failed(match: re.Match[str]) -> bool:
    return follows(match, _FAILED_BEFORE) or precedes(match, _FILL + _FAILED)


def _helped(action: Action, match: re.Match[str]) -> bool | None:
    if _has_failed(match):
        return False
    is_suggested = follows(match, _SUGGESTED)
    if follows(match, _HELPED_BEFORE) or (precedes(match, _HELPED_AFTER) and not is_suggested):
        return True
    before = pattern(r"[.!?] ").split(match.string[max(0, match.start() - _REACH) : match.start()])[-1]
    was_tried = pattern(_TRIED).search(before)
    is_a_setting = action is Action.SMALLER_BATCH and pattern(r"batch\D+[248]").fullmatch(match[0])  # and no attempt
    if not was_tried and (is_suggested or is_a_setting or not pattern(_OWN_DEED).search(before)):
        return None
    # How it went is told in the rest of the sentence, or at the start of the next.
    rest, *later = pattern(r"[.!?] ").split(match.string[match.end() : match.end() + _REACH])
    verdict = pattern(rf"\b({_FAILED})|{_HELPED_LATER}").search(f"{rest} {''.join(later[:1])[:40]}")
    if verdict:
        return not verdict[1]
    return False if was_tried or action in _IN_VAIN_UNLESS_SAID else None
