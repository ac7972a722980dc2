"""Names and lines from the user's code, as short and harmless text."""

import html
import linecache
import re

_MANGLED = re.compile(r"_ZN?")
_NAME_LENGTH = re.compile(r"L?([0-9]{1,4})")


def printable(text: str) -> str:
    """Spell out what a terminal would obey, or UTF-8 cannot hold: control characters and lone surrogates."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def escaped(text: str) -> str:
    """Safe between tags and in a quoted attribute."""
    return html.escape(printable(text))


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def memory(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:,.1f} KiB"


def code_at(file: str, line: int) -> str:
    """Empty if the file is gone, or never was one."""
    try:
        return clipped(linecache.getline(file, line).strip(), 200)
    except ValueError:  # a name that no file can have
        return ""


def without_folders(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def short_kernel_name(kernel: str) -> str:
    """A mangled C++ name without its namespaces and its arguments. Any other name stays."""
    prefix = _MANGLED.match(kernel)
    if prefix is None:
        return kernel
    name, position = "", prefix.end()
    while length := _NAME_LENGTH.match(kernel, position):
        position = length.end() + int(length[1])
        name = kernel[length.end() : position]
        if prefix[0] == "_Z":  # no namespace, so its parameters' types come next
            break
    return name or kernel
