"""``robustlit list``."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from robustlit.config import recipes
from robustlit.config.study import STUDIES
from robustlit.scenario import builtin_scenarios
from robustlit.schema import schemas_in, tag_of
from robustlit.settings.catalogue import KNOWN_SETS, sets_for
from robustlit.settings.methods import MethodSettings
from robustlit.settings.model import NETWORKS


def print_catalogue() -> None:
    methods = {tag_of(method): (method.__doc__ or "").partition("\n")[0] for method in schemas_in(MethodSettings)}
    sections = {
        "Recipes (robustlit train NAME)": recipes(),
        "Studies (robustlit study NAME)": recipes(STUDIES),
        "Data sets (data.name, shifts.NAME.name)": KNOWN_SETS,
        "Published corruptions (corruptions.source, perturbations.source)": sets_for("corruptions", "perturbations"),
        "Networks (model.name)": NETWORKS,
        "Methods (method.name)": methods,
        "Scenarios (scenario)": builtin_scenarios(),
    }
    console = Console()
    for title, entries in sections.items():
        table = Table.grid(padding=(0, 2), pad_edge=True)
        table.add_column(no_wrap=True, style="cyan")
        for name, description in entries.items():
            table.add_row(Text(name), Text(description))
        console.print(Text(title, style="bold"), table, "")
