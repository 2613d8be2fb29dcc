"""Scores methods across machines: each rig in turn is new, and each in turn lacks a fault that others hold.

Scores are by recording. Within a class every rig has the same weight, and so does every class.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from fedslim_app.results.stages import format_method_name
from simulations.benchmarks.commands import Result, ensure_run
from tasks.datasets import load_dataset
from tasks.scenarios import load_scenario

RACE_FAULTS, BEARING_FAULTS = ["inner", "outer"], ["inner", "outer", "ball"]
NEW_SITE, UNSEEN_FAULT = "machines-new-site", "machines-unseen-fault"


def list_folds() -> dict[str, list[str]]:
    """Lists each scenario's values of `unseen`. In one fold, no two rigs lack the same fault."""
    rigs = load_scenario(NEW_SITE).rigs
    labels = {
        rig: {row.label for table in load_dataset(rig).machines for row in table.recordings} for rig in rigs
    }
    rig_counts = Counter(label for rig in rigs for label in labels[rig])
    folds: list[dict[str, str]] = []  # each has the withheld fault by rig
    for rig in rigs:
        for fault in sorted(label for label in labels[rig] - {"healthy"} if rig_counts[label] > 1):
            if all(rig in fold or fault in fold.values() for fold in folds):
                folds.append({})
            next(fold for fold in folds if rig not in fold and fault not in fold.values())[rig] = fault
    return {NEW_SITE: list(rigs), UNSEEN_FAULT: [",".join(map(":".join, fold.items())) for fold in folds]}


def compute_scores(results: list[Result]) -> dict[str, float]:
    """Returns the scores, as fractions by title, over the results of one seed's folds."""
    records = [
        {
            "class": name,
            "rig": site.partition("-")[0],
            "total": sum(counts["likeliest"][label]),
            "likeliest": counts["likeliest"][label][label],
            "named": counts["named"][label][label],
            "named_any": sum(counts["named"][label]),
            "named_healthy": counts["named"][label][result["classes"].index("healthy")],
        }
        for result in results
        for site, counts in result["recordings"].items()
        for label, name in enumerate(result["classes"])
    ]
    sums = pd.DataFrame(records).query("total > 0").groupby(["class", "rig"]).sum()
    shares = sums.div(sums["total"], axis="index").groupby("class").mean()
    confident = pd.DataFrame([result["confident_answers"] for result in results]).sum()
    return {
        "Races, likeliest": shares.loc[RACE_FAULTS, "likeliest"].mean(),
        "Races, named": shares.loc[RACE_FAULTS, "named"].mean(),
        "Balanced, likeliest": shares["likeliest"].mean(),
        "Balanced, named": shares["named"].mean(),
        "Missed": shares.loc[BEARING_FAULTS, "named_healthy"].mean(),
        "False alarms": shares.loc["healthy", "named_any"] - shares.loc["healthy", "named_healthy"],
        "Confident and right": confident["right"] / max(confident["given"], 1),
    }


def main(
    out: Path,
    strategies: str = "relation-kd,envelope-rule,local,fedavg,fedproto,gossip,centralized",
    scenarios: str = f"{NEW_SITE},{UNSEEN_FAULT}",
    seeds: int = 5,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
) -> None:
    """Runs every fold into OUT, reusing finished runs, and prints mean ± standard deviation over seeds."""
    overrides = dict(setting.split("=", 1) for setting in settings or ())
    for scenario in scenarios.split(","):
        print(f"\n{scenario}")
        for strategy in strategies.split(","):
            scores = []
            for seed in range(seeds):
                common = {"scenario": scenario, "strategy": strategy, **overrides, "seed": seed}
                results = [
                    ensure_run(out / scenario / strategy / f"{seed}-{index}", common | {"unseen": fold})
                    for index, fold in enumerate(list_folds()[scenario])
                ]
                scores.append(compute_scores(results))
            cells = [
                f"{title} {values.mean():.1f}" + (f" ± {values.std():.1f}" if seeds > 1 else "")
                for title, values in (100 * pd.DataFrame(scores)).items()
            ]
            print(f"{format_method_name(results[0])}: {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
