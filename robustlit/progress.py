"""Progress bars, which appear only on a terminal and only once the work has proved to be long."""

from tqdm.auto import tqdm


def progress_bar(description: str, *, total: int | None, unit: str = "image", show: bool = True) -> tqdm:
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1,
        leave=False,
        disable=None if show else True,
    )
