"""Arranges a robustness sweep for a table, CSV or JSON, and compares its means with thresholds."""

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from adllie.robustness.measurement import UNATTACKED, Robustness
from adllie_model.evaluation import score_files
from adllie_model.evaluation.scoring import Scores


def summarize_noise(scores: Scores) -> dict[str, float]:
    """Return the geometric means of k and sigma over the images, and each gate's mean Poisson weight."""
    if not (records := list(scores.noise.values())):
        return {}
    summary = {f"estimated_{key}": statistics.geometric_mean(row[key] for row in records) for key in ("shot", "read")}
    for number, gates in enumerate(zip(*(row["gates"] for row in records), strict=True), 1):
        summary[f"gate_{number}_poisson"] = statistics.fmean(gate["poisson"] for gate in gates)
    return summary


def tabulate_means(result: Robustness) -> str:
    """Return a block for each metric, with a row for each condition and a column for each of `result.rows`."""
    blocks = []
    for key in result.first_scores.mean:
        cells = [[key, "input RMS", *map(score_files.escape_text, result.rows)]]
        for condition, rms in result.input_rms.items():
            values = ([result.scores[name][condition].mean[key] for name in names] for names in result.rows.values())
            cells.append([str(condition), f"{rms:.2f}", *map(score_files.format_score, map(statistics.fmean, values))])
        blocks.append(cells)
    lines = dict.fromkeys(
        f"{score_files.escape_text(name)}: {line}"
        for name, row in result.scores.items()
        for scores in row.values()
        for line in score_files.describe_missing_scores(scores)
    )
    footer = f"Means of {result.describe_sample()}, seed {result.seed}. Input RMS is in 8-bit levels."
    return score_files.format_table(blocks, [*lines, footer, *score_files.describe_protocol(result.first_scores)])


def list_csv_rows(result: Robustness) -> list[dict[str, object]]:
    """Return a row of means for each network and condition."""
    return [
        {
            "checkpoint": score_files.to_text_cell(name),
            **condition._asdict(),
            "seed": result.seed,
            "input_rms": result.input_rms[condition],
            **scores.mean,
            **{f"{key}_change": value - row[UNATTACKED].mean[key] for key, value in scores.mean.items()},
            "match_mean": scores.protocol["match_mean"],
            **summarize_noise(scores),
        }
        for name, row in result.scores.items()
        for condition, scores in row.items()
    ]


def encode_result(result: Robustness, **sources: Any) -> dict[str, Any]:
    """Return the content of the JSON file. `sources` are only recorded, under "protocol"."""
    attacks = [
        {**key._asdict(), **key.get_parameters(result.pds), "input_rms": rms} for key, rms in result.input_rms.items()
    ]
    checkpoints = {
        name: [
            condition._asdict()
            | {key: value for key, value in score_files.encode_scores(scores).items() if key != "protocol"}
            for condition, scores in row.items()
        ]
        for name, row in result.scores.items()
    }
    return {
        "protocol": result.first_scores.protocol | sources,
        "seed": result.seed,
        "image_seeds": result.image_seeds,
        "attacks": attacks,
        "runs": {name: run._asdict() for name, run in result.runs.items()},
        "checkpoints": checkpoints,
    }


def list_failures(result: Robustness, thresholds: Mapping[str, float]) -> list[str]:
    """Return a line for each network and metric whose worst mean is worse than its threshold, or was not computed."""
    lines = []
    for name, (key, threshold) in itertools.product(result.scores, thresholds.items()):
        sign, means = 1 if result.first_scores.protocol["better"][key] == "higher" else -1, result.get_means(name, key)
        margins = {item: -math.inf if math.isnan(mean) else sign * (mean - threshold) for item, mean in means.items()}
        if failure_count := sum(margin < 0 for margin in margins.values()):
            worst = min(margins, key=margins.__getitem__)
            cause = f"{name}: {key} fails the threshold {threshold:g} in {failure_count} of {len(means)} conditions"
            lines.append(f"{cause}; the worst is {score_files.format_score(means[worst])}, with {worst}")
    return lines
