"""Read a log or a pasted report, and diagnose what it shows."""

from __future__ import annotations

import codecs
from dataclasses import replace

from cudnn_guard.diagnosis import diagnose, symptoms
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.facts import Environment, Facts, Finding
from cudnn_guard.diagnosis.reading import devices, software
from cudnn_guard.diagnosis.reading.asides import drop_other_setups, drop_supposed_errors, drop_working_machines
from cudnn_guard.diagnosis.reading.attempts import read_attempts
from cudnn_guard.diagnosis.reading.decoding import SAMPLE, decoder_for
from cudnn_guard.diagnosis.reading.excerpts import Excerpts, drop_repeats
from cudnn_guard.diagnosis.reading.formats import unwrap_json
from cudnn_guard.diagnosis.reading.operation import read_operation
from cudnn_guard.diagnosis.reading.reporter import read_reporter, read_training
from cudnn_guard.diagnosis.reading.thread import split_posts, year_opened
from cudnn_guard.diagnosis.rules import loader, shows_gpu_error
from cudnn_guard.diagnosis.tables.cures import REMEDIES
from cudnn_guard.diagnosis.tables.signatures import SIGNATURES
from cudnn_guard.diagnosis.text import clean, flatten

__all__ = ["LogReader", "diagnose_log", "has_gpu_error", "read_case"]

_KEYWORDS = (
    *(phrase for signature in SIGNATURES for phrase in signature.phrases),
    *symptoms.KEYWORDS,
    *loader.KEYWORDS,
    *software.KEYWORDS,
    *devices.KEYWORDS,
)


class LogReader:
    """A reader for a log of any length, fed in pieces of any size. It keeps a few MB at most."""

    def __init__(self) -> None:
        self._pending = bytearray()  # until there is a whole sample for the decoder
        self._decoder: codecs.IncrementalDecoder | None = None
        self._excerpts = Excerpts(_KEYWORDS)

    def feed(self, chunk: bytes) -> None:
        self._pending += chunk
        if len(self._pending) >= SAMPLE:
            self._flush()

    def text(self) -> str:
        """What has been fed so far or, of a long log, the parts that can matter."""
        self._flush()
        return self._excerpts.joined()

    def _flush(self) -> None:
        if self._pending:
            self._decoder = self._decoder or decoder_for(bytes(self._pending[:SAMPLE]))
            self._excerpts.add(self._decoder.decode(bytes(self._pending)))
            self._pending.clear()

    def findings(self) -> list[Finding]:
        """The possible causes, best first; empty if the log shows no GPU error."""
        return diagnose_log(self.text())[1]


def diagnose_log(log: str) -> tuple[Facts, list[Finding]]:
    """The facts that a log gives, and the causes of its GPU error. Both are empty if it shows none."""
    case = read_case(log)
    if not shows_gpu_error(case):
        return Facts(), []
    return case.facts, diagnose(case.text, case.facts, case.reporter)


def has_gpu_error(log: str) -> bool:
    """Whether `diagnose_log` would find something, at a small part of its cost."""
    return shows_gpu_error(_bare_case(_cleaned(log)))


def read_case(log: str) -> Case:
    """What the author of a log or a thread says about their own failure."""
    cleaned = _cleaned(log)
    posts = split_posts(cleaned)
    asked = "\n".join(post.text for post in posts if post.by_asker)
    # The error may stand only in a reply that types out a screenshot.
    candidates = map(_bare_case, dict.fromkeys((asked, cleaned)))
    text = next((case.text for case in candidates if shows_gpu_error(case)), "")
    own = drop_other_setups(flatten(drop_working_machines(asked)))
    environment = replace(software.read_software(own), gpus=devices.read_gpus(own), xids=devices.read_xids(text))
    helped, failed = read_attempts(asked)
    facts = Facts(
        environment,
        read_operation(text or own),
        cured_by=next((remedy for action, remedy in REMEDIES.items() if action in helped), None),
        not_cured_by=tuple(dict.fromkeys(remedy for action, remedy in REMEDIES.items() if action in failed)),
        training=read_training(text),
    )
    return Case(text, facts, replace(read_reporter(own), year=year_opened(cleaned), helped=helped, failed=failed))


def _cleaned(log: str) -> str:
    return clean(drop_repeats(unwrap_json(log)))


def _bare_case(cleaned: str) -> Case:
    text = drop_supposed_errors(flatten(cleaned))
    return Case(text, Facts(Environment(xids=devices.read_xids(text))))
