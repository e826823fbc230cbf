"""The source of the user's kernels, for a race's export."""

from collections.abc import Sequence
from itertools import count

from bankml.conformance.module_writer import identifier
from bankml.conformance.result import named_with_code
from bankml.errors import BankmlError
from bankml.lab.candidates import Candidate
from bankml.report.document import Block, Folded, Listing, Paragraph

_MAX_STEM = 100


def sources_of(candidates: Sequence[Candidate]) -> tuple[list[Block], dict[str, bytes]]:
    """Blocks for the page, and modules by file name. One that cannot be written costs the race nothing."""
    blocks, files = list[Block](), dict[str, bytes]()
    for candidate in candidates:
        if candidate.source is None:
            continue
        title = f"The source of {named_with_code(candidate.source, candidate.label)}"
        try:
            text = candidate.source.verified()
        except BankmlError as refusal:
            blocks.append(Folded(f"{title} is left out", [Paragraph(f"bankml {refusal}.")]))
            continue
        # In lower case, as some file systems do not tell the cases apart.
        stem = f"race_{identifier(candidate.label).lower().encode('ascii', 'ignore').decode()[:_MAX_STEM]}"
        names = (f"{stem}.py" if number == 1 else f"{stem}_{number}.py" for number in count(1))
        name = next(name for name in names if name not in files)
        files[name] = text.encode()
        blocks.append(Folded(f"{title}, which is also in {name}", [Listing(text)]))
    return blocks, files
