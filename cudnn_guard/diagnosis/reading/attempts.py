"""Find what the author of a report has already tried, and how it went. A reply's suggestion is no attempt."""

from __future__ import annotations

from cudnn_guard.diagnosis.reading.context import follows, precedes
from cudnn_guard.diagnosis.text import WORKS, pattern

_REMEDIES = {
    "split_batch": r"\b(?:smaller|reduc\w+|decreas\w+|lower\w*|halv\w+|half) (?:the |my )?"
    r"(?:batch(?:es|[ _]?sizes?)?|(?:image |input )?(?:sizes?|resolution)|images?|inputs?|crops?)"
    r"(?: from \d+)?(?: to \d+| of \d+)?|batch[ _]?size(?: of| to| as| =|=)? ?[1248]\b",
    "disable_cudnn": r"cudnn\.enabled ?= ?false|\b(?:disabl\w+|without|turn\w+ off) cudnn"
    r"|cudnn (?:is )?(?:off|disabled)|enable_cudnn_sdp\(false\)",
    "release_memory": r"empty_cache(?:\(\))?",
}
_FILL = r",? (?:(?:it|this|that|which|and|but|then|everything|training|the error|the problem|the issue) ){0,3}"
_FAILED_AFTER = (
    rf"{_FILL}(?:(?:does|did|do)(?: not|n't) (?:help|work|fix|solve|change)|(?:changes|changed|does|did) nothing|still "
    r"|(?:makes|made|has|had) no (?:diff|effect)|also fails|fails too|persists|(?:gives |with )?the same error|no luck)"
)
_FAILED_BEFORE = (
    r"\b(?:no (?:change|difference|luck)|even|still \w+|same error|also \w+|persists) "
    r"(?:(?:at|with|after|when|if|for|a|i) ){1,3}(?:torch\.backends\.)?"
)
_HELPED_AFTER = (
    rf"{_FILL}(?:{WORKS}|trains|makes it (?:run|work)|help(?:s|ed)|(?:fix|solv|resolv|cur)e[sd]|avoid(?:s|ed)"
    r"|(?:goes|went) away|disappear\w*)\b"
)
_HELPED_BEFORE = (
    rf"(?<!not )(?<!n't )\b(?:{WORKS}|runs|ran|trains|fine|ok|fixed|solved|resolved|(?:goes|went) away|disappear\w+)"
    r"(?: fine| it| this)? (?:(?:at|with|by|after|when|if|for|a|i|setting|using|set) ){0,4}(?:torch\.[a-z.]+)?"
)
_SUGGESTED = r"\b(?:try|if|whether|does|did|maybe|should) (?:\w+ )?\S{0,20}"


def read_attempts(text: str) -> tuple[str | None, tuple[str, ...]]:
    """The remedy that helped, and those that did not."""
    helped, failed = [], []
    for remedy, expression in _REMEDIES.items():
        for match in pattern(expression).finditer(text):
            if follows(match, _FAILED_BEFORE) or precedes(match, _FAILED_AFTER):
                failed.append(remedy)
            elif follows(match, _HELPED_BEFORE) or (precedes(match, _HELPED_AFTER) and not follows(match, _SUGGESTED)):
                helped.append(remedy)
    return next((remedy for remedy in helped if remedy not in failed), None), tuple(dict.fromkeys(failed))
