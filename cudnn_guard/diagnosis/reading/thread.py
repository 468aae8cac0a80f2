"""Split an issue thread by speaker, so that only the asker's posts describe the failure."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudnn_guard.diagnosis.text import first, pattern

_ASKER = r"asker|op|original poster|reporter|(?:issue )?author|opener"
_ROLE = rf"(?:{_ASKER}|maintainer|contributor|collaborator|commenter)(?: ?\d{{1,3}})?"
_NAME = r"[*\[@]{0,3}([\w.-]{1,40})(?:\[bot\])?[*\]]{0,2}(?: ?\([^()\n]{1,100}\))?"
# Each captures the speaker. A role that is not alone on its line needs brackets: `pip show` prints "Author: ...".
_HEADERS = (
    rf"[#*=\- ]{{0,12}}\[?({_ROLE})(?:\]:?|[*:=\- ]{{0,12}}$)",
    r"\**(asker|op|maintainer)\**:",
    rf"{_NAME} +(?:description|comment|review(?: thread)?) +\d{{4}}-\d\d-\d\d",
    rf"[#\- ]{{0,6}}{_NAME} (?:(?:commented|opened (?:this|on))\b.{{0,60}}|(?:wrote|replied|said)(?: on .{{1,40}})?:)$",
    rf"[#\-\[ ]{{0,6}}(?:comment|reply|post)(?: #?\d+)? (?:by|from) {_NAME}.{{0,60}}$",
    r"author:\t([\w.-]{1,40})$",  # `gh issue view --comments`
)
_ANY_LABEL = r"\[([a-z][\w -]{0,24})\]:?$"  # a speaker only in a text that also has "[asker]"
_OPENS = r" description |opened "
_JOINS = r"\bsame (?:\w+ )?(?:problem|issue|error|here)|\bme too\b|\bi (?:also|too)\b|\bsimilar (?:problem|issue|error)"
_LONGEST_TITLE = 300


@dataclass(frozen=True)
class Post:
    """One speaker's turn."""

    by_asker: bool
    text: str


def split_posts(text: str) -> list[Post]:
    """The posts of a cleaned text. A log, or a thread that names no speakers, is one post by the asker."""
    forms = (*_HEADERS, _ANY_LABEL) if pattern(rf"(?m)^\[(?:{_ASKER})\]").search(text) else _HEADERS
    headers = list(pattern(rf"(?m)^(?:{'|'.join(forms)})").finditer(text))
    if not headers:
        return [Post(True, text)]
    opening = text[: headers[0].start()]
    speakers = [header[header.lastindex or 0] for header in headers]
    askers = {speaker for speaker in speakers if pattern(_ASKER).fullmatch(speaker)}
    opens = pattern(_OPENS).search(headers[0][0]) or len(opening) < _LONGEST_TITLE
    if not askers and opens and not pattern(_ROLE).fullmatch(speakers[0]):
        askers = {speakers[0]}
    posts = [Post(True, opening)]
    ends = [*(header.start() for header in headers[1:]), len(text)]
    for header, speaker, end in zip(headers, speakers, ends, strict=True):
        body = text[header.end() : end]
        by_asker = speaker in askers if askers else _answers(posts[-1], speaker, body)
        posts.append(Post(by_asker, body))
    return list(_without_quotes(posts))


def year_opened(text: str) -> int | None:
    """From the first dated header of a cleaned thread. A log's own dates may be those of a build."""
    year = first(text, r"(?m)^\S{1,60} +(?:description +|(?:commented|opened)\b.{0,40}?\b)(20\d\d)\b")
    return int(year) if year else None


def _answers(previous: Post, speaker: str, body: str) -> bool:
    """Where the asker has no name, a post that answers a reply's question is taken for theirs."""
    is_other = pattern(_ROLE).fullmatch(speaker) or pattern(_JOINS).search(body)
    return not previous.by_asker and "?" in previous.text and not is_other


def _without_quotes(posts: list[Post]) -> Iterator[Post]:
    """People also quote their own logs, so a line is dropped only if an earlier post has it."""
    said: set[str] = set()
    for post in posts:
        lines = [line for line in post.text.split("\n") if not (line[:1] == ">" and line.strip("> ") in said)]
        said.update(line.strip("> ") for line in lines)
        yield replace(post, text="\n".join(lines))
