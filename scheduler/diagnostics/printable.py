"""Escapes names for display. They come from the user's file, and must not be able to control a terminal."""


def printable(text: str) -> str:
    """Returns the text with control codes, line breaks and marks that reorder text escaped as Python escapes them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
