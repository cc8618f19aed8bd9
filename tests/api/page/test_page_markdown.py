"""The page's Markdown, built in Chromium under the page's own policy."""

import re

import pytest

from tests.api.page.support import HTML

HELPERS = """async () => {
  const { MarkdownView } = await import("./page/markdown.js");
  // Shows each text in turn, as a stream would.
  window.render = (texts, offsets = []) => {
    const node = document.createElement("div");
    const view = new MarkdownView(node);
    const marks = offsets.map((at) => ({ at, node: document.createElement("mark") }));
    for (const text of texts) view.show(text, marks.filter(({ at }) => at <= text.length));
    return node;
  };
}"""
LINK = '<a href="https://a.example/{}">{}</a>'
CASES = {
    "a\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "# A\r\n## B\r\n---": "<h3>A</h3><h4>B</h4><hr>",
    "*a* **b** ***c***": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em></p>",
    "~~a~~ _b_": "<p><del>a</del> <em>b</em></p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    r"snake_case_name 2*3*4 a * b \*c\* x[0]": "<p>snake_case_name 2*3*4 a * b *c* x[0]</p>",
    "`*a*` `` ` ``": "<p><code>*a*</code> <code>`</code></p>",
    "So:\n- a\n  - b\n- c": "<p>So:</p><ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n\n4. b\n\t* c": '<ol start="3"><li><p>a</p></li><li><p>b</p><ul><li><p>c</p></li></ul></li></ol>',
    "1. a\n   ```\n   x\n\n    y\n   ```\nb": '<ol start="1"><li><p>a</p>'
    "<pre><code>x\n\n y</code></pre></li></ol><p>b</p>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n--|--:\n`c` | d\\|e": "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td><code>c</code></td><td>d|e</td></tr></tbody></table>",
    "````md\n```\n# a\n````": "<pre><code>```\n# a</code></pre>",
    "```py\nif a:\n  b": "<pre><code>if a:\n  b</code></pre>",
    "**a `b [c](http": "<p>**a `b [c](http</p>",
    "[*a*](https://a.example/b_(c))": f"<p>{LINK.format('b_(c)', '<em>a</em>')}</p>",
    "(See https://a.example/b_c.)": f"<p>(See {LINK.format('b_c', 'https://a.example/b_c')}.)</p>",
    "[https://b.example](https://a.example/)": f"<p>{LINK.format('', 'https://b.example')}</p>",
    "![cat](https://a.example/cat.png)": f"<p>{LINK.format('cat.png', 'cat')}</p>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](/v1/models) [e](//b)": "<p>a b c d e</p>",
    HTML: "<p>&lt;img src=x onerror=alert(1)&gt;&lt;b&gt;bold&lt;/b&gt;</p>",
    "a\ufdd0 b": "<p>a\ufffd b</p>",
}
# Each is repeated to half a million characters. Work that grew with the square of that would outlast the test's limit.
HOSTILE = [
    *("*a ", "**a _", "[", "[a](", '[a](b "', "![[", "`a``", "http://", ".", " ", "#", "-", "\t", "\\", "~~~a`", "`"),
    *("> ", "- ", "1. ", "*a *a a* ", "[" * 9 + "a](x)", "a|", "|\n"),
]


@pytest.fixture(scope="module")
def page(browser, site):
    page = browser.new_page()
    page.goto(site.gateway.url)
    page.evaluate(HELPERS)
    return page


def rendered(page, texts, offsets=()):
    """Without what is there only for looks."""
    html = page.evaluate("([texts, offsets]) => render(texts, offsets).innerHTML", [texts, list(offsets)])
    return re.sub(r'<div class="bar">.*?</div>|</?div.*?>| (class|tabindex|title|target|rel)=".*?"', "", html)


def prefixes(text):
    return [text[:end] for end in range(len(text) + 1)]


def test_markdown_becomes_its_elements_and_nothing_else_does(page):
    assert {source: rendered(page, [source]) for source in CASES} == CASES


def test_a_text_that_comes_a_character_at_a_time_ends_as_it_would_whole(page):
    for text in (separator.join(CASES) for separator in ("\n", "\n\n")):
        text = text.replace("```py\n", "")
        assert rendered(page, prefixes(text), [40, 300]) == rendered(page, [text], [40, 300])


def test_a_takeover_at_any_character_is_marked_once_and_breaks_no_syntax(page):
    text = (
        '# A\n\n- **b c** [d](https://a.example/ "e f")\n\n| g | h |\n|-|-|\n\n```py\ni j\n```\nk https://a.example/l m'
    )
    plain, count = rendered(page, [text]), "([text, at]) => render([text], [at]).querySelectorAll('mark').length"
    for at in range(len(text) + 1):
        assert rendered(page, [text], [at]).replace("<mark></mark>", "") == plain
        assert page.evaluate(count, [text, at]) == 1


def test_finished_blocks_are_not_built_again_while_the_rest_streams(page):
    script = """async () => {
      const { MarkdownView } = await import("./page/markdown.js");
      const node = document.createElement("div");
      const view = new MarkdownView(node);
      view.show("```\\na\\n```\\nb");
      const code = node.firstChild;
      view.show("```\\na\\n```\\nb\\n\\nc\\n\\nd\\n\\ne");
      return node.firstChild === code;
    }"""
    assert page.evaluate(script)


def test_hostile_markdown_gives_a_shallow_tree_no_larger_than_its_text(page):
    measure = """([unit, start]) => {
      const text = start + unit.repeat(500_000 / unit.length) + "x";
      const nodes = render([text]).querySelectorAll("*");
      let deepest = 0;
      for (let node of nodes) for (let depth = 0; (node = node.parentNode); ) deepest = Math.max(deepest, ++depth);
      return [nodes.length / text.length, deepest];
    }"""
    wide_table = "a|" * 5000 + "\n" + "-|" * 5000 + "\n"
    for unit, start in [*((unit, "") for unit in HOSTILE), ("a|\n", wide_table), (".", "http://a"), (" ", "# a")]:
        elements_a_character, depth = page.evaluate(measure, [unit, start])
        assert (elements_a_character < 1, depth < 60) == (True, True), unit
