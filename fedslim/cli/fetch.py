"""`fedslim data fetch`."""

from typing import Annotated

from typer import Argument

from tasks.errors import FedslimError


def fetch_dataset(name: Annotated[str, Argument(help="A data set; see `fedslim list`.")]) -> None:
    """Download a public data set to your cache, and check it."""
    from tasks.datasets import load_dataset

    dataset = load_dataset(name)
    if dataset.simulated:
        raise FedslimError(f"{name} is simulated, so there is nothing to fetch.")
    rows = list({row.file: row for row in dataset.all_rows}.values())
    for number, row in enumerate(rows, 1):
        dataset.locate_file(row, None)
        print(f"{number}/{len(rows)} {row.file}", flush=True)
    print(f"{name} is in {dataset.cache_directory}. Credit: {dataset.credit}.")
