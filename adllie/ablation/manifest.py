"""sweep.json, which lists the score files of each row and seed of a sweep."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from adllie.ablation.digests import compute_short_digest
from adllie.ablation.jobs import Job
from adllie.ablation.methods import Method, read_method
from adllie.ablation.option_blocks import Options
from adllie.ablation.rows import Rows
from adllie_arch.errors import UserError
from adllie_model.files import open_atomic

MANIFEST_NAME = "sweep.json"
MANIFEST_PATTERN = "sweep*.json"


def _describe_datasets(tests: Mapping[int, Job]) -> dict[str, Any]:
    first_test = next(iter(tests.values()))
    return {
        dataset["name"]: {
            "scores": {
                seed: test.list_score_paths()[index].relative_to(test.output_directory).as_posix()
                for seed, test in tests.items()
            },
        }
        for index, (_, dataset) in enumerate(sorted(first_test.opt["datasets"].items()))
    }


def write_manifest(
    directory: Path, rows: Rows, tests: Mapping[str, Mapping[int, Job]], options: Mapping[str, Options]
) -> Path:
    """Write sweep.json, and return the path of its copy that a sweep with other rows or settings does not replace."""
    if (directory / MANIFEST_NAME).exists():
        read_manifest(directory / MANIFEST_NAME)  # a file of another program must not be replaced
    entries = [
        {"name": name, "settings": rows[name], "options": options[name], "datasets": _describe_datasets(tests[name])}
        for name in rows
    ]
    copy_path = directory / f"sweep_{compute_short_digest(entries)}.json"
    for path in (copy_path, directory / MANIFEST_NAME):
        with open_atomic(path) as file:
            file.write(json.dumps({"rows": entries}, indent=2).encode() + b"\n")
    return copy_path


def read_manifest(path: Path) -> dict[str, list[Method]]:
    """Return the rows of each test set."""
    try:
        entries = [
            (
                dataset_name,
                str(row["name"]),
                {int(k): path.parent / v for k, v in item["scores"].items()},
                item.get("digest"),
                dict(row.get("options", {})),
            )
            for row in json.loads(path.read_bytes())["rows"]
            for dataset_name, item in row["datasets"].items()
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is corrupt or was not written by adllie sweep: move it, and sweep again") from error
    methods: dict[str, list[Method]] = {}
    for dataset_name, name, score_paths, digest, options in entries:
        methods.setdefault(dataset_name, []).append(replace(read_method(name, score_paths, digest), options=options))
    return methods
