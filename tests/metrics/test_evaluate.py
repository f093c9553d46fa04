import csv
import io
import json
import math

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from adllie.cli import main
from adllie_arch import LEDNet, RetinexFormer
from adllie_model.image_io.images import decode_image, write_image
from tests.conftest import TINY_RETINEXFORMER, write_pairs


@pytest.fixture
def evaluate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_evaluate(*arguments):
        main(["evaluate", *map(str, arguments)])
        printed = capsys.readouterr().out
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in arguments else printed

    return run_evaluate


def read_image(path):
    return decode_image(path.read_bytes(), path)


def test_table_json_and_csv_report_means_over_images(evaluate, pairs, tmp_path):
    directories = pairs / "low", pairs / "high"
    scores = evaluate(*directories, "--json", "-o", "new/scores.JSON", "-o", "scores.csv")
    errors = [((3.0 * read_image(pairs / "low" / f"{number}.png")) ** 2).mean() for number in range(6)]
    expected = [10 * math.log10(255**2 / error) for error in errors]
    assert [row["psnr"] for row in scores["images"].values()] == pytest.approx(expected)
    assert scores["mean"]["psnr"] == pytest.approx(np.mean(expected))
    assert json.loads((tmp_path / "new/scores.JSON").read_text()) == scores
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["ssim"]) for row in rows] == [row["ssim"] for row in (*scores["images"].values(), scores["mean"])]

    table, per_image_table = evaluate(*directories), evaluate(*directories, "--per-image", "--metrics", "PSNR, ssim")
    assert f"{scores['mean']['psnr']:.4f}  {scores['mean']['ssim']:.5f}" in table
    assert "no mean-matching, no self-ensemble" in table and "ssim: SSIM on rounded luma" in table
    assert len(per_image_table.splitlines()) == len(table.splitlines()) + 6


def test_two_files_are_paired_regardless_of_names(evaluate, pairs):
    assert evaluate(pairs / "low/3.png", pairs / "low/4.png", "--json")["images"].keys() == {"3"}
    pair_scores = evaluate(pairs / "low/3.png", pairs / "high/3.png", "--json")["mean"]
    assert pair_scores == evaluate(pairs / "low", pairs / "high", "--json")["images"]["3"]


def test_mean_matching_is_named_and_an_infinite_psnr_is_valid_json(evaluate, pairs, tmp_path):
    arguments = pairs / "low", pairs / "high", "--match-mean"
    scores = evaluate(*arguments, "--json", "-o", "scores.csv")
    assert scores["mean"] == {"psnr": "Infinity", "ssim": 1}
    assert scores["protocol"]["match_mean"]
    assert "WITH mean-matching" in evaluate(*arguments)
    assert (tmp_path / "scores.csv").read_text("utf-8").splitlines()[-1] == '"mean",inf,1.0,True,False'


