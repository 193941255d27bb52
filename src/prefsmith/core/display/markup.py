"""Rendering of Markdown, code and LaTeX as sanitized HTML. Embedded HTML and images are escaped."""

import re
from contextlib import suppress
from functools import cache, lru_cache
from html import escape
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_inline import emphasis
from pygments import format as format_tokens
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from prefsmith.core.display.formulas import convert_formula

# Larger inputs are not formatted, which bounds the time that one response can take.
_MAX_MARKDOWN_CHARACTERS = 100_000
_MAX_CODE_CHARACTERS = 10_000
_MAX_BRACKET_COUNT = 2000
# A $ with a space on its inner side or a word on its outer side is a currency sign or a shell variable.
_FORMULA = re.compile(
    r"\$\$(?P<block_dollars>[^`]{1,2000}?)\$\$"
    r"|\\\[(?P<block_brackets>[^`]{1,2000}?)\\\]"
    r"|\\\((?P<inline_parentheses>[^`]{1,2000}?)\\\)"
    r"|\$(?!\s)(?P<inline_dollars>(?:\\[^`\n]|[^\\$`\n]){1,300})(?<!\s)\$(?![A-Za-z0-9{(])"
)
# Characters that are not emphasis or a formula's delimiter, as in 2*3*4, __init__ and \$.
_LITERAL_MARKER = re.compile(r"_+|(?<=[A-Za-z0-9)])\*+(?=[A-Za-z0-9(])|\\\$")
# A table's parser unescapes \|, which would turn a formula's norm into an absolute value.
_ESCAPED_PIPE_OR_FORMULA = re.compile(rf"\\\||({_FORMULA.pattern})")
# Kana, ideographs and Hangul, whose words have no space before or after a quotation mark or a bracket.
_CJK_CHARACTER = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
# The destination in [label](URL), after HTML escaping.
_LINK_URL = re.compile(r"(?<=\]\()https?://[^\s()\[\]]+(?=\))")
_TEXT_TAGS = (
    "p br hr h3 h4 h5 h6 em strong s a ul ol li blockquote pre code div small span table thead tbody tr th td"
)
_MATH_TAGS = (
    "math mrow mi mn mo ms mtext mspace msub msup msubsup mfrac msqrt mroot mover munder munderover "
    "mtable mtr mtd mstyle mpadded"
)
_SANITIZER = nh3.Cleaner(
    tags={*_TEXT_TAGS.split(), *_MATH_TAGS.split()},
    attributes={
        "a": {"href"},
        "mrow": {"notation"},
        "mspace": {"linebreak", "width"},
        "span": {"class"},
        "*": {"display", "stretchy", "fence", "form", "mathvariant", "accent", "linethickness"},
    },
    url_schemes={"http", "https"},
    url_relative="deny",
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


@lru_cache(maxsize=256)
def render_markdown(text: str) -> str:
    """Return `text` as sanitized HTML, with highlighted code and formulas as MathML."""
    if len(text) > _MAX_MARKDOWN_CHARACTERS or text.count("[") > _MAX_BRACKET_COUNT:
        return render_plain_text(text)
    parser = _build_parser(with_tables=not _has_excess_cells(text))
    tokens = parser.parse(text)
    # The parser discards the text beyond its nesting limit.
    if any(token.level + 1 >= parser.options["maxNesting"] for token in tokens):
        return render_plain_text(text)
    html = parser.renderer.render(tokens, parser.options, {})
    # Demote headings by two levels, so that they rank below the page's headings.
    html = re.sub(r"<(/?)h([1-6])>", lambda tag: f"<{tag[1]}h{min(6, int(tag[2]) + 2)}>", html)
    return _SANITIZER.clean(html)


def render_plain_text(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _has_excess_cells(text: str) -> bool:
    """Return whether a table row has more cells than the header, as when a cell has an unescaped `|`.

    Markdown would drop those cells.
    """
    column_count = 0
    for line in text.splitlines():
        row = _ESCAPED_PIPE_OR_FORMULA.sub(lambda match: match[1] or "#", line)
        cell_count = row.strip().strip("|").count("|") + 1
        if "|" in line and "-" in line and not line.strip(" |:-"):
            column_count = cell_count
        elif not line.strip():
            column_count = 0
        elif 0 < column_count < cell_count:
            return True
    return False


def _parse_literal(state: Any, silent: bool) -> bool:
    if match := _LITERAL_MARKER.match(state.src, state.pos, state.posMax):
        if not silent:
            is_price = match[0] == r"\$" and state.src[match.end() : match.end() + 1].isdigit()
            state.pending += "$" if is_price else match[0]
        state.pos = match.end()
    return bool(match)


def _parse_emphasis(state: Any, silent: bool) -> bool:
    """Parse as CommonMark does, except that `**` between punctuation and a CJK character is a delimiter."""
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start].strip(), state.src[state.pos : state.pos + 1].strip()
    if (marker_count := state.pos - start) > 1 and before and after:
        for delimiter in state.delimiters[-marker_count:]:
            delimiter.open |= bool(_CJK_CHARACTER.match(before))
            delimiter.close |= bool(_CJK_CHARACTER.match(after))
    return True


def _highlight_code(code: str, language: str) -> str:
    with suppress(ClassNotFound):
        if len(code) <= _MAX_CODE_CHARACTERS:
            tokens = list(get_lexer_by_name(language, stripnl=False).get_tokens(code))
            # Some lexers drop or rewrite the lines that they do not recognize.
            if "".join(text for _, text in tokens) == code:
                return format_tokens(tokens, HtmlFormatter(nowrap=True))
    return escape(code)


def _parse_inline_formula(state: Any, silent: bool) -> bool:
    if not (match := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        _push_formula(state, match)
    state.pos = match.end()
    return True


def _parse_formula_block(state: Any, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a multi-line formula. Otherwise a line that starts with a minus sign would begin a list."""
    start_offset = state.bMarks[start_line] + state.tShift[start_line]
    match = _FORMULA.match(state.src, start_offset, state.eMarks[end_line - 1])
    if not match or "\n" not in match[0] or "\n>" in match[0]:
        return False
    last_line = start_line + match[0].count("\n")
    trailing_text = state.src[match.end() : state.eMarks[last_line]].strip()
    if trailing_text not in ("", ".", ",", ";"):
        return False
    if not silent:
        _push_formula(state, match, trailing_text)
        state.line = last_line + 1
    return True


def _push_formula(state: Any, match: re.Match[str], trailing_text: str = "") -> None:
    token = state.push("formula", "", 0)
    token.content = match[str(match.lastgroup)] + trailing_text
    token.markup = match[0] + trailing_text
    token.info = "block" if match.lastgroup in ("block_dollars", "block_brackets") else "inline"


def _render_formula(_: Any, tokens: Any, index: int, *_args: Any) -> str:
    token = tokens[index]
    return convert_formula(token.content, token.info) or escape(token.markup).replace("\n", "<br>")


def _render_fence(_: Any, tokens: Any, index: int, *_args: Any) -> str:
    """Render a code block below the rest of its opening line, which is a language name or more code."""
    info = tokens[index].info.strip()
    caption = f"<small>{escape(info)}\n</small>" if info else ""
    return (
        f"<pre>{caption}<code>{_highlight_code(tokens[index].content, info.partition(' ')[0])}</code></pre>"
    )


def _render_list_item(_: Any, tokens: Any, index: int, *_args: Any) -> str:
    """Render the marker as text, because a browser would renumber it, or replace a sign with a bullet."""
    marker = tokens[index].info + tokens[index].markup.replace("*", "•")
    return f"<li><span>{marker} </span><div>"


def _render_text(_: Any, tokens: Any, index: int, *_args: Any) -> str:
    return _LINK_URL.sub(r'<a href="\g<0>">\g<0></a>', escape(tokens[index].content))


@cache
def _build_parser(with_tables: bool) -> MarkdownIt:
    """Return a parser without the rules that hide text, because annotators have to see all of it."""
    parser: Any = MarkdownIt("js-default", {"breaks": True})
    parser.inline.ruler.before("escape", "formula", _parse_inline_formula)
    parser.inline.ruler.before("emphasis", "literal", _parse_literal)
    parser.inline.ruler.at("emphasis", _parse_emphasis)
    parser.block.ruler.before("fence", "formula", _parse_formula_block, {"alt": ["paragraph"]})
    parser.disable(["reference", "escape", "entity", "link", "image", "autolink"])
    if not with_tables:
        parser.disable("table")
    parser.add_render_rule("formula", _render_formula)
    parser.add_render_rule("fence", _render_fence)
    parser.add_render_rule("list_item_open", _render_list_item)
    parser.add_render_rule("list_item_close", lambda *_: "</div></li>")
    parser.add_render_rule("text", _render_text)
    return parser
