"""The files of an output that are for people: the report's table and page, and the model card."""

from dataclasses import replace

from rayquant.events import Report
from rayquant.formats import adapter
from rayquant.formats.engines import Output
from rayquant.formats.tensor_files import read_model_headers
from rayquant.pipeline.report import REPORT_FILE, write_report
from rayquant.pipeline.source import Source
from rayquant.reporting.card import CARD_FILE, SOURCE_CARD_FILE, is_our_card, model_card
from rayquant.reporting.origin import Origin
from rayquant.reporting.page import PAGE_FILE, report_page
from rayquant.reporting.subject import Subject
from rayquant.storage import Folder

DOCUMENT_FILES = (REPORT_FILE, PAGE_FILE, CARD_FILE, SOURCE_CARD_FILE)


def weight_bytes(out: Folder) -> int:
    return sum(entry.nbytes for entry in (read_model_headers(out) | adapter.own_entries(out)).values())


def write_documents(
    out: Folder, source: Source, base_model: str | None, output: Output | None, job: tuple[Report, Origin] | None
) -> None:
    """Once the weights and side files are in `out`. `output` is None for floats, and `job` for another tool's codes."""
    ranks = (entry.shape[0] for key, entry in adapter.own_entries(out).items() if key.endswith(adapter.DOWN))
    rank = max(ranks, default=0)
    subject = Subject(
        base_model=base_model,
        output=output and replace(output, has_adapter=bool(rank)),
        weight_bytes=weight_bytes(out),
        adapter_rank=rank,
        needs_remote_code=source.trusted and "auto_map" in source.config,
    )
    if job:
        write_report(out, *job)
        out.write(PAGE_FILE, report_page(subject, *job).encode())
    source_card = source.folder.read(CARD_FILE) if source.folder.info(CARD_FILE).is_file else b""
    # A card of ours describes weights that are not these, and the card that it replaced has come as a side file.
    if source_card and not is_our_card(source_card):
        out.write(SOURCE_CARD_FILE, source_card)
    out.write(CARD_FILE, model_card(subject, job, source_card, out.has(SOURCE_CARD_FILE)).encode())
