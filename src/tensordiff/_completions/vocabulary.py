"""From the text or the bytes that a server gives of a token to its id."""

from __future__ import annotations

from collections.abc import Mapping

from tensordiff._tensor.logged import Token

# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [octet for octet in range(256) if octet not in _PRINTABLE]
_AS_CHARACTERS = {octet: 0x100 + at for at, octet in enumerate(_UNPRINTABLE)}
_PART_OF_A_CHARACTER = "\ufffd"
_SPACE_OF_SENTENCEPIECE = "\u2581"
NAMELESS = Token(_PART_OF_A_CHARACTER.encode())


class Vocabulary:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._is_byte_level = _SPACE_OF_SENTENCEPIECE not in ids and chr(_AS_CHARACTERS[32]) in ids

    def id_of(self, token: Token) -> int | None:
        if token.id is not None or not is_spelled_out(token):
            return token.id
        text = token.spelling.decode(errors="replace")
        if self._is_byte_level:
            spellings = [token.spelling.decode("latin-1").translate(_AS_CHARACTERS), text]
        else:
            is_whole = _PART_OF_A_CHARACTER not in text
            spellings = [text.replace(" ", _SPACE_OF_SENTENCEPIECE), text] if is_whole else []
            spellings += [f"<0x{token.spelling[0]:02X}>"] if len(token.spelling) == 1 else []
        return next((self._ids[each] for each in spellings if each in self._ids), None)

    def spelling_of(self, number: int) -> str | None:
        return next((text for text, each in self._ids.items() if each == number), None)


def as_if_decoded(token: Token) -> Token:
    """As a server gives it that writes U+FFFD for any part of a character."""
    is_a_part = _PART_OF_A_CHARACTER in token.spelling.decode(errors="replace")
    return NAMELESS if is_a_part else token


def is_spelled_out(token: Token) -> bool:
    """Without its bytes, a token that holds a part of a character could be any such token."""
    return bool(token.spelling) and _PART_OF_A_CHARACTER.encode() not in token.spelling
