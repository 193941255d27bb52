"""Tests of the rendering of Markdown, LaTeX and JSON."""

import random
import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefsmith.core.display.json_format import format_json
from prefsmith.core.display.markup import render_markdown

HTML_FRAGMENTS = ["<script>", "<img src=x onerror=y>", "<", ">", '"']
MARKDOWN_FRAGMENTS = ["![a](http://x/y)", "[a](javascript:y)", "[a](/lead)", "```html\n", "\n", "a"]
LATEX_FRAGMENTS = ["$", "$$", r"\(", r"\)", r"\href{javascript:y}{a}", r"\text{", "}", r"\style{x}{y}"]


@pytest.mark.parametrize(
    ("text", "expected_html"),
    [
        ("**a** and `b`", "<strong>a</strong> and <code>b</code>"),
        ("# Title", "<h3>Title</h3>"),
        ("|a|\n|-|\n|b|", "<td>b</td>"),
        ("```python\ndef f(): pass\n```", '<span class="k">def</span>'),
        ("```nonsense\n<b>\n```", "<code>&lt;b&gt;"),
        (r"So $x^2$.", "<msup><mi>x</mi><mn>2</mn></msup>"),
        ("\\[\n\\frac{a}{b}\n\\]", '"formula block"><math><mrow><mfrac>'),
        ("$$\na\n- b\n$$", 'class="formula block"'),
        (r"\(a < b\)", "<mo>&lt;</mo>"),
        ("It costs $5 or $10.", "It costs $5 or $10."),
        (r"$\frac{$", r"$\frac{$"),
        ("<b>a</b> ![x](http://h/i.png)", '&lt;b&gt;a&lt;/b&gt; ![x](<a href="http://h/i.png"'),
        (r"$a \not= b$", "<mo>≠</mo>"),
        (r"$\boxed{4}$", '<mrow notation="box">'),
        (r"\$5 or \$6", "$5 or $6"),
        (r"$\$5$", "<mi>$</mi><mn>5</mn>"),
        (r"$\text{a <b, 5\%}$", "a&nbsp;&lt;b,&nbsp;5%</mtext>"),
        ("+ 3\n- 4", "<span>+ </span>"),
        ("a\nb", "a<br>"),
        ("这是**重点**内容", "<strong>重点</strong>"),
        ("这是**“重点”**内容**（二）**。", "这是<strong>“重点”</strong>内容<strong>（二）</strong>。"),  # noqa: RUF001
        ("|a|b|\n|-|-|\n|`x | y`|42|", "42"),
        ("|a|b|\n|-|-|\n|`x\\|y`|42|", "<td><code>x|y</code></td>"),
        ("|a|b|\n|-|-|\n|$\\|x\\|$|42|", "‖"),
        (r"$$\begin{aligned}y&=2 \tag{7}\end{aligned}$$", '<mspace width="2em"></mspace><mtext>(7)</mtext>'),
        ("$$p = 50% + 3$$", "<mn>3</mn>"),
        (r"$$\begin{aligned}a&=1\\b&=2\end{aligned}$$", "<mtable"),
        ("\\[\nx\n- y\n\\].", "<mi>y</mi>"),
    ],
)
def test_markdown_code_and_latex_render_as_expected_html(text, expected_html):
    assert expected_html in render_markdown(text)


@pytest.mark.parametrize(
    "text",
    [
        *("2*3*4 = 24 and 5*x + 2*y", "a**2 + b**2", "__init__", "[1]: https://h/source", "a[i](x)"),
        *(r"C:\Users\_x\*.txt", "PATH=$PATH:$HOME/bin", r"$\cancel{3}x$"),
        *("a &lt; b &#65;", r"echo \$a \$b", r"$a \not< b$", r"$\unknown{3}$", "$$5 apples$$", "$1 2$"),
    ],
)
def test_text_that_resembles_markup_is_unchanged(text):
    assert unescape(render_markdown(text)) == f"<p>{text}</p>\n"


@given(
    st.lists(st.sampled_from(HTML_FRAGMENTS + MARKDOWN_FRAGMENTS + LATEX_FRAGMENTS), max_size=12).map("".join)
)
def test_rendered_html_never_runs_scripts_or_loads_resources(text):
    class TagChecker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "img", "style", "iframe", "link", "svg")
            for name, value in attributes:
                assert name != "style" and not name.startswith(("on", "src"))
                assert name != "href" or value.startswith("http")

    TagChecker().feed(render_markdown(text))


def extract_words(text):
    return re.findall(r"[^\W_]+", text)


def test_rendering_preserves_every_word_and_number_in_order():
    templates = [
        *("{n}. {w}", "{n}) {w}", "0{n}.", "{n}. {n}. {n}.", "- {w}", "   * {n}", "> {w}", "## {w} #"),
        *("```{w} {n}", "```python", "```pycon", "```raw", "```", "~~~ {w}", "    {w}", "---", ""),
        *("|{w}|{n}|\n|-|-|", "|{n}|{w}|{n}|", "{w} | {n}", "`{w}` **{n}** ~~{w}~~", "{n}*{n}*{n}"),
        *("&lt; &#{n}; &amp;{w}", "<{w} a='{n}'>", "<!-- {w} -->", "> " * 101 + "{w}"),
        *('[{w}](http://h/{n} "{w}")', "![{w}](http://h/%41{n})", "<http://h/%41>", "[{n}]: http://h/{w}"),
        *(r"\${n} {w} \${n}", "${n} + {n}$ {w}", "${n} {n}$", "$$ {w} {n} $$", "$${n} % {n}$$"),
    ]
    rng = random.Random(0)
    formatted_count = 0
    for _ in range(600):
        text = re.sub(
            r"\{([nw])\}",
            lambda field: (
                str(rng.randrange(2000)) if field[1] == "n" else rng.choice(["alpha", "Über", "北京市"])
            ),
            "\n".join(rng.choices(templates, k=rng.randint(1, 8))),
        )
        html = render_markdown(text)
        formatted_count += not html.startswith("<pre>")
        # Highlighting splits a word into spans. Every other tag separates words.
        displayed_text = unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?span[^>]*>", "", html)))
        assert extract_words(displayed_text) == extract_words(text), text
    assert formatted_count > 400


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (r'{"a":"\u5317,{","a":[1.10,{}]}', '{\n  "a": "北,{",\n  "a": [\n    1.10,\n    {}\n  ]\n}'),
        (r'"\ud83d"', r'"\ud83d"'),
        ("{'a': 1 2", "{'a': 1 2"),
    ],
)
def test_json_is_indented_without_changing_numbers_or_keys(text, expected_text):
    assert format_json(text) == expected_text
