"""Boxes and text in an SVG. It has a white ground of its own, so it reads the same on a dark page."""

from xml.etree import ElementTree

COLOURS = ("#2f6fb7", "#dd7a1f", "#2e9470", "#8a5cb8", "#b5485d", "#6b7a2a")
INK, FAINT = "#1f2328", "#656d76"


class Canvas:
    def __init__(self) -> None:
        font = {"font-family": "Helvetica, Arial, sans-serif", "font-size": "13"}
        self._svg = ElementTree.Element("svg", font, xmlns="http://www.w3.org/2000/svg")
        self.add("rect", width="100%", height="100%", fill="white")

    def finish(self, width: float, height: float) -> str:
        self._svg.attrib.update(width=f"{width:g}", height=f"{height:g}", viewBox=f"0 0 {width:g} {height:g}")
        return ElementTree.tostring(self._svg, "unicode")

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, fill=fill)

    def text(self, x: float, y: float, text: str, anchor: str = "start", fill: str = INK, **style: str) -> None:
        # XML has no way to write most control characters.
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        self.add("text", x=x, y=y, text_anchor=anchor, fill=fill, **style).text = printable

    def add(self, tag: str, **attributes: object) -> ElementTree.Element:
        written = {
            name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._svg, tag, written)
