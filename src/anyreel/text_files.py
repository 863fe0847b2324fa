"""Reads text files in the encodings that editors and shells save them in."""

import codecs
import re
from os import PathLike
from pathlib import Path

from anyreel.errors import SettingsError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | PathLike[str], what: str) -> str:
    """The file's text with plain newlines. `what` names it in errors ("config file")."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise SettingsError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(
            f"Line {line} of the {what} {path} is not valid {encoding.upper()}. Save the file as UTF-8."
        ) from None
    # Joined files carry a byte order mark at each seam, and DOS tools end a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if "\0" in text:
        raise SettingsError(f"The {what} {path} is not a text file. Save it as plain UTF-8 text.")
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Only UTF-16 puts zero bytes in text: the high half of each space, newline and Latin letter.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if even + odd > 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
