"""Text on its way to a log or a run record, without the credentials in it."""

import os
import re
from urllib.parse import unquote

_SECRET_NAME = re.compile("SECRET|TOKEN|PASSW|_KEY|AUTH_STRING")
_USER = re.compile(r"(?<=://)([^/\s]*)@")
_QUERY = re.compile(r"(?<=[?&])([\w.-]+=)[^&\s\"']+")
_SHORTEST = 8  # a shorter value, such as that of TOKENIZERS_PARALLELISM, would match ordinary words


def redacted(text: str) -> str:
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper())}
    secrets |= {user.partition(":")[2] for value in os.environ.values() for user in _USER.findall(value)}
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _QUERY.sub(r"\1***", _USER.sub("", text))
