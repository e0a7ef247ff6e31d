"""Collect the diagnosis that Nsight Compute's own rules have written into a report."""

import re
from collections.abc import Iterable, Mapping, Sequence

KINDS = ("OPT", "WRN")  # INF only says that all is well
TAGGED = re.compile(rf"( *)({'|'.join(KINDS)}) {{2,}}(\S.*)")
ESTIMATE = re.compile(r"Est(?:\.|imated)( Local)? Speedup: ([\d.,]+)%")


def in_row(row: Mapping[str, str]) -> str | None:
    """Return the advice in a row of the CSV, worded as ncu's text has it, or None if the row has none."""
    if row.get("Rule Type") not in KINDS:
        return None
    local = " Local" if row.get("Estimated Speedup Type") == "local" else ""
    estimate = f"Est.{local} Speedup: {row['Estimated Speedup']}% " if row.get("Estimated Speedup") else ""
    return estimate + row.get("Rule Description", "")


def in_lines(lines: Iterable[str]) -> list[str]:
    """Return the advice in ncu's text, where each piece is a paragraph that hangs from its tag."""
    paragraphs: list[list[str]] = []
    margin = None  # the tag's indent, while its paragraph lasts
    for line in lines:
        if tagged := TAGGED.match(line):
            paragraphs.append([tagged[3]])
            margin = len(tagged[1])
        elif margin is not None and line.strip() and not line[: margin + 1].strip():
            paragraphs[-1].append(line)
        else:
            margin = None
    return [" ".join(" ".join(paragraph).split()) for paragraph in paragraphs]


def ranked(advice: Sequence[str]) -> list[str]:
    """Sort advice by the speedup that ncu estimates, the largest first.

    Local estimates come after the others. They are of a part of the GPU, which may not bound the kernel.
    """

    def weight(text: str) -> tuple[bool, float]:
        estimate = ESTIMATE.match(text)
        if not estimate:
            return False, 0
        is_of_whole_kernel = not estimate[1]
        percent = re.match(r"\d+(\.\d+)?", estimate[2].replace(",", "."))
        return is_of_whole_kernel, float(percent[0]) if percent else 0

    return sorted(advice, key=weight, reverse=True)
