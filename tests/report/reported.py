"""Runs to report on, and a reader for their pages."""

from html.parser import HTMLParser

import attrs
import lessons

import flashevolve as fe
from flashevolve.adapters.gepa import prepare
from flashevolve.report.page import page, templates
from flashevolve.report.run import read
from flashevolve.scoring import held_out
from flashevolve.testing import simulate

HOSTILE = (
    '=1+1 </script></style></title><script>document.title="owned"</script>'
    '<img src=x onerror="x()"><!-- \x1b[2J\x1b]0;t\x07 \ud800 \u202e \x00 &amp; "é" ' + "w" * 300
)
SPELLED_OUT = (
    '=1+1 </script></style></title><script>document.title="owned"</script>'
    r'<img src=x onerror="x()"><!-- \x1b[2J\x1b]0;t\x07 \ud800 \u202e \x00 &amp; "é" ' + "w" * 300
)


def saved(folder, **arguments):
    simulation = lessons.simulated(**arguments)
    simulation.save(folder)
    return simulation


def hostile(folder):
    """Its prompts, rows and replies all hold the hostile text."""
    rows = [{**row, "input": f"{HOSTILE} {row['input']}"} for row in lessons.rows(16)]
    return saved(
        folder,
        seed_candidate={"prompt": HOSTILE},
        valset=rows,
        task_lm=lambda messages: f"{lessons.solver(messages)} {HOSTILE}",
        reflection_lm=lambda prompt: lessons.reflector(prompt, HOSTILE),
        max_metric_calls=300,
    )


def with_held_out(folder, test):
    """As `flashevolve optimize` leaves it."""
    job = attrs.evolve(prepare(**lessons.CALL), notes={"algorithm": "gepa", "test": test})
    simulation = simulate(job)
    simulation.save(folder)

    def simulated(scoring):
        simulate(scoring).save(scoring.run_dir)
        return fe.History(scoring.run_dir).result()

    held_out.test_winner(job, fe.History(folder).result(), lambda jobs: list(map(simulated, jobs)))
    return simulation


@attrs.define
class Node:
    tag: str
    attributes: dict
    children: list = attrs.Factory(list)

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def all(self, selector):
        """Descendants by `tag`, `.class` or `#id`."""
        found = []
        for child in self.children:
            if isinstance(child, Node):
                classes = [f".{name}" for name in child.attributes.get("class", "").split()]
                if selector in (child.tag, f"#{child.attributes.get('id')}", *classes):
                    found.append(child)
                found += child.all(selector)
        return found

    def one(self, selector):
        (found,) = self.all(selector)
        return found

    def texts(self, selector):
        return [node.text for node in self.all(selector)]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.stack = [Node("", {})]

    def handle_starttag(self, tag, attributes):
        node = Node(tag, dict(attributes))
        self.stack[-1].children.append(node)
        if tag != "meta":
            self.stack.append(node)

    def handle_endtag(self, tag):
        assert self.stack.pop().tag == tag

    def handle_data(self, data):
        is_layout = not data.strip() and "\n" in data
        if not is_layout or any(node.attributes.get("class") == "text" for node in self.stack):
            self.stack[-1].children.append(data)


def parsed(html):
    parser = _Parser()
    parser.feed(html)
    (root,) = parser.stack
    return root


def diff(before, after):
    return templates().get_template("parts.html").module.diff(before, after)


def page_of(*folders):
    return parsed(page([read(folder) for folder in folders]))
