"""Renders a report as text for a terminal, or as HTML. Nothing here knows what a plan is.

A `Report` describes itself once, as a `Document` of tables, facts, notes and figures:

    >>> rows = [{"`path": "params.w", "#per device": "4.00 MiB"}]
    >>> print(as_text(Document("Weights", [Section("", [table_of(rows)])])))
    Weights
      path      per device
      params.w    4.00 MiB

Names come from the user's program, so both renderers escape every `str` that is not a `Markup`.
The HTML has no script and loads nothing. It inherits its text colour from the page and uses
translucent tints for the rest, so it suits both a light and a dark notebook.
"""

import abc
import dataclasses
import functools
import html
import itertools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from jaxshard._files import write_text


class Markup(str):
    """HTML in which all text has been escaped."""


class Cell(NamedTuple):
    """A table cell. In HTML, `picture` comes before the text, and `depth` is the level of
    indent."""

    text: str
    picture: Markup | None = None
    depth: int = 0


Row = Sequence[str | Cell]


class Column(NamedTuple):
    """A table column. `style` is "text", "code" or "number"."""

    title: str
    style: str = "text"
    is_html_only: bool = False


class Table(NamedTuple):
    """Rows of cells, of which only the first `shown` are displayed. In HTML, a click reveals the
    other rows. In plain text, a last line says how many were left out."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    shown: int | None = None


class Fact(NamedTuple):
    """A headline figure, such as `Fact("peak memory", "1.20 GiB", "per device")`."""

    label: str
    value: str
    detail: str = ""
    picture: Markup | None = None


class Facts(NamedTuple):
    facts: Sequence[Fact]


class Notes(NamedTuple):
    notes: Sequence[str]


class Figure(NamedTuple):
    """Content that `draw` renders as HTML. A text report shows the table `fallback` instead."""

    draw: Callable[[], Markup]
    fallback: Table = Table((), ())


Element = Table | Facts | Notes | Figure


class Section(NamedTuple):
    """A titled part of a document. A section whose elements are all empty is left out."""

    title: str
    elements: Sequence[Element]


class Document(NamedTuple):
    title: str
    sections: Sequence[Section]


def columns(*titles: str) -> tuple[Column, ...]:
    """Returns a column for each title. A title's prefix sets the style of its column.

    The prefix "#" is for numbers, and "`" is for code. A "+" at the very start, as in "+#shards",
    shows the column only in HTML.
    """
    styles = {"#": "number", "`": "code"}
    return tuple(
        Column(title.lstrip("+#`"), styles.get(title.lstrip("+")[:1], "text"), title[:1] == "+")
        for title in titles
    )


def table_of(rows: Sequence[Mapping[str, str | Cell]], shown: int | None = None) -> Table:
    """Builds a table from `rows`. Each row is a dict that maps column titles to cells.

    The first row must have every title. A title may have a prefix, as `columns` describes. A cell
    that a later row lacks is left blank.
    """
    titles = list(rows[0]) if rows else []
    return Table(columns(*titles), [[row.get(t, "") for t in titles] for row in rows], shown)


Record = dict[str, Any]
Tables = Mapping[str, list[Record]]


def as_record(item: Any, *names: str) -> Record:
    """Returns the attributes `names` of `item` as a dict. With no names, returns all its fields."""
    return {n: getattr(item, n) for n in names or (f.name for f in dataclasses.fields(item))}


class Report(abc.ABC):
    """A result that shows itself in a terminal or a notebook, and gives its figures as tables."""

    def explain(self, width: int | None = None) -> str:
        """Returns the report as text that is `width` columns wide. The default is the terminal's
        width, or 100 if there is no terminal."""
        return as_text(self._document(), width)

    def to_html(self) -> str:
        """Returns the report as an HTML page that has no script and needs no network."""
        return _as_page(self._document())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as an HTML page. If writing fails, an earlier file is left intact."""
        write_text(path, self.to_html())

    def tables(self) -> dict[str, list[Record]]:
        """Returns the report's tables by name, as lists of dicts for `pandas` or `json`."""
        return dict(self._tables())

    def __repr__(self) -> str:
        return self.explain()

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return str(_as_fragment(self._document()))

    @abc.abstractmethod
    def _document(self) -> Document: ...

    @abc.abstractmethod
    def _tables(self) -> Tables: ...


