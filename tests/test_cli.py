import os
import re
import runpy
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from adllie.cli import _limit_spin_waiting, main
from adllie_model.image_io.images import to_array, to_tensor, write_image
from adllie_model.pds import PDS, apply_attack
from tests.conftest import ROOT, write_options


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def read_png(path):
    return imagecodecs.png_decode(path.read_bytes())


def list_imported_packages(*arguments):
    """Run the command in a fresh interpreter, and return the top-level packages that it imported."""
    program = "import atexit, sys, adllie.cli; atexit.register(lambda: print(*sys.modules)); adllie.cli.main()"
    output = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)], text=True)
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


def test_help_imports_neither_torch_nor_pydantic():
    """Each command that is named has its module imported and its arguments declared."""
    output = subprocess.check_output([sys.executable, "-m", "adllie", "--help"], text=True)
    commands = re.findall(r"^  ([a-z]+)  ", output, re.MULTILINE)
    assert {"enhance", "test", "doctor"} < set(commands)
    assert list_imported_packages("--help", *commands) & {"argparse", "numpy", "pydantic", "torch"} == {"argparse"}


def test_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--version")
    assert re.fullmatch(r"adllie \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_commands_import_only_what_they_need_and_limit_spin_waiting(tmp_path, pairs):
    """Both are visible only in a fresh interpreter."""
    inputs = [tmp_path / f"photo_{suffix}.{suffix}" for suffix in ("jpg", "png", "tif", "webp")]
    for path in inputs:
        Image.new("RGB", (16, 16), (9, 12, 20)).save(path)
    program = f"""
import sys
from adllie.cli import main
main()
assert "cv2" not in sys.modules
main(["evaluate", {str(pairs / "low")!r}, {str(pairs / "high")!r}])
assert "basicsr" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", program, "enhance", *inputs, "-o", tmp_path / "output"]
    process = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert len(list((tmp_path / "output").glob("photo_*"))) == len(inputs)
    assert "GOMP_SPINCOUNT = '3000'" in process.stderr or sys.platform != "linux"


@pytest.mark.parametrize("variables", [{"GOMP_SPINCOUNT": "7"}, {"OMP_WAIT_POLICY": "passive"}])
def test_users_openmp_setting_is_kept(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    _limit_spin_waiting()
    assert os.environ == variables


def test_attack_is_reproducible_by_seed_and_scales_with_shot_gain(tmp_path, pairs):
    def sample_noise(shot, seed):
        noise_arguments = "--shot", shot, "--read", 0, "--seed", seed, "--noise-only", "--overwrite"
        run_cli("attack", pairs / "high/0.png", "-o", tmp_path / "a.png", *noise_arguments)
        return read_png(tmp_path / "a.png").astype(float) - read_png(pairs / "high/0.png")

    assert np.array_equal(sample_noise("1e-4", 1), sample_noise("1e-4", 1))
    assert not np.array_equal(sample_noise("1e-4", 1), sample_noise("1e-4", 2))
    assert sample_noise("4e-4", 1).std() / sample_noise("1e-4", 1).std() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.uint16, 3), (np.uint16, 4)])
def test_attack_keeps_bit_depth_and_alpha(tmp_path, dtype, channels):
    image = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(5, 7, channels), dtype=dtype)
    write_image(tmp_path / "夜 1.PNG", image)
    run_cli("attack", tmp_path / "夜 1.PNG", "-o", tmp_path / "new/b.png", "--shot", 0, "--read", 0, "--noise-only")
    np.testing.assert_array_equal(read_png(tmp_path / "new/b.png"), image, strict=True)


def test_attack_on_tall_photo_has_no_seams(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(1025, 6, 3), dtype=np.uint8)
    write_image(tmp_path / "a.png", image)
    run_cli("attack", tmp_path / "a.png", "-o", tmp_path / "b.png", "--shot", 0, "--read", 0, "--seed", 0)
    batch = to_tensor(image)[None]
    expected = to_array(apply_attack(batch, PDS().attack(batch, 0, 0, seed=0))[0])
    np.testing.assert_allclose(read_png(tmp_path / "b.png"), expected.astype(int), atol=1)


def test_attack_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    run_cli("attack", tmp_path / "a.jpg", "-o", tmp_path / "b.jpg", "--shot", 0, "--read", 0, "--camera", "sony a7")
    assert Image.open(tmp_path / "b.jpg").size == (4, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("attack a.png -o a.png --shot 0 --read 0", "the input itself"),
        ("attack a.png -o b.txt --shot 0 --read 0", "end the name in .png"),
        ("attack notes.txt -o b.png --shot 0 --read 0", "not an image"),
        ("attack a.png -o b.png --shot -1 --read 0", "not a number of 0 or more"),
        ("attack a.png -o b.png --shot 0 --read 0 --camera 1,2,x", "--camera"),
        ("lmdb low high -o out", "no directory"),
        ("train -opt missing.yml", "no option file"),
        ("train -opt notes.txt", "has no `name`"),
        ("demo -o .", "holds other files"),
        ("demo", "--no-amd"),
    ],
)
def test_user_error_is_one_line_and_writes_no_file(tmp_path, monkeypatch, capsys, arguments, message):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "a.png", np.zeros((2, 2, 3), np.uint8))
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    (line,) = (capsys.readouterr().err if exit_info.value.code == 2 else exit_info.value.code).splitlines()
    assert message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "notes.txt"]


def test_lmdb_script_output_trains_without_the_hook(tmp_path, monkeypatch, capsys, pairs, opt):
    monkeypatch.setenv("ADLLIE_HOOK", "0")
    monkeypatch.setattr(sys, "argv", ["script", str(pairs / "low"), str(pairs / "high"), "-o", str(tmp_path / "db")])
    runpy.run_path(ROOT / "datasets/prepare_lmdb.py", run_name="__main__")
    assert capsys.readouterr().out.startswith("6 pairs")
    for dataset in opt["datasets"].values():  # both datasets open one database, also in workers
        dataset.update(dataroot_lq="db/lq.lmdb/", dataroot_gt="db/gt.lmdb", num_worker_per_gpu=1, cache_mb=0)
    train = [sys.executable, "-m", "adllie", "train", "-opt", write_options(opt, tmp_path), "--force_yml", "name=other"]
    subprocess.run(train, cwd=tmp_path, check=True)
    assert (tmp_path / "experiments/other/models/net_g_latest.pth").is_file()


def test_doctor_reports_hook_and_registered_names(capsys, monkeypatch):
    run_cli("doctor")
    report = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert report["hook"] == "active"
    assert "FourLLIEPlus" in report["arch"].split(", ")
    monkeypatch.setenv("ADLLIE_HOOK", "0")
    run_cli("doctor")
    assert "not active" in capsys.readouterr().out


@pytest.mark.parametrize(("iteration_count", "min_gain"), [(1, -3), pytest.param(40, 3, marks=pytest.mark.slow)])
def test_demo_trains_and_scores_held_out_photos(tmp_path, capsys, iteration_count, min_gain):
    run_cli("demo", "-o", tmp_path, "--no-amd", "--iterations", iteration_count)
    scores = [line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:3]]
    assert all(float(output_psnr) > float(input_psnr) + min_gain for input_psnr, output_psnr in scores)
    assert read_png(tmp_path / "before_after.png").shape[0] == 2 * 256
