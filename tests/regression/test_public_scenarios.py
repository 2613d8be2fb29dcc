"""The built-in scenarios on the public recordings."""

import re
import shutil

import pytest
from scenario_helpers import assert_disjoint_spans, load_scenario_splits

from tasks.data.task import Splits
from tasks.errors import FedslimError
from tasks.scenarios import list_scenario_names, load_scenario


@pytest.mark.parametrize(
    "name", [name for name in list_scenario_names() if name.startswith(("cwru", "hit", "adi"))]
)
def test_scenario_spans_are_disjoint_in_test_and_development_splits(shared_data, name):
    scenario = load_scenario(name)
    overrides = {"scenario": name, "data_dir": str(shared_data / scenario.dataset)}
    _, splits_by_site = load_scenario_splits(**overrides)
    assert_disjoint_spans(splits_by_site)
    training = [clip for splits in splits_by_site.values() for clip in splits.training]
    assert all(clip.condition != scenario.unseen for clip in training)
    _, development = load_scenario_splits(**overrides, split="development")
    assert_disjoint_spans(development | {"real test": Splits(0, 0, test=splits_by_site["server"].test)})


def test_cwru_composite_matches_table_in_paper(shared_data):
    _, splits = load_scenario_splits(scenario="cwru-composite", data_dir=str(shared_data), rare_classes="b07")
    training = [site_splits.training for site_splits in splits.values()]
    assert [sum(clip.window_count for clip in clips) for clips in training] == [200, 1800, 1800, 50]
    assert [any(clip.label == "B07" for clip in clips) for clips in training] == [True, False, False, True]
    length = 243_938  # of the normal recording
    starts = [clips[0].span.intervals[0][0] for clips in (*training, splits["server"].test)]
    assert [round(start / length, 2) for start in starts] == [0, 0.14, 0.38, 0.62, 0.7]


def test_partition_error_names_largest_feasible_client_count(shared_data):
    overrides = {"scenario": "hit-unseen-rare", "data_dir": str(shared_data)}
    with pytest.raises(FedslimError, match="1500") as error:
        load_scenario_splits(**overrides, clients=1500)
    max_count = int(re.search(r"--clients (\d+)", str(error.value))[1])
    _, splits_by_site = load_scenario_splits(**overrides, clients=max_count)
    assert all(splits.training for splits in splits_by_site.values())
    assert_disjoint_spans(splits_by_site)


def test_run_names_truncated_or_missing_file(run, shared_data, tmp_path):
    directory = shutil.copytree(shared_data / "cwru", tmp_path / "cwru", copy_function=shutil.copyfile)
    directory.chmod(0o755)
    (directory / "189.mat").write_bytes((directory / "189.mat").read_bytes()[:100_000])
    with pytest.raises(FedslimError, match=r"189\.mat .*hash"):
        run(scenario="cwru-composite", data_dir=str(directory))
    (directory / "97.mat").unlink()
    with pytest.raises(FedslimError, match=r"97\.mat .*fetch cwru"):
        run(scenario="cwru-composite", data_dir=str(directory))
