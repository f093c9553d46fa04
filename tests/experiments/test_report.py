"""adllie report"""

import csv
import io
import json
import math
import shutil
from pathlib import Path

import markdown
import pytest

from adllie.cli import main
from tests.conftest import write_pairs


@pytest.fixture
def run_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        main(["report", *map(str, arguments)])
        return capsys.readouterr().out

    return run_command


def write_score_file(path, offset=0.0, names="abc", metrics=("psnr", "lpips"), **protocol):
    images = {name: dict.fromkeys(metrics, 20 + index + offset) for index, name in enumerate(names)}
    mean = dict.fromkeys(metrics, 20 + (len(names) - 1) / 2 + offset)
    flags = {"rounded_to_8_bits": True, "match_mean": False, "self_ensemble": False}
    protocol = {"metrics": {metric: f"definition of {metric}" for metric in metrics}, **flags} | protocol
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"mean": mean, "images": images, "not_computed": {}, "protocol": protocol}))
    return path


def parse_markdown_rows(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:] if line.startswith("|")]
    return {name: cells for name, *cells in rows}


def parse_csv_rows(text):
    return {row["row"].removeprefix("./"): row for row in csv.DictReader(io.StringIO(text))}


def test_report_has_mean_std_difference_and_best_values(run_report):
    arguments = [f"base={write_score_file(f'base{offset}.json', offset, parameters=1200)}" for offset in (0, 2)]
    arguments.append("new=" + write_score_file("new.json", 3))
    rows = parse_markdown_rows(run_report(*arguments))
    assert rows["base"] == ["2 of 2", "1,200", "22.00 +- 1.41", "baseline", "**22.0000 +- 1.4142**", "baseline"]
    assert rows["new"][:3] == ["1 of 1", "n/a", "**24.00**"]
    assert rows["new"][3].startswith("+2.00 [-")
    base = parse_csv_rows(run_report(*arguments, "--format", "csv", "--baseline", "new"))["base"]
    assert [float(base[f"psnr{suffix}"]) for suffix in ("", "_std", "_difference")] == [22, math.sqrt(2), -2]
    assert (base["psnr_is_best"], base["lpips_is_best"]) == ("False", "True")
    assert "3 whole images" in base["protocol"]
    assert r"\textbf{22.0000 $\pm$ 1.4142}" in run_report(*arguments, "--format", "latex")


@pytest.mark.parametrize(
    ("protocol", "flags", "expected"),
    [({}, [], []), ({}, ["--lower-is-better", "error"], ["0.json"]), ({"better": {"error": "higher"}}, [], ["1.json"])],
)
def test_unknown_direction_is_not_guessed(run_report, protocol, flags, expected):
    files = [write_score_file(f"{offset}.json", offset, metrics=["error"], **protocol) for offset in (0, 1)]
    assert [
        name for name, cells in parse_markdown_rows(run_report(*files, *flags)).items() if "**" in cells[2]
    ] == expected


