"""A report's files."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from robustlit.errors import InputError
from robustlit.evaluation.report import Picture, Report
from robustlit.files import write_text
from robustlit.settings.claims import Claim

REPORT_FILE = "report.json"
PAGE_FILE = "report.html"
PICTURES_FILE = "report.pictures.json"


def write_report(report: Report, out: Path) -> None:
    """Write the page, the pictures and, last, report.json, whose presence marks a finished evaluation."""
    from robustlit.reporting.page import report_page

    write_text(out / PAGE_FILE, report_page(report))
    if report.pictures:
        write_text(out / PICTURES_FILE, json.dumps([picture.model_dump() for picture in report.pictures]))
    else:
        (out / PICTURES_FILE).unlink(missing_ok=True)
    tree = {"schema": report.schema_version} | report.model_dump(mode="json", by_alias=True)  # the format comes first
    write_text(out / REPORT_FILE, json.dumps(tree, indent=1) + "\n")


def read_report(path: Path | str) -> Report:
    """The report in a JSON file or a run folder, with its pictures where they lie beside it."""
    file = Path(path) / REPORT_FILE if Path(path).is_dir() else Path(path)
    gallery = file.with_name(f"{file.stem}.pictures.json")
    try:
        pictures = TypeAdapter(list[Picture]).validate_json(gallery.read_bytes()) if gallery.is_file() else []
    except ValidationError as error:
        raise InputError(f"{gallery} is damaged; delete it to go on without pictures") from error
    report = Report.read(file, pictures)
    for verdict in report.claims:
        Claim.parse(verdict.claim, source=f"a claim in {file}")
    return report
