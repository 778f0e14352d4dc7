"""The rows of TMX files, and of test sets in the XML and SGML of WMT and NIST.

A test set has a row for each segment, which the column `segment id` names. Its other columns are called as in
`source en`, `reference de by A` and `hypothesis de by SYSTEM`.
"""

import html
import html.parser
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gru_research.core.errors import UserError
from gru_research.core.text import PathLike, open_binary, raw_lines, reading
from gru_research.formats.records import Records, as_rows
from gru_research.formats.rows import Row

SEGMENT_ID = "segment id"

_SIDES = {
    **{"src": "source", "ref": "reference", "hyp": "hypothesis"},
    **{"srcset": "source", "refset": "reference", "tstset": "hypothesis"},
}
# Inside a TMX segment these hold the formatting codes of the original file.
_CODES = ("bpt", "ept", "it", "ph", "ut")
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_ENTITY = re.compile(r"&#?\w+;")


class _Segment(NamedTuple):
    line: int
    id: str
    column: str
    text: str


def _segment(line: int, text: str, seg: Mapping[str, str], around: Iterable[tuple[str, Mapping[str, str]]]) -> _Segment:
    """From a `seg` element's attributes, and the tags and attributes of the elements `around` it, outermost first."""
    side, language, author, document = "text", "", "", ""
    for tag, attributes in around:
        if tag in _SIDES:
            side = _SIDES[tag]
            language = attributes.get("lang") or attributes.get("srclang" if side == "source" else "trglang", "")
        if tag == "doc":
            document = attributes.get("docid") or attributes.get("id", "")
        author = next(filter(None, map(attributes.get, ("translator", "system", "sysid", "refid"))), author)
    column = f"{side} {language}".strip() + (f" by {author}" if author and side != "source" else "")
    return _Segment(line, f"{document} {seg.get('id', '')}", column, text)


def _rows_of_test_set(segments: Iterable[_Segment], path: PathLike) -> Iterator[Row]:
    """Brings the versions of each segment together. Where an id comes again in a column, it is another segment."""
    records: dict[tuple[str, int], tuple[int, dict[str, str]]] = {}
    repeats: dict[tuple[str, str], int] = {}
    for segment in segments:
        repeat = repeats[segment.id, segment.column] = repeats.get((segment.id, segment.column), -1) + 1
        _, record = records.setdefault((segment.id, repeat), (segment.line, {SEGMENT_ID: segment.id}))
        record[segment.column] = segment.text
    if not records:
        raise UserError(f"{path} has no <seg> element. If it holds one sentence a line, give it another ending.")
    return as_rows(records.values)


class _SgmlParser(html.parser.HTMLParser):
    """WMT's files are no XML: a segment may hold a bare `&` or `<`. So it is read as raw text, like HTML's scripts."""

    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[assignment,misc]

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.segments: list[_Segment] = []
        self._path = path
        self._open: dict[str, dict[str, str]] = {}
        self._line, self._text = 0, ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open[tag] = {name: value or "" for name, value in attrs}
        self._line, self._text = self.getpos()[0], ""

    def handle_data(self, data: str) -> None:
        self._text += data

    def handle_endtag(self, tag: str) -> None:
        if tag == "seg" and tag in self._open:
            if re.search(r"<seg\b", self._text, re.IGNORECASE):
                self.check_closed()
            # `html.unescape` alone would also change the `&copy=` in an address.
            text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), self._text)
            self.segments.append(_segment(self._line, text, self._open[tag], self._open.items()))
        self._open.pop(tag, None)

    def check_closed(self) -> None:
        if "seg" in self._open:
            raise UserError(f"{self._path}, line {self._line} has a <seg> without its </seg>.")


def read_sgml(path: PathLike, encoding: str) -> Iterator[Row]:
    """A test set as WMT published them until 2020."""
    parser = _SgmlParser(path)
    for line in raw_lines(path, encoding):
        parser.feed(line + "\n")
    parser.close()
    parser.check_closed()
    return _rows_of_test_set(parser.segments, path)


def read_xml(path: PathLike, encoding: str) -> Iterator[Row]:
    """A translation memory or a test set, by its root element. XML declares its own encoding."""
    if _tag(next(_elements(path, "start", ["*"]))) == "tmx":
        return as_rows(lambda: _translation_units(path))
    segments = (
        _segment(seg.sourceline, _text(seg), seg.attrib, [(_tag(x), x.attrib) for x in seg.iterancestors()][::-1])
        for seg in _elements(path, "end", ["seg"])
    )
    return _rows_of_test_set(segments, path)


def _translation_units(path: PathLike) -> Records:
    """A column for each language, such as `de-de`. That of the source is `source en-us`.

    The header names the source, or else the first unit that does.
    """
    source = ""
    for element in _elements(path, "end", ["header", "tu"]):
        source = source or _language_tag(element.get("srclang", "")).replace("*all*", "")
        if _tag(element) == "header":
            continue
        texts: dict[str, str] = {}
        for variant in element.iterchildren("{*}tuv"):
            language = _language_tag(variant.get(_XML_LANG) or variant.get("lang", ""))
            texts.setdefault(language, " ".join(map(_text, variant.iterchildren("{*}seg"))))
        # Tools write `en` in one place and `en-US` in the other.
        alike = [tag for tag in texts if source == tag.partition("-")[0] or tag == source.partition("-")[0]]
        sources = [source] if source in texts else alike
        record = {f"source {tag}" if tag in sources else tag: text for tag, text in texts.items()}
        yield element.sourceline, record
        # The parser would otherwise keep the whole tree.
        element.clear()
        while element.getprevious() is not None:
            del element.getparent()[0]


def _language_tag(written: str) -> str:
    return written.lower().replace("_", "-")


def _elements(path: PathLike, event: str, tags: Iterable[str]) -> Iterator[Any]:
    """Streams elements of any namespace. No other file or address is ever opened."""
    from lxml import etree

    safely = {"resolve_entities": "internal", "load_dtd": False, "no_network": True}
    with reading(path), open_binary(path) as file:
        try:
            wanted = [f"{{*}}{tag}" for tag in tags]
            for _, element in etree.iterparse(file, (event,), tag=wanted, remove_comments=True, **safely):
                yield element
        except etree.XMLSyntaxError as error:
            raise UserError(f"{path} is not well-formed XML, or needs an entity from outside: {error.msg}.") from error


def _tag(element: Any) -> str:
    return str(element.tag).rpartition("}")[2].lower()


def _text(element: Any) -> str:
    parts = [element.text or ""]
    for child in element:
        is_text = isinstance(child.tag, str) and _tag(child) not in _CODES
        parts += [_text(child) if is_text else "", child.tail or ""]
    return "".join(parts)
