"""From JSON Schema's regular expressions, which are JavaScript's, to llguidance's, which are Rust's."""

import re
from collections.abc import Collection, Iterator

ANY_CHARACTER = r"[\x{0}-\x{10FFFF}]"
NO_CHARACTER = r"[^\x{0}-\x{10FFFF}]"
NOT_LINE_BREAK = r"[^\n\r\x{2028}\x{2029}]"
SPACES = r"\t-\r\x{20}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}"
CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": SPACES}
CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0"}
ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}

ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|0\d*|.)"
GROUP = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-z]*[:)])?)?"
REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})[?+]?"
PIECE = re.compile(rf"{ESCAPE}|\[(?:\\.|[^\]\\])*\]|{GROUP}|{REPEAT}|.", re.DOTALL)
MEMBER = re.compile(rf"{ESCAPE}|.", re.DOTALL)


def translated(pattern: str) -> str:
    """Returns a pattern that finds the same strings. Raises a ValueError that names a piece with no equivalent."""
    return "".join(_piece(piece) for piece in PIECE.findall(pattern))


def conjuncts(pattern: str) -> list[str]:
    """Splits `^(?=a)(?=b)c` into `^(?:a)`, `^(?:b)` and `^c`, which must all be found. Others are left whole."""
    if not pattern.startswith("^(?="):
        return [pattern]
    pieces = list(_outermost(pattern[1:]))
    if "|" in pieces:
        return [pattern]
    lookaheads = []
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=True):
        if not piece.startswith("(?=") or re.fullmatch(REPEAT, following):
            break
        lookaheads.append("^(?:" + piece.removeprefix("(?="))
    return [*lookaheads, "^" + "".join(pieces[len(lookaheads) :])]


def none_of(strings: Collection[str]) -> str:
    """Returns a pattern, in llguidance's syntax, that finds every string but these."""
    following: dict[str, set[str]] = {}
    for string in strings:
        for length in range(len(string) + 1):
            following.setdefault(string[:length], set()).update(string[length : length + 1])
    options = []
    for prefix, characters in following.items():
        other = f"[^{_literal(''.join(sorted(characters)))}]" if characters else ANY_CHARACTER
        ending = "" if prefix in strings else "?"
        options.append(f"{_literal(prefix)}(?:{other}{ANY_CHARACTER}*){ending}")
    return f"^(?:{'|'.join(options)})$"


def _outermost(pattern: str) -> Iterator[str]:
    """Yields a pattern's pieces, with each group as one."""
    depth = 0
    group = ""
    for piece in PIECE.findall(pattern):
        group += piece
        if piece.startswith("("):
            depth += 1
        if piece.endswith(")") and not piece.startswith("\\"):
            depth -= 1
        if depth == 0:
            yield group
            group = ""
    yield group


def _piece(piece: str) -> str:
    if piece in ANCHORS:
        return ANCHORS[piece]
    if piece in ("(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B"):
        raise ValueError(f"{piece} is not implemented")
    if piece in ("[", "\\", "(?"):
        raise ValueError(f"{piece} is left open")
    if piece == ".":
        return NOT_LINE_BREAK
    if piece in ("^", "$", "|", ")", "(?i)", "(?i:"):
        return piece
    if piece.startswith("("):
        if piece not in ("(", "(?:") and not piece.endswith(">"):
            raise ValueError(f"{piece} is not implemented")
        return "(?:"
    if piece.startswith("["):
        return _bracketed(piece[1:-1])
    if re.fullmatch(REPEAT, piece):
        if len(piece) > 1 and piece.endswith("+"):
            raise ValueError(f"the possessive {piece} is not implemented")
        return piece
    return _class(piece) or _literal(_character(piece))


def _bracketed(inside: str) -> str:
    if not inside:
        return NO_CHARACTER
    if inside == "^":
        return ANY_CHARACTER
    members = MEMBER.findall(inside.removeprefix("^"))
    written = "^" if inside.startswith("^") else ""
    position = 0
    while position < len(members):
        first, *rest = members[position : position + 3]
        if len(rest) == 2 and rest[0] == "-" and not _class(first) and not _class(rest[1]):
            written += f"{_literal(_character(first))}-{_literal(_character(rest[1]))}"
            position += 3
        else:
            written += _class(first) or _literal(_character(first))
            position += 1
    return f"[{written}]"


def _class(piece: str) -> str | None:
    """Returns the class that an escape such as `\\d` stands for."""
    if piece.startswith((r"\p{", r"\P{")):
        return piece
    if len(piece) == 2 and piece[1].lower() in CLASSES:
        negation = "^" if piece[1].isupper() else ""
        return f"[{negation}{CLASSES[piece[1].lower()]}]"
    return None


def _character(piece: str) -> str:
    """Returns the character that a piece stands for."""
    if len(piece) == 1:
        return piece
    escaped = piece[1:]
    if escaped in CONTROLS:
        return CONTROLS[escaped]
    if len(escaped) == 1 and not escaped.isalnum():
        return escaped
    if len(escaped) == 2 and escaped[0] == "c":
        return chr(ord(escaped[1]) % 32)
    if re.fullmatch(r"u\w{4}\\u\w{4}", escaped):
        return bytes.fromhex(piece.replace(r"\u", "")).decode("utf-16-be")
    if re.fullmatch(r"[ux]\{?[0-9a-fA-F]{1,6}\}?", escaped):
        return chr(int(escaped[1:].strip("{}"), 16))
    raise ValueError(f"{piece!r} is not implemented")


def _literal(text: str) -> str:
    return "".join(
        character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):X}}}" for character in text
    )
