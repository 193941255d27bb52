"""Conversion of LaTeX to MathML, for the formulas that a browser displays without loss."""

import re
import unicodedata
from collections import Counter
from html import unescape
from xml.etree.ElementTree import Element, SubElement, tostring

from latex2mathml.converter import convert_to_element

# Commands that hide or strike out their argument, and text that latex2mathml would parse as an entity.
_UNSUPPORTED_LATEX = re.compile(r"cancel|phantom|\\sout|&#?\w+;")
_TAG_COMMAND = re.compile(r"\\tag(?P<star>\*?)\s*\{(?P<label>[^{}$]*)\}")
_TEXT_COMMAND = re.compile(r"\\(?:text|mbox)[a-z]*\s*\{[^{}]*\}")
# Commands and layout arguments, whose letters and digits are not displayed.
_COMMAND = re.compile(
    r"\\begin\{array\}\{[lcr| ]*\}|\\(?:begin|end)\{\w+\*?\}|\\\\(?:\[\d\w\w\])?|\\(?:[A-Za-z]+|.)", re.DOTALL
)
# Math mode ignores spaces, which would join two words or two numbers.
_SIGNIFICANT_SPACE = re.compile(
    r"(?<=[^\W\d_]{3})\s+(?=\w)|(?<=\w)\s+(?=[^\W\d_]{3})|(?<=\d)(?<![_^]\d)\s+(?=\d)"
)
_LINE_BREAK_OPERATORS = set("=+\u2212\u00d7<>≤≥≠≈≡→⇒⟹")


def convert_formula(latex: str, display: str) -> str | None:
    """Return `latex` as MathML, or None if it is invalid or a letter, digit or symbol would be lost.

    Args:
        latex: The formula, without its delimiters.
        display: "inline" or "block".
    """
    latex = _TAG_COMMAND.sub(_format_tag, latex)
    if _UNSUPPORTED_LATEX.search(latex) or r"\tag" in latex:
        return None
    if _SIGNIFICANT_SPACE.search(_COMMAND.sub("#", _TEXT_COMMAND.sub("#", latex))):
        return None
    try:
        (row,) = convert_to_element(_normalize_latex(latex), display=display)
    except Exception:  # latex2mathml's exception classes have no common base class.
        return None
    for element in row.iter():
        element.text = unescape(element.text or "")
        if element.tag == "menclose":  # Only Firefox draws it, so the style sheet draws the box.
            element.tag = "mrow"
        if element.tag == "mtext":
            element.text = re.sub(r"\\([$%&#_{}])", r"\1", element.text)
    text = "".join(row.itertext())
    # A backslash remains from an unknown command, and U+29F8 from a \not that has no negated symbol.
    if (
        "\\" in text
        or "\u29f8" in text
        or _count_characters(_COMMAND.sub("", latex)) - _count_characters(text)
    ):
        return None
    return f'<span class="formula {display}">{"".join(map(_serialize_part, _split_row(row)))}</span>'


def _format_tag(match: re.Match[str]) -> str:
    """Return an equation number as text between wide spaces, without which it would read as a factor."""
    label = match["label"] if match["star"] else f"({match['label']})"
    return rf"\qquad\text{{{label}}}\quad "


def _normalize_latex(latex: str) -> str:
    """Rewrite the constructs that latex2mathml truncates, numbers or converts incorrectly."""
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)
    latex = re.sub(r"\\not\s*=", r"\\neq ", latex)
    return re.sub(r"(\\(?:begin|end))\{align(?:ed)?\}", r"\1{align*}", latex)


def _count_characters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def _split_row(row: Element) -> list[Element]:
    """Split `row` after each binary operator, because browsers do not wrap a MathML row."""
    parts = [Element("mrow")]
    for element in row:
        if element.get("linebreak") == "newline":
            parts += [Element("br"), Element("mrow")]
            continue
        parts[-1].append(element)
        if element.text in _LINE_BREAK_OPERATORS and len(parts[-1]) > 1:
            # With a successor, the operator keeps its infix spacing.
            SubElement(parts[-1], "mrow")
            parts.append(Element("mrow"))
    return parts


def _serialize_part(part: Element) -> str:
    """Give each part its own `math` element, because Firefox does not wrap between the children of one."""
    if part.tag == "br":
        return '<span class="line-break"></span>'
    return f"<math>{tostring(part, 'unicode', short_empty_elements=False)}</math>"