def test_set_metric_resamples_only_seeds(run_report):
    arguments = []
    for index, (name, fid) in enumerate([("a", 50), ("a", 52), ("b", 40), ("b", 42)]):
        content = json.loads(Path(write_score_file(f"{index}.json", metrics=["fid"])).read_text())
        Path(f"{index}.json").write_text(json.dumps(content | {"mean": {"fid": fid}, "images": {"x": {}, "y": {}}}))
        arguments.append(f"{name}={index}.json")
    text = run_report(*arguments)
    assert parse_markdown_rows(text)["b"][2] == "**41.00 +- 1.41**"
    assert "-10.00 [" in text and "Only seeds are resampled for fid" in text


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("a|b", r"a\textbar{}b"),
        ("_no_gate_ 5%", r"\_no\_gate\_ 5\%"),
        (r"a\|b\input{x}", r"a\textbackslash{}\textbar{}b\textbackslash{}input\{x\}"),
        ("=1+1", "=1+1"),
        ("[x](y) **z** `c`", "{[}x](y) {*}{*}z{*}{*} {`}c{`}"),
        ("#1 -- $x^2$", r"\#1 -{}- \$x\textasciicircum{}2\$"),
        ("<b>R&amp;D</b>", r"\textless{}b\textgreater{}R\&amp;D\textless{}/b\textgreater{}"),
    ],
)
def test_names_stay_text(run_report, name, latex):
    arguments = f"{name}={write_score_file('a.json')}", write_score_file("b.json")
    html_name = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    html = markdown.markdown(run_report(*arguments), extensions=["tables"]).replace("&#36;", "$")
    assert f"<td>{html_name}</td>" in html and f"Differences are from {html_name}," in html
    assert f"\n{latex} " in run_report(*arguments, "--format", "latex")
    assert list(csv.reader(io.StringIO(run_report(*arguments, "--format", "csv"))))[1][0] == f"./{name}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": "abd"}, r"differ in images \(only one has c, d\)"),
        ({"match_mean": True}, "differ in match_mean"),
        ({"self_ensemble": True}, "differ in self_ensemble"),
        ({"references": "other"}, "differ in references"),
        ({"dataset": {"input_attack": 1}}, "differ in input_attack"),
    ],
)
def test_mixed_protocols_need_a_flag_and_get_a_note(run_report, change, message):
    common = {"references": "high", "dataset": {}}
    files = write_score_file("a.json", **common), write_score_file("b.json", **common | change)
    for arguments in (files, [f"row={file}" for file in files]):
        with pytest.raises(SystemExit, match=message):
            run_report(*arguments)
    assert "NOT comparable: a.json and b.json differ" in run_report(*files, "--allow-mixed")


def test_directories_are_scored_like_the_other_runs(run_report, tmp_path):
    write_pairs(tmp_path / "data", ["a.png", "b.png", "c.png"])
    main(["evaluate", "data/low", "data/high", "--metrics", "psnr,ssim_rgb", "-o", "evaluated.json"])
    Path("evaluated.json").write_text(Path("evaluated.json").read_text().replace('"ssim_rgb"', '"ssim"'))
    Path("method").mkdir()
    for name in "abc":
        shutil.copy(f"data/low/{name}.png", f"method/{name}_out.png")
    row = parse_csv_rows(run_report("evaluated.json", "method", "--suffix", "_out", "--format", "csv"))["method"]
    assert float(row["psnr_difference_high"]) == float(row["ssim_difference_low"]) == 0
    with pytest.raises(SystemExit, match="differ in match_mean"):
        run_report("evaluated.json", "data/low", "--match-mean")
    Path("method/c_out.png").unlink()
    with pytest.raises(SystemExit, match="has no partner"):
        run_report("method", "--suffix", "_out", "--references", "data/high")


def test_directory_is_limited_to_the_held_out_images(run_report, tmp_path):
    write_pairs(tmp_path, ["a.png", "b.png", "c.png"])
    write_score_file("run.json", names="ab", metrics=["psnr"], references="high")
    text = run_report("run.json", "low", "--allow-mixed")
    assert "2 whole images" in text and "differ in images" not in text
    assert "differ in the definition of psnr" in text


@pytest.mark.parametrize(("split", "dataset"), [("train", {"hold_out": 2, "phase": "val"}), ("val", {"phase": "val"})])
def test_directory_is_scored_against_the_split_of_the_runs(run_report, tmp_path, split, dataset):
    for name in ("train", "val", "test"):  # the same names show other scenes in each split
        write_pairs(tmp_path / "data" / name, [f"{stem}.png" for stem in ("abc" if name == split else "cab")])
    write_score_file("run.json", names="ab", metrics=["psnr"], dataset={"dataroot_gt": "data", **dataset})
    text = run_report("run.json", f"exact=data/{split}/high", "--allow-mixed", "--format", "csv")
    assert float(parse_csv_rows(text)["exact"]["psnr"]) == math.inf and "differ in images" not in text


