"""Turn a stream of bytes in an unknown encoding into UTF-8."""

from __future__ import annotations

import codecs

_SAMPLE = 256
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Transcoder:
    """Converts UTF-16 and UTF-32, and passes on everything else, since the messages that matter are ASCII."""

    def __init__(self) -> None:
        self._start: bytes | None = b""  # held back until there is enough to tell the encoding
        self._decoder: codecs.IncrementalDecoder | None = None

    def convert(self, chunk: bytes) -> bytes:
        if self._start is not None:
            self._start += chunk
            if len(self._start) < _SAMPLE:
                return b""
            chunk, self._start = self._start, None
            self._decoder = _decoder_for(chunk)
        return _to_utf8(chunk, self._decoder)

    def held_back(self) -> bytes:
        return _to_utf8(self._start, _decoder_for(self._start)) if self._start else b""


def to_text(data: bytes) -> str:
    """Read UTF-8, and take the bytes that are not for Windows' code page, with its curly quotes and hard spaces."""
    text = data.decode("utf-8-sig", "surrogateescape")
    return text.translate(_STRAY_BYTES)


_STRAY_BYTES = {
    **dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd"),
    **{0xDC00 + byte: bytes([byte]).decode("cp1252") for byte in b"\x91\x92\x93\x94\xa0\xd7"},
}


def _decoder_for(start: bytes) -> codecs.IncrementalDecoder | None:
    encoding = next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)
    return codecs.getincrementaldecoder(encoding)("replace") if encoding else None


def _to_utf8(chunk: bytes, decoder: codecs.IncrementalDecoder | None) -> bytes:
    # Without its zero bytes, ASCII text in UTF-16 is UTF-8. That serves a log that has no mark, or changes its
    # encoding midway, as it does when PowerShell appends to it.
    return (decoder.decode(chunk).encode() if decoder else chunk).replace(b"\0", b"")
