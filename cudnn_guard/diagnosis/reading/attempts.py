"""Find what the author of a report has already tried, and how it went. A reply's suggestion is no attempt."""

from __future__ import annotations

from cudnn_guard.diagnosis.text import pattern

_REMEDIES = {
    "split_batch": r"(?:(?:smaller|lower|reduc\w+|decreas\w+|lower\w+|halv\w+) (?:the |my )?"
    r"(?:batch(?:es|[ _]?sizes?)?|(?:image |input )?(?:sizes?|resolution)|images?|inputs?|crops?)"
    r"(?: from \d+)?(?: to \d+| of \d+)?|batch[ _]?size(?: of| to| =|=)? ?[1248]\b)",
    "disable_cudnn": r"(?:cudnn\.enabled ?= ?false|(?:disabl\w+|without|turn\w+ off) cudnn|cudnn (?:is )?(?:off|disabled)"
    r"|enable_cudnn_sdp\(false\))",
    "release_memory": r"empty_cache(?:\(\))?",
}
_FILL = r",? (?:(?:it|this|that|which|and|but|then|everything|training|the error|the problem|the issue) ){0,3}"
_FAILED_AFTER = (
    r"(?:(?:does|did|do)(?: not|n't) (?:help|work|fix|solve|change)|(?:changes|changed|does|did) nothing|still "
    r"|(?:makes|made|has|had) no (?:diff|effect)|also fails|fails too|persists|(?:gives |with )?the same error|no luck)"
)
_FAILED_BEFORE = r"\b(?:no (?:change|difference|luck)|even|still \w+|same error|also \w+|persists) (?:(?:at|with|after|when|if|for|a|i) ){1,3}"
_WORKED_AFTER = (
    r"(?:(?:works|worked|passes|passed|helps|helped|fixe[sd]|solve[sd]|resolve[sd]|cure[sd]|avoid(?:s|ed))\b"
    r"|(?:runs|ran|is|was|are) (?:fine|ok)|(?:goes|went) away|disappear)"
)
_WORKED_BEFORE = (
    r"(?<!not )(?<!n't )\b(?:works|worked|passes|fine|ok|fixed|solved|resolved|goes away|went away|disappear\w+)(?: fine| it| this)? "
    r"(?:(?:at|with|by|after|when|if|for|a|i|setting|using|set) ){0,4}(?:torch\.backends\.(?:cuda\.)?)?"
)
_SUGGESTED = r"(?:try|if|whether|does|did|maybe|should) (?:\w+ )?\S{0,20}$"


def read_attempts(text: str) -> tuple[str | None, tuple[str, ...]]:
    """The remedy that helped, and those that did not."""
    helped, failed = [], []
    for remedy, expression in _REMEDIES.items():
        for match in pattern(expression).finditer(text):
            before, after = text[max(0, match.start() - 60) : match.start()], text[match.end() : match.end() + 60]
            if pattern(_FAILED_BEFORE + "$").search(before) or pattern(_FILL + _FAILED_AFTER).match(after):
                failed.append(remedy)
            elif pattern(_WORKED_BEFORE + "$").search(before) or (
                pattern(_FILL + _WORKED_AFTER).match(after) and not pattern(_SUGGESTED).search(before)
            ):
                helped.append(remedy)
    return next((remedy for remedy in helped if remedy not in failed), None), tuple(dict.fromkeys(failed))