def _as_cell(cell: str | Cell) -> Cell:
    return cell if isinstance(cell, Cell) else Cell(cell)


# Text

WIDTH = 100
_WORD = re.compile(r"(?:\[[^][]*\]|\d [KMGTP]?i?B\b|\d [mu]?s\b|\.(?=\d+\b[^.]|py:)|[^ .])*[ .]?")
"""A piece of a cell that stays on one line. It ends at a space or a dot, but not at one inside
"1.5 GiB", "model.py:12" or brackets."""
_INDENT = 6


def as_text(document: Document, width: int | None = None) -> str:
    """Renders `document` as text. The default width is the terminal's, or 100 with no terminal."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    width = width or (shutil.get_terminal_size().columns if is_terminal else WIDTH)
    lines = _filled(_printable(document.title), width)
    for title, elements in document.sections:
        parts = ("\n".join(_lines(element, width)) for element in elements)
        if body := "\n\n".join(filter(None, parts)):
            lines += ["", _printable(title), body] if title else [body]
    return "\n".join(lines)


def table_lines(table: Table, width: int = WIDTH) -> list[str]:
    """Renders `table` as lines of text, and breaks no word. Cells of the widest columns wrap. If
    that is not enough, the last columns of text move to a line of their own below each row."""
    kept = {i: column for i, column in enumerate(table.columns) if not column.is_html_only}
    rows = [[_printable(_as_cell(row[i]).text) for i in kept] for row in table.rows[: table.shown]]
    if not rows:
        return []
    header = [column.title for column in kept.values()]
    aligns = [">" if column.style == "number" else "<" for column in kept.values()]
    least, beside = _least_widths([header, *rows]), list(range(len(header)))
    for column in sorted(beside[1:], key=lambda i: (aligns[i] == ">", -i)):
        if sum(least[i] + 2 for i in beside) > width:
            beside.remove(column)
    grid = [[row[i] for i in beside] for row in (header, *rows)]
    first, *others = _aligned(grid, [aligns[i] for i in beside], width)
    lines = list(first)
    for row, own in zip(rows, others):
        below = [f"{header[i]} {text}" for i, text in enumerate(row) if text and i not in beside]
        details = _wrapped(", ".join(below), width - _INDENT) if below else ()
        lines += [*own, *(" " * _INDENT + line for line in details)]
    if rest := len(table.rows) - len(rows):
        lines.append(f"  and {rest:,} more")
    return lines


def _lines(element: Element, width: int) -> Iterator[str]:
    match element:
        case (Table() as table) | Figure(fallback=table):
            yield from table_lines(table, width)
        case Facts(facts):
            rows = [[f.label, _printable(f"{f.value} {f.detail}".strip())] for f in facts]
            yield from itertools.chain(*_aligned(rows, "<<", width))
        case Notes(notes):
            first, rest = ("  - ", "    ") if len(notes) > 1 else ("  ", "  ")
            for note in map(_printable, notes):
                yield from _filled(note, width, initial_indent=first, subsequent_indent=rest)


def _filled(text: str, width: int, **indents: Any) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False, **indents)


def _least_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Returns the length of the longest word in each column."""
    words = (_WORD.findall(" ".join(column)) for column in zip(*rows))
    return [max(1, *(len(word.rstrip()) for word in own)) for own in words]


def _aligned(
    rows: Sequence[Sequence[str]], aligns: Sequence[str], width: int
) -> Iterator[list[str]]:
    """Yields the lines of each row."""
    widths = [max(1, *map(len, column)) for column in zip(*rows)]
    least = _least_widths(rows)
    while sum(widths) + 2 * len(widths) > width and max(widths) > 1:
        columns = [i for i, own in enumerate(widths) if own > least[i]] or range(len(widths))
        widths[max(columns, key=widths.__getitem__)] -= 1
    for row in rows:
        lines = itertools.zip_longest(*map(_wrapped, row, widths), fillvalue="")
        yield [
            "".join(f"  {p:{a}{size}}" for p, a, size in zip(parts, aligns, widths)).rstrip()
            for parts in lines
        ]


def _wrapped(text: str, width: int) -> Iterator[str]:
    """Splits `text` into lines of at most `width` characters, between words if possible."""
    while len(text) > width:
        words = (word for word in _WORD.finditer(text) if word.group())
        stops = (word.end() for word in words if len(text[: word.end()].rstrip()) <= width)
        stop = max(stops, default=width)
        yield text[:stop].rstrip()
        text = text[stop:]
    yield text


