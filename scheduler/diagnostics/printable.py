"""Names come from the user's file. Whatever displays them must show them, not obey them."""


def printable(text: str) -> str:
    """With control codes, line breaks and marks that reorder text spelled out as Python spells them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
