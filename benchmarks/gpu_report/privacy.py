"""Keeping secrets, user names and host names off a page that is meant to be made public."""

import getpass
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_SECRET = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|KEY|_PAT$", re.IGNORECASE)
_NAMES_SOMEONE = re.compile(r"USER|LOGNAME|EMAIL|ACCOUNT|HOST|NODE|ADDR|CLUSTER|DOMAIN|POD_", re.IGNORECASE)
_URL_LOGIN_AND_HOST = re.compile(r"(?<=://)[^\s/'\"]+")
_ADDRESS = re.compile(r"(?<![\w.])(?!127\.)(\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)")
_GPU_ID = re.compile(r"\b(GPU|MIG)-[0-9a-f-]{36}")
# Values that say nothing about anyone, and that the page needs in other places: numbers, versions and switches.
_HARMLESS = re.compile(r"\d+(\.\d+(\.\d[\w.+]*)?)?|true|false|yes|no|on|off", re.IGNORECASE)
_SHORTEST_VALUE = 12  # of any other variable that is hidden


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """No part needs one, and a part that does not have one cannot print it in any form."""
    return {name: value for name, value in variables.items() if not _SECRET.search(name)}


class Censor:
    """Replaces what `variables` and this machine say of their user. `folders` maps further paths to short names."""

    def __init__(self, variables: Mapping[str, str], folders: Mapping[Path, str]) -> None:
        self._secrets = {value for name, value in variables.items() if _SECRET.search(name) and len(value) > 3}
        hidden = {}
        for name, value in variables.items():
            if _NAMES_SOMEONE.search(name):
                hidden |= dict.fromkeys([value, *re.split(r"[\s,;:]+", value)], f"${name}")
            elif len(value) >= _SHORTEST_VALUE:
                hidden[value] = f"${name}"
            for login_and_host in _URL_LOGIN_AND_HOST.findall(value):
                hidden |= dict.fromkeys(re.split("[:@]", login_and_host), f"${name}")
        hidden = {text: label for text, label in hidden.items() if not _HARMLESS.fullmatch(text)}
        host = socket.gethostname()
        hidden |= dict.fromkeys([host, host.partition(".")[0]], "<host>")
        with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither a name nor a home
            hidden[getpass.getuser()] = "<user>"
            hidden[str(Path.home())] = "~"
        hidden |= {sys.prefix: "<python>"} | {str(path): label for path, label in folders.items()}
        self._labels = {text: label for text, label in hidden.items() if len(text) > 1}
        longest_first = "|".join(map(re.escape, sorted(self._labels, key=len, reverse=True)))
        self._hidden = re.compile(rf"(?<![A-Za-z0-9])({longest_first})(?![A-Za-z0-9])")

    def __call__(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "<secret>")
        text = _URL_LOGIN_AND_HOST.sub("<host>", text)
        text = self._hidden.sub(lambda found: self._labels[found[0]], text)
        return _GPU_ID.sub("<gpu>", _ADDRESS.sub("<address>", text))