@pytest.mark.parametrize("has_checksums", [True, False])
def test_references_do_not_depend_on_the_current_directory(run_report, tmp_path, monkeypatch, has_checksums):
    for project, names in (("first", "ab"), ("copy", "ab"), ("other", "ba")):
        monkeypatch.chdir(write_pairs(tmp_path / project, [f"{name}.png" for name in names]))
        main(["evaluate", "low", "high", "--metrics", "psnr", "-o", "scores.json"])
        if not has_checksums:
            Path("scores.json").write_text(Path("scores.json").read_text().replace('"checksums"', '"unused"'))
    rows = parse_csv_rows(
        run_report("../first/scores.json", "../copy/scores.json", "x=../first/low", "--format", "csv")
    )
    assert float(rows["x"]["psnr_difference_high"]) == 0
    with pytest.raises(SystemExit, match="differ in references"):
        run_report("../first/scores.json", "scores.json")
    shutil.rmtree("../first/high")
    with pytest.raises(SystemExit, match=r"differ in references|pass --references"):
        run_report("../first/scores.json", "../first/low")


def test_manifest_of_version_0_3_is_read(run_report):
    rows = []
    for name, offset, digest in (("a", 0, "0123"), ("b", 1, "0123"), ("c", 2, "4567")):
        write_score_file(f"old/results/{name}/scores_val.json", offset, dataset={"dataroot_gt": "/absent"})
        scores = {"1": f"results/{name}/scores_val.json", "2": "results/pending/scores_val.json"}
        rows.append({"name": name, "settings": [], "datasets": {"val": {"digest": digest, "scores": scores}}})
    Path("old/sweep.json").write_text(json.dumps({"rows": rows}))
    text = run_report("old", "--allow-mixed")
    assert parse_markdown_rows(text)["b"][:4] == ["1 of 2", "n/a", "22.00", "+1.00 [+1.00, +1.00]"]
    assert "a and c differ in the digest" in text and "a and b differ" not in text


def test_seed_without_a_score_makes_the_mean_unavailable(run_report):
    files = write_score_file("a.json"), write_score_file("b.json", metrics=["psnr"])
    assert parse_markdown_rows(run_report(*(f"row={file}" for file in files)))["row"][2:] == ["21.00 +- 0.00", "n/a"]


def test_output_file_is_not_replaced_without_overwrite(run_report):
    text = run_report(write_score_file("a.json"), "-o", "table.tex")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_report(write_score_file("b.json", 1), "-o", "table.tex")
    assert Path("table.tex").read_text() == text
    assert run_report("b.json", "-o", "table.tex", "--overwrite") == Path("table.tex").read_text() != text


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("absent", "there is no absent"),
        ("x=a.json x=a.json", "passed twice"),
        ("a.json a.json", "two rows are named|passed twice"),
        ("a.json --baseline b", "--baseline cannot be 'b'"),
        ("a.json --metrics psrn", "did you mean 'psnr'"),
        ("list.json", "not a scores file"),
        ("run", "--dataset"),
        ("attacks", "from adllie robustness"),
        ("attacks/robustness.json", "from adllie robustness"),
        ("tuned", "contains the checkpoint"),
        (".", "directory of runs"),
        ("a.json -o table.txt", "--format"),
    ],
)
def test_invalid_arguments_exit_with_the_cause(run_report, command_line, message):
    for path in ("a.json", "run/scores_first.json", "run/scores_second.json"):
        write_score_file(path)
    for path, text in {"list.json": "[]", "attacks/robustness.json": '{"checkpoints": {}}', "tuned/a.pth": ""}.items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    with pytest.raises(SystemExit, match=message):
        run_report(*command_line.split())


def test_report_is_utf8_under_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["report", f"größe={write_score_file(tmp_path / 'a.json')}", "-o", str(tmp_path / "table.md")])
    assert "größe".encode() in stdout.buffer.getvalue() == (tmp_path / "table.md").read_bytes()
