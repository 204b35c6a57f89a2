"""The escaping rule for all text that is displayed: in a terminal, a report or a figure."""

import unicodedata

# Controls (C0, DEL, C1), format characters (bidirectional overrides, zero-width characters),
# surrogates, and the line and paragraph separators.
_ESCAPED_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# Persian, Indic scripts and emoji need these two format characters.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"


def escape_line(text: str) -> str:
    r"""Returns `text` as one line, with each control character spelled out, as in `\x1b` or `\n`.

    Backslashes are unchanged, so escaping twice equals escaping once.
    """
    return text if text.isprintable() else "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if unicodedata.category(character) in _ESCAPED_CATEGORIES and character not in _JOINERS:
        return character.encode("unicode_escape").decode()
    return character
