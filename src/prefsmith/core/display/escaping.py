"""Makes untrusted text safe to print."""


def escape_controls(text: str) -> str:
    """Escape the non-printable characters of `text`, which can contain names from the data."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