def test_image_names_are_escaped(evaluate, tmp_path):
    names = ["=1+1", "@a", "-2", "007", "1e5", "mean", 'a,"b";=c', "\x1b[2Jé\n"]
    write_pairs(tmp_path, [f"{name}.png" for name in names])
    assert "\x1b" not in evaluate("low", "high", "--per-image", "-o", "scores.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines())]
    assert set(cells[1:-1]) == {f"./{name}" for name in names[:-1]} | {"./\\x1b[2Jé\\n"}
    assert set(evaluate("low", "high", "--json")["images"]) == set(names)


def test_suffix_case_format_and_depth_do_not_change_scores(evaluate, tmp_path):
    write_pairs(tmp_path, ["a.png", "clip/b.png"])
    write_image(tmp_path / "saved/A_run.TIF", read_image(tmp_path / "low/a.png").astype(np.uint16) * 257)
    write_image(tmp_path / "saved/clip/b_run.bmp", read_image(tmp_path / "low/clip/b.png"))
    (tmp_path / "saved/Thumbs.db").touch()
    assert evaluate("saved", "high", "--suffix", "_run", "--json")["mean"] == evaluate("low", "high", "--json")["mean"]


def test_uncomputable_score_is_reported_and_excluded_from_mean(evaluate, photo, tmp_path):
    from basicsr.metrics import calculate_niqe

    rgb = photo.permute(1, 2, 0).contiguous().numpy()
    for name, image in {"photo": rgb, "black": 0 * rgb, "grey": 0 * rgb + 90, "tiny": rgb[:100, :100]}.items():
        write_image(tmp_path / f"results/{name}.png", image)
    scores = evaluate("results", "--json")
    assert (
        scores["mean"]
        == scores["images"]["photo"]
        == {"niqe": pytest.approx(calculate_niqe(rgb[..., ::-1], 0, convert_to="gray"), abs=5e-3)}
    )
    assert scores["images"]["black"] == {"niqe": None}
    assert scores["not_computed"]["niqe"].keys() == {"black", "grey", "tiny"}
    assert "for 1 of 4 images: tiny; the mean is of the others" in evaluate("results")


def test_fid_has_no_per_image_score(evaluate, pairs, tmp_path, small_inception):
    scores = evaluate(pairs / "low", pairs / "high", "--metrics", "fid,psnr", "--json")
    assert scores["mean"]["fid"] > 1
    assert scores["images"]["0"].keys() == {"psnr"}
    write_pairs(tmp_path, ["only.png"])
    assert "fid not computed (fewer than two images)" in evaluate("low", "high", "--metrics", "fid", "--per-image")


@pytest.mark.parametrize("ensemble", [False, True])
def test_weights_scores_equal_test_runner_and_saved_results(evaluate, run_pipeline, opt, pairs, tmp_path, ensemble):
    opt["network_g"]["type"] = "RetinexFormer"
    torch.save({"params": RetinexFormer(**TINY_RETINEXFORMER).state_dict()}, "weights.pth")
    opt["path"]["pretrain_network_g"], opt["datasets"]["val"]["dataroot_lq"] = "weights.pth", str(pairs / "low")
    opt["val"].update(save_img=True, match_mean=True, self_ensemble=ensemble)
    opt["val"]["metrics"]["ssim"] = {"type": "calculate_ssim_luma"}
    lines = run_pipeline(opt, runner="test")
    assert any(f"toy, with mean-matching{' and self-ensemble' * ensemble}\n" in line for line in lines)
    tested = json.loads((tmp_path / "results/run/scores_toy.json").read_text())

    common = pairs / "high", "--match-mean", "--json"
    enhanced = evaluate(
        opt["datasets"]["val"]["dataroot_lq"], *common, "--weights", "weights.pth", *["--self-ensemble"] * ensemble
    )
    assert enhanced["protocol"]["checksums"] == tested["protocol"]["checksums"] != {}
    assert enhanced["protocol"]["self_ensemble"] == tested["protocol"]["self_ensemble"] == ensemble
    assert enhanced["mean"] == pytest.approx(tested["mean"], abs=1e-3)
    assert evaluate("results/run/visualization/toy", *common)["images"] == tested["images"]
    unmatched = evaluate("results/run/visualization/toy", pairs / "high", "--json")
    assert unmatched["mean"]["psnr"] < tested["mean"]["psnr"] - 1  # saved results are not mean-matched


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("low --metrics psnr", "psnr needs references"),
        ("low --match-mean", "--match-mean needs references"),
        ("low high --self-ensemble", "add --weights"),
        ("low high --set connection=no", "add --weights"),
        ("low high -o scores.xlsx", "end the name in .json or .csv"),
        ("low high -o low/a.png/scores.csv", "cannot write"),
        ("low high --metric-weights psnr=file", "has no weights"),
        ("low high --device cuda:99", "'cuda:99' is unavailable"),
        ("low/a.png high", "pass two files"),
        ("low fewer/high", "b.png"),
        ("low smaller/high", "a.png is 48x40"),
        ("low damaged/high", "b.png is damaged"),
    ],
)
def test_user_error_is_one_line(evaluate, tmp_path, arguments, message):
    for directory, names in {".": "ab", "fewer": "a", "damaged": "ab"}.items():
        write_pairs(tmp_path / directory, [f"{name}.png" for name in names])
    write_pairs(tmp_path / "smaller", ["a.png", "b.png"], (40, 47))
    (tmp_path / "damaged/high/b.png").write_text("not an image")
    with pytest.raises(SystemExit, match=message) as exit_info:
        evaluate(*arguments.split())
    assert "\n" not in str(exit_info.value)


