"""Takes secrets out of text that will be logged or pasted in public."""

from __future__ import annotations

import re

_MARK = "<redacted>"

_TOKENS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        hf_[A-Za-z0-9]{16,}                             # Hugging Face
      | sk-[\w-]{16,} | [sr]k_(?:live|test)_\w{16,}     # OpenAI and Anthropic; Stripe
      | (?:AKIA|ASIA)[A-Z0-9]{16}                       # AWS
      | gh[pousr]_\w{20,} | github_pat_\w{20,} | glpat-[\w-]{16,}
      | xox[abeprs]-[\w-]{10,}                          # Slack
      | AIza[\w-]{30,} | ya29\.[\w-]{20,}               # Google
      | nvapi-[\w-]{20,} | pypi-[\w-]{50,} | wandb_v1_\w{20,}
      | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*        # JSON Web Token
    )""",
    re.VERBOSE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)", re.DOTALL)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)")
_AUTHORIZATION = re.compile(
    r"""(?i)(\bauthorization["']?[ \t]*[:=][ \t]*["']?(?:\w+[ ])?|\bbearer[ ](?=\S{12}))[\w.~+/=-]+"""
)

# The name must end in one of these words. `max_tokens`, `token_ids`, `pad_token` and attention's `key` are no secrets.
_NAME = r"""(?:
    (?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!cls_)(?<!sep_)(?<!mask_)(?<!per_)token
  | secret | password | passwd | passphrase | credentials? | (?<![a-z])(?:auth|pass(?==)|sig(?==)) | [_-]pwd
  | (?<=[?&-])signature | (?:api|access|secret|private|account|license|auth|wandb)[_-]?key(?:[_-]?id)? | (?-i:_KEY)
)"""
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|["']?[^\s"',;&)}]+)"""
_PAIR = re.compile(
    rf"""({_NAME}["']?[ \t]*[:=][ \t]*|(?<![\w-])--[\w-]{{0,40}}{_NAME}[ ](?!-))(?!(?:None|True|False)\b){_VALUE}""",
    re.VERBOSE | re.IGNORECASE,
)


def redact(text: str) -> str:
    """Replace access tokens, private keys, credentials in URLs and the values of secret-looking names."""
    for pattern in (_PRIVATE_KEY, _URL_CREDENTIALS, _TOKENS):
        text = pattern.sub(_MARK, text)
    for pattern in (_AUTHORIZATION, _PAIR):
        text = pattern.sub(rf"\1{_MARK}", text)
    return text
