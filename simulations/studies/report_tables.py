"""A comparison's tables. With several settings, each table starts with a column that names the setting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedslim_app.reports.run_tables import COST_CAPTION, COST_NAMES
from fedslim_app.reports.tables import MISSING_TEXT, BestScore, Entry, Number, Table, format_number
from fedslim_app.results.score_names import SCORES
from simulations.studies.statistics import ALPHA, PairedTest, compute_mean_and_std
from simulations.studies.summary import SENSOR_PREFIX, SITE_PREFIX, ArmResults, SettingResults, list_rows

MAX_PRUNED_DENSITY = 0.95  # a model that was never pruned has a few zero weights too

type Rows = list[list[Entry]]


def format_p_value(p: float | None) -> Number:
    """Formats `p` with three decimals, or below 0.001 in scientific notation."""
    return format_number(p, "{:.3f}" if p is None or p >= 0.001 else "{:.1e}")


def describe_significance(test: PairedTest) -> str:
    """Returns the outcome of a corrected test as a phrase, such as `significantly better`."""
    if test.corrected_p is None or test.difference is None:
        return f"not tested: {test.skip_reason}"
    if test.corrected_p >= ALPHA:
        return "not significant"
    return f"significantly {'better' if test.difference > 0 else 'worse'}"


def _format_score(group: SettingResults, row: ArmResults, score: str) -> str:
    """Returns mean ± standard deviation, as a BestScore if no row of `group` displays a higher mean."""
    mean, std = compute_mean_and_std(row.get_values(score))
    if mean is None:
        return MISSING_TEXT
    text = f"{mean:.1%}" if std is None else f"{100 * mean:.1f} ± {std:.1%}"
    best_mean = max(other.compute_mean(score) or 0 for other in group.rows)
    return BestScore(text) if round(mean, 3) == round(best_mean, 3) else text


def _build_table(
    name: str,
    groups: Sequence[SettingResults],
    text_columns: Sequence[str],
    number_columns: Sequence[str],
    build_rows: Callable[[SettingResults], Rows],
    caption: str,
) -> Table:
    if len(groups) > 1:
        text_columns = ["Setting", *text_columns]
        rows: Rows = [[group.setting or "unchanged", *row] for group in groups for row in build_rows(group)]
    else:
        rows = build_rows(groups[0])
    if any(simulated := [group.simulated for group in groups]):
        caption = f"{'Simulated' if all(simulated) else 'Partly simulated'} data. {caption}"
    return Table(name, [*text_columns, *number_columns], rows, caption, len(text_columns))


def _select_measured(groups: Sequence[SettingResults], titles: Mapping[str, str]) -> dict[str, str]:
    """Returns the items of `titles` whose key has a value in any run."""
    rows = list_rows(groups)
    return {key: title for key, title in titles.items() if any(row.get_values(key) for row in rows)}


def build_score_table(groups: Sequence[SettingResults]) -> Table:
    """Tabulates each arm's scores, size and traffic."""
    scores = _select_measured(groups, SCORES)
    cost_keys = ["parameters", "traffic_bytes", "trained_windows"]
    if any(
        (row.compute_mean("nonzero_parameters") or 0)
        < MAX_PRUNED_DENSITY * (row.compute_mean("parameters") or 0)
        for row in list_rows(groups)
    ):
        cost_keys.insert(1, "nonzero_parameters")
    counts = {key: COST_NAMES[key] for key in cost_keys}
    counts |= _select_measured(groups, {"independent_test_windows": "Test windows"})

    def build_rows(group: SettingResults) -> Rows:
        return [
            [
                *(row.arm.method, row.role, len(row.records)),
                *(_format_score(group, row, score) for score in scores),
                *(format_number(row.compute_mean(key)) for key in counts),
            ]
            for row in group.rows
        ]

    caption = "Mean ± standard deviation over seeds. Test windows are counted without overlap."
    number_columns = ["Seeds", *scores.values(), *counts.values()]
    table = _build_table("scores", groups, ["Method", "Role"], number_columns, build_rows, caption)
    hidden_columns = (
        "Role",
        "Seeds",
        SCORES["macro_precision"],
        COST_NAMES["trained_windows"],
        "Test windows",
    )
    return replace(table, latex_hidden_columns=hidden_columns)


def _build_accuracy_table(
    name: str, groups: Sequence[SettingResults], titles: Mapping[str, str], caption: str
) -> Table | None:
    titles = _select_measured(groups, titles)

    def build_rows(group: SettingResults) -> Rows:
        return [[row.arm.method, *(_format_score(group, row, key) for key in titles)] for row in group.rows]

    return _build_table(name, groups, ["Method"], [*titles.values()], build_rows, caption) if titles else None


def build_accuracy_tables(groups: Sequence[SettingResults]) -> list[Table | None]:
    """Tabulates the accuracy by site, and by subset of the sensors. A table with no score is None."""
    keys = dict.fromkeys(key for row in list_rows(groups) for record in row.records for key in record)
    sites = {key: f"At {key.removeprefix(SITE_PREFIX)}" for key in keys if key.startswith(SITE_PREFIX)}
    sensors = {
        key: f"{key.removeprefix(SENSOR_PREFIX)} alone" for key in keys if key.startswith(SENSOR_PREFIX)
    }
    sensors = {"accuracy_all": "All sensors", **sensors, "accuracy_one_dropped": "One dropped at random"}
    site_caption = "Accuracy of the model that a site ends with, on its own validation windows."
    return [
        _build_accuracy_table("sites", groups, sites, site_caption),
        _build_accuracy_table("sensors", groups, sensors, "Accuracy when sensors fail."),
    ]


def build_test_table(groups: Sequence[SettingResults]) -> Table | None:
    """Tabulates every paired test. Returns None if there is none."""

    def build_rows(group: SettingResults) -> Rows:
        return [
            [
                *(SCORES[score], row.arm.method, reference.arm.method, describe_significance(test)),
                format_number(test.difference, "{:+.1%}"),
                *map(format_p_value, (test.p, test.corrected_p)),
            ]
            for score, reference in group.references.items()
            for row in group.rows
            if (test := row.tests.get(score))
        ]

    caption = (
        "Two-sided t-tests, paired by seed, against the strongest baseline if there is one. Holm's "
        f"correction covers one score in one setting. Significant means a corrected p below {ALPHA}."
    )
    text_columns = ["Score", "Method", "Against", "Finding"]
    table = _build_table(
        "tests", groups, text_columns, ["Difference", "p", "Corrected p"], build_rows, caption
    )
    return table if table.rows else None


def build_cost_table(groups: Sequence[SettingResults]) -> Table:
    """Tabulates each arm's means of COST_NAMES."""
    costs = _select_measured(groups, COST_NAMES)

    def build_rows(group: SettingResults) -> Rows:
        return [
            [row.arm.method, *(format_number(row.compute_mean(key)) for key in costs)] for row in group.rows
        ]

    caption = f"Means over seeds. {COST_CAPTION} Runs may share the machine, so times are rough."
    return _build_table("costs", groups, ["Method"], [*costs.values()], build_rows, caption)