def test_jpeg_suffixes_are_scored_and_comparisons_are_skipped(evaluate):
    for name in ("a.jfif", "b.JPE", "a.jfif.compare.jpg"):
        Image.new("RGB", (16, 16)).save(name, "JPEG")
    assert evaluate(".", ".", "--json")["images"].keys() == {"a", "b"}


@pytest.mark.parametrize("variant", ["rotated.png", "rotated.tif", "rotated.webp", "p3.png", "lossless.heic"])
def test_rotated_reprofiled_or_heic_copy_scores_as_the_original(evaluate, photo, degraded, tmp_path, variant):
    original = Image.fromarray(degraded.permute(1, 2, 0).numpy())
    original.save("original.png")
    Image.fromarray(photo.permute(1, 2, 0).numpy()).save("reference.png")
    (tmp_path / "copies").mkdir()
    copy_path = tmp_path / "copies" / variant
    if variant.startswith("rotated"):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        original.transpose(Image.Transpose.ROTATE_90).save(copy_path, exif=exif, lossless=True)
    elif variant == "p3.png":
        primaries = (0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1)
        profile = imagecodecs.cms_profile("rgb", whitepoint=(0.3127, 0.329, 1), primaries=primaries, gamma=1.8)
        converted = ImageCms.profileToProfile(original, ImageCms.createProfile("sRGB"), io.BytesIO(profile))
        assert np.abs(np.asarray(converted, int) - np.asarray(original)).mean() > 5
        converted.save(copy_path, icc_profile=profile)
    else:
        pillow_heif.from_pillow(original).save(copy_path, quality=-1, chroma=444, matrix_coefficients=0)
    expected = evaluate("original.png", "reference.png", "--json")["mean"]
    tolerance = 2e-3 if variant == "p3.png" else 0  # the conversion rounds to 8 bits
    assert evaluate(copy_path, "reference.png", "--json")["mean"] == pytest.approx(expected, rel=tolerance, abs=0)
    assert float(evaluate("copies", "copies", "--json")["mean"]["psnr"]) == math.inf  # directory discovery finds it


@pytest.mark.parametrize("directories", [("dark", "bright"), ("train", "test")])
def test_without_references_every_image_is_scored(evaluate, tmp_path, directories):
    names = {"d", *(f"{directory}/a" for directory in (*directories, "beach"))}
    for name in names:
        write_image(tmp_path / f"trip/{name}.png", np.zeros((4, 4, 3), np.uint8))
    assert evaluate("trip", "--json")["images"].keys() == names


def test_settings_apply_as_in_enhance(evaluate, capsys, tmp_path):
    write_pairs(tmp_path, ["a.png"])
    torch.save({"params": LEDNet([4, 4, 4, 4]).state_dict()}, "w.pth")
    arguments = ["--weights=w.pth", "--set=value_range=signed", "--set=connection=no"]
    scores = evaluate("low", "high", "--json", *arguments)
    assert scores["protocol"]["settings"] == {"value_range": "signed", "connection": False}
    main(["evaluate", "low", "high", *arguments[:2]])
    assert capsys.readouterr().err.startswith("adllie: w.pth does not record")
    main(["enhance", "low", "-o", "out", *arguments])
    capsys.readouterr()
    assert evaluate("out", "high", "--json")["mean"] == pytest.approx(scores["mean"], abs=1e-2)
