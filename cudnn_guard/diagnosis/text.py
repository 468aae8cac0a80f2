"""Bring a text to the one form that every rule reads: lower case, on one line, without decoration."""

from __future__ import annotations

import functools
import html
import re

from cudnn_guard.diagnosis.glossary import GLOSSARY

WORKS = r"(?:works?|worked|working|pass(?:es|ed)?|(?:runs?|ran|is|are|was|were) (?:fine|ok)|succeeds?)\b"

# Colour codes, also as they look after a paste has lost or spelt out the escape character.
_ESCAPES = (
    r"\x1b\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|\x1b\[[0-?]{0,30}[@-~]"
    r"|(?:\\x1b|\\033|\^\[|\ufffd)?\[[0-9;]{1,12}m(?!\])"
)
# Control characters, and the Latin-1 letters that a stray byte becomes.
_INVISIBLE = (
    r"[\x00-\x08\x0e-\x1f\x7f-\x9f\xa1-\xaf\xb1-\xd6\xd8-\xff"
    r"\u200b-\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffd]"
)
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u00d7\uff1a\uff0c\uff1f\uff08\uff09\r", "''\"\"x:,?()\n", "`")
_CHINESE = r"[\u4e00-\u9fff]+"
_BOX = r"[\u2500-\u257f\u2771]"  # the frame that rich draws around a traceback
# What Markdown and JSON put a backslash before, and the HTML that people write in Markdown.
_BACKSLASHED = r"\\(?:u([0-9a-fA-F]{4})|([_*\[\]()<>.#+=|!&`\"'/~-]))"
_TAGS = r"(?i)<!--[^<>]{0,1000}-->|</?(?:br|p|pre|code|details|summary|b|i|em|strong|span|div|t[dr])\b[^<>]{0,200}>"
# The words of an address say nothing about the failure, unless it is an index of wheels.
_LINKS = r"!\[[^\]\n]{0,200}\]|<img [^<>]{0,600}>|https?://(?!\S{0,80}/whl/)[^\s)\]\"'<>\\]{1,2000}"

# None of these relies on the start of a line, so that a text reads the same once its line breaks are gone.
_DECORATION = "|".join(
    (
        r"\[(?:rank ?|default|gpu ?)\d{1,5}\]:?",
        r"\[\d{1,3},\d{1,5}\]<std(?:out|err)>:",
        r"\(\w{1,40} pid=\d{1,9}[^)]{0,40}\)",
        r"\[?\d{4}[-/]\d\d[-/]\d\d[t ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:z|[+-]\d\d:?\d\d)?\]?:?",
        r"\[?\b\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?",
        r"\b[a-z][\w-]{0,40}[-_]\d{1,2} {1,8}\|(?= )",
        r"\b\d{1,3}%\|[^|]{0,200}\|(?: ?[\d.]{1,12}\w?/[\d.]{1,12}\w? \[[^\]]{0,200}\])?",
        r"(?<!\S)>{1,3}(?!\S)|(?<!\d)\*\*|\*\*(?!\d)|\\n(?!v(?:idia|rtc|cuda|jit))",
    )
)
# Slurm's task number and syslog's header, which are told from the text only by their place.
_LINE_PREFIX = r"(?m)^(?: {0,4}\d{1,4}|[a-z]{3} [ \d]\d \d\d:\d\d:\d\d \S{1,80} \S{1,80}): "
# Stock sentences and harmless warnings, whose words would otherwise count as evidence.
_BOILERPLATE = "|".join(
    (
        r"this error may appear if you passed in a non-contiguous input",
        r"cuda kernel errors might be asynchronously reported.{0,80}?incorrect",
        r"you can try to repro this exception.{0,160}?when reporting this issue",
        r"unable to register cu\w+ factory.{0,100}?registered",
        r"could not load dynamic library '(?:lib)?nvinfer.{0,160}?(?:directory|not found)",
        r"if reserved (?:but unallocated )?memory is.{0,140}?fragmentation",
        r"see documentation for memory management(?: and pytorch_cuda_alloc_conf)?",
        r"model was trained with (?=torch)|(?<=torch) [\w.+]{3,20}, yours is|unless you revert torch to \S+",
        r"for debugging consider passing cuda_launch_blocking=1",
        r"(?:steps|code|script|how) to reproduce(?: the (?:behaviou?r|issue|problem|bug))?|#+ (?:to )?reproduc\w+",
        r"(?:#+ |provide an? )minimal,? reproducible example|reproducible (?:test case|in)",
        r"allocator \(\w+\) ran out of memory trying to allocate [^ ]+ with freed_by_count=\d+\. the caller indicates"
        r" that this is not a failure",
    )
)


@functools.cache
def pattern(expression: str) -> re.Pattern[str]:
    """Compile on first use and keep: a short run needs few of the patterns, and `re`'s cache is shared and small."""
    return re.compile(expression)


def first(text: str, *expressions: str) -> str | None:
    """What the first of the expressions that matches captures."""
    return next((match[1] for expression in expressions if (match := pattern(expression).search(text))), None)


def amount(size: float) -> str:
    """A number of bytes in words."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:.{int(size < 10 * 2**20)}f} MiB"
    return f"{size / 2**10:.0f} KiB" if size >= 2**10 else f"{size:.0f} B"


def searchable(text: str) -> str:
    """Without spaces and underscores, a phrase is found in camel case too, and where a console has wrapped a word."""
    return text.replace(" ", "").replace("_", "").replace("|", "")


def normalise(text: str) -> str:
    return flatten(clean(text))


def clean(text: str) -> str:
    """The first half of `normalise`: lower case with no markup, but with its lines."""
    text = pattern(_BACKSLASHED).sub(lambda match: match[2] or chr(int(match[1], 16)), text)
    text = pattern(r"&#?\w{2,8};").sub(lambda match: html.unescape(match[0]), pattern(_TAGS).sub(" ", text))
    text = pattern(_LINKS).sub(" ", text)
    text = pattern(_INVISIBLE).sub("", pattern(_ESCAPES).sub("", text.replace("\r\n", "\n")))
    text = _in_english(pattern(_BOX).sub(" ", text))
    return pattern(_LINE_PREFIX).sub("", text.translate(_PUNCTUATION).lower())


def _in_english(text: str) -> str:
    """Chinese puts no space around a name or a number, so what the glossary lacks becomes one."""
    if not pattern(_CHINESE).search(text):
        return text
    words = list(GLOSSARY.values())
    phrases = "|".join(f"({phrase})" for phrase in GLOSSARY)
    text = pattern(phrases).sub(lambda match: f" {words[(match.lastindex or 1) - 1]} ", text)
    return pattern(" {2,}").sub(" ", pattern(_CHINESE).sub(" ", text.replace("\u3002", ". ")))


def flatten(text: str) -> str:
    """The second half of `normalise`."""
    text = pattern(_DECORATION).sub(" ", " ".join(text.split()))
    return " ".join(pattern(_BOILERPLATE).sub("", " ".join(text.split())).split())