def _printable(text: str) -> str:
    """Escapes control characters, so that a name cannot start a line or control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


# HTML

_MOST_ROWS = 200
"""An HTML table is cut off after this many rows, so that a huge model does not bloat a notebook."""
_PAGE_STYLE = (
    ":root{color-scheme:light dark}body{margin:2rem auto;padding:0 1rem;max-width:1080px;"
    "color:#1d232a;background:#fff}"
    "@media(prefers-color-scheme:dark){body{color:#dfe3e8;background:#15181c}}"
)


def tag(name: str, /, *children: str | None, **attributes: object) -> Markup:
    """Returns the HTML element `name`, with its text and attributes escaped. Any child or attribute
    that is `None` is left out.

    The keyword `class_` becomes the attribute "class", and `a_b` becomes "a-b".
    """
    opening = name
    for key, value in attributes.items():
        if value is not None:
            text = f"{round(value, 1):g}" if isinstance(value, float) else str(value)
            opening += f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"'
    return Markup(f"<{opening}>{joined(children)}</{name}>")


def joined(children: Iterable[str | None]) -> Markup:
    """Concatenates HTML and plain text, escaping the plain text."""
    return Markup("".join(c if isinstance(c, Markup) else _escaped(c) for c in children if c))


def collapsible(summary: str, table: Table, is_open: bool) -> Markup:
    """Returns HTML for a table that the reader opens and closes by clicking on `summary`."""
    return tag("details", tag("summary", summary), _table(table), open="" if is_open else None)


def _escaped(text: str) -> str:
    return html.escape(text.encode(errors="backslashreplace").decode())


def _as_page(document: Document) -> str:
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<link rel="icon" href="data:,">'
    )
    head = tag("head", head, tag("title", document.title), tag("style", Markup(_PAGE_STYLE)))
    return f"<!doctype html>\n{tag('html', head, tag('body', _as_fragment(document)), lang='en')}\n"


def _as_fragment(document: Document) -> Markup:
    sections = []
    for title, elements in document.sections:
        if body := joined(map(_element, elements)):
            sections.append(tag("section", tag("h3", title) if title else None, body))
    # Jupyter would otherwise read the text between two dollar signs as mathematics.
    classes = "jaxshard tex2jax_ignore mathjax_ignore"
    return tag("div", tag("style", _style()), tag("h2", document.title), *sections, class_=classes)


@functools.cache
def _style() -> Markup:
    return Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))


def _element(element: Element) -> Markup:
    match element:
        case Table():
            return _table(element)
        case Facts(facts):
            return tag("div", *map(_fact, facts), class_="jxs-facts")
        case Notes(notes):
            return joined(tag("p", note) for note in notes[:_MOST_ROWS])
        case Figure(draw):
            return draw()


def _fact(fact: Fact) -> Markup:
    label, detail = (tag("div", text, class_="jxs-faint") for text in (fact.label, fact.detail))
    return tag("div", label, tag("div", fact.value, class_="jxs-value"), fact.picture, detail)


def _table(table: Table) -> Markup:
    rows, shown = table.rows[:_MOST_ROWS], table.shown or _MOST_ROWS
    parts = [_grid(table.columns, rows[:shown])] if rows else []
    if rest := rows[shown:]:
        parts.append(collapsible(f"{len(rest)} more", Table(table.columns, rest), is_open=False))
    if omitted := len(table.rows) - len(rows):
        parts.append(tag("p", f"and {omitted:,} more, which tables() lists", class_="jxs-faint"))
    return joined(parts)


def _grid(header: Sequence[Column], rows: Sequence[Row]) -> Markup:
    head = (
        tag("th", c.title, class_="jxs-number" if c.style == "number" else None) for c in header
    )
    body = (tag("tr", *map(_cell, header, map(_as_cell, row))) for row in rows)
    table = tag("table", tag("thead", tag("tr", *head)), tag("tbody", *body))
    return tag("div", table, class_="jxs-scroll")


def _cell(column: Column, cell: Cell) -> Markup:
    indent = f"padding-left:{0.5 + 1.2 * cell.depth:g}em" if cell.depth else None
    style = None if column.style == "text" else f"jxs-{column.style}"
    return tag("td", cell.picture, cell.text, class_=style, style=indent)
