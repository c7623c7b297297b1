"""A conversation as a query's input: a list of `{role, content}`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_ROLE = re.compile(r"[a-z_]{1,32}")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_FORM = "a message is {role: ..., content: ...}, with text as its content"


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(value: Any) -> list[tuple[str, str]]:
    """Each message's role and text. A content may also be a list of text parts, as OpenAI's API allows."""
    messages = []
    for number, message in enumerate(value, 1):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {number} is a {type(message).__name__}; {_FORM}")
        if others := [key for key, item in message.items() if key not in ("role", "content") and item is not None]:
            raise ValueError(f"message {number} has {others[0]!r:.50}, which would be lost; {_FORM}")
        role, content = message.get("role"), message.get("content")
        if not (isinstance(role, str) and _ROLE.fullmatch(role)):  # The template writes it as it is.
            raise _bad_role(number, role)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ValueError(f"the content of message {number} is no text; {_FORM}")
        messages.append((role, content))
    return messages


def check_roles(roles: Sequence[str], template: str) -> None:
    """Any but a usual role must be one that the chat template names. Many would drop or garble a mistyped one."""
    for number, role in enumerate(roles, 1):
        if role not in _USUAL_ROLES and not re.search(f"['\"]{role}['\"]", template):
            raise _bad_role(number, role)


def _bad_role(number: int, role: Any) -> ValueError:
    return ValueError(f"message {number} has the role {role!r:.50}; use one of {', '.join(_USUAL_ROLES)}")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
