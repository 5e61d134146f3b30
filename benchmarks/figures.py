"""A measured figure beside its target, as a row of a Markdown table."""

from dataclasses import dataclass

HEADER = "| benchmark | what | measured | beside | target | met |\n| --- | --- | --- | --- | --- | --- |"
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    beside: str = ""
    target: str = ""
    met: bool | None = None

    def row(self, benchmark: str) -> str:
        verdict = "" if self.met is None else "yes" if self.met else "**no**"
        return f"| `{benchmark}` | {self.what} | {self.measured} | {self.beside} | {self.target} | {verdict} |"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def times(ratio: float) -> str:
    return rounded(ratio) + TIMES


def duration(seconds: float) -> str:
    for unit, size in ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size:
            return f"{rounded(seconds / size)} {unit}"
    return f"{rounded(seconds * 1e9)} ns"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def count(number: int) -> str:
    """1e7 for a large power of ten, and 10,000 otherwise."""
    zeros = len(str(number)) - 1
    return f"1e{zeros}" if zeros >= 6 and number == 10**zeros else f"{number:,}"
