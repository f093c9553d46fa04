"""Parsing of option files, --force_yml overrides and KEY=VALUE assignments."""

import sys
from pathlib import Path

import basicsr
import pytest
import yaml

from adllie.cli import main
from adllie_arch.errors import UserError
from adllie_model.options import parse_assignment
from tests.conftest import get_logged_values


@pytest.fixture
def parse_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "argv", sys.argv)

    def parse_content(content, *arguments):
        Path("typed.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setattr(sys, "argv", ["train.py", "-opt", "typed.yml", *arguments])
        return basicsr.utils.options.parse_options("site-packages")[0]

    return parse_content


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("manual_seed: 1", "manual_seed: '1'").replace("num_gpu: 0", "num_gpu: '0'"),
        lambda text: text.replace("lr: 0.001", "lr: 1e-3").replace("val_freq: 100", "val_freq: 1e2"),
        lambda text: text.replace("path: {}", "path:").replace("name: run", "name: run/"),
        lambda text: text.replace("  val:\n    dataroot", "  val:\n    <<: {name: toy}\n    dataroot"),
    ],
)
def test_equivalent_yaml_parses_identically(parse_options, opt, rewrite):
    text = yaml.safe_dump(opt)
    assert rewrite(text) != text
    assert parse_options(rewrite(text)) == parse_options(text)


def test_overrides_apply_before_parsing_and_do_not_affect_aliases(parse_options, opt):
    opt["datasets"]["val_2"] = opt["datasets"]["val"]  # dumped as an alias
    overrides = "name=2024", "manual_seed=none", "datasets:val:dataroot_lq=lr=1e-4/low", "train:warmup_iter=-1"
    parsed = parse_options(yaml.safe_dump(opt), "--force_yml", *overrides)
    assert (parsed["name"], parsed["train"]["warmup_iter"], type(parsed["manual_seed"])) == ("2024", -1, int)
    assert parsed["datasets"]["val"]["dataroot_lq"] == "lr=1e-4/low" != parsed["datasets"]["val_2"]["dataroot_lq"]


@pytest.mark.parametrize(
    ("old", "new", "override", "message"),
    [
        ("name: run", "name:", "scale=1", "name is missing"),
        ("name: run", "name: [a]", "scale=1", "name cannot be"),
        ("name: toy", "name: [a]", "scale=1", "datasets.train.name cannot be"),
        ("name: run", "name: /runs/a", "scale=1", "give a plain name"),
        ("manual_seed: 1", "manual_seed: one", "scale=1", "manual_seed cannot be 'one'"),
        ("manual_seed: 1", "manual_sed: 1", "scale=1", "did you mean 'manual_seed'"),
        ("num_gpu: 0", "num_gpu: all", "scale=1", "num_gpu cannot be 'all'"),
        ("  total_iter", "\ttotal_iter", "scale=1", "not valid YAML.* line"),
        ("", "", "train:total_iter", "write block:key=value"),
        ("", "", "train:consit_opt:dark=false", "did you mean 'consist_opt'"),
        ("", "", "train:optim_g:betas=[0.9,", "KEY=VALUE.*not valid YAML"),
        ("", "", "train:optim_g:betas=[__import__('os').mkdir('made')]*2", "KEY=VALUE"),
        ("", "", "trian:total_iter=1", "did you mean 'train'"),
        ("", "", "train.total_iter=1", "write train:total_iter"),
        ("", "", "train:scheduler:milestones:0=1", "milestones is not a block"),
        ("", "", "a:" * 40 + "b=1", "at most 32 levels"),
        ("scale: 1", "scale: 1\nscale: 2", "scale=1", "duplicate key 'scale'"),
        ("scale: 1", "scale: !!python/object/apply:os.mkdir [made]", "scale=1", "is not supported"),
        ("ADLLIEModel", "ADLIEModel", "datasets:train:iters=[1]", "model_type .*did you mean 'ADLLIEModel'"),
        ("model_type: ADLLIEModel", "", "scale=1", "model_type is missing"),
    ],
)
def test_invalid_option_is_reported(parse_options, opt, old, new, override, message):
    with pytest.raises(UserError, match=message):
        parse_options(yaml.safe_dump(opt).replace(old, new), "--force_yml", override)
    assert not Path("made").exists()


def test_overrides_add_and_remove_blocks(parse_options, opt):
    del opt["train"]["consist_opt"]
    opt["train"]["metric_opt"] = None
    overrides = "train:consist_opt:dark=false", "train:metric_opt:network=vgg16", "datasets:train:pds:physical=false"
    metric_overrides = "val:metrics:psnr_y:test_y_channel=true", "val:metrics:psnr_y:type=calculate_psnr"
    arguments = "--force_yml", *overrides, "--force_yml", *metric_overrides, "val:metrics:psnr=~", "datasets:val=none"
    parsed = parse_options(yaml.safe_dump(opt), *arguments)
    assert parsed["train"]["consist_opt"] == {"type": "NoiseConsistencyLoss", "dark": False}
    assert parsed["train"]["metric_opt"] == {"type": "AMDLoss", "network": "vgg16"}
    assert parsed["val"]["metrics"] == {"psnr_y": {"type": "calculate_psnr", "test_y_channel": True}}
    assert [(key, options["pds"]) for key, options in parsed["datasets"].items()] == [("train", {"physical": False})]


def test_file_without_adllie_types_is_parsed_by_basicsr(parse_options):
    original_hook = sys.excepthook
    text = "name: a\nname: b  # type: ADLLIEModel\nmodel_type: Own\nnum_gpu: 0\ndatasets: {}\npath: {}\nlr: 1e-4"
    parsed = parse_options(text, "--force_yml", "sizes=[1]*2")
    assert (parsed["name"], parsed["lr"], parsed["sizes"]) == ("b", "1e-4", [1, 1])
    with pytest.raises(FileNotFoundError):
        parse_options(text, "-opt", "missing.yml")
    with pytest.raises(yaml.YAMLError):
        parse_options("a: [")
    assert sys.excepthook is original_hook


def test_adllie_command_runs_no_code_from_a_file_without_adllie_types(parse_options):
    Path("stock.yml").write_text("model_type: SRModel\nname: !!python/object/apply:os.mkdir [made]")
    with pytest.raises(SystemExit, match="is not supported"):
        main(["train", "-opt", "stock.yml"])
    assert not Path("made").exists()


def test_output_roots_apply_to_training_resume_and_test(run_pipeline, opt, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    opt["path"] = {"experiments_root": "~/runs/", "results_root": "scores"}
    run_pipeline(opt)
    opt["train"]["total_iter"] = 5
    assert len(get_logged_values(run_pipeline(opt, "--auto_resume"), "l_pix")) == 1
    opt["path"]["pretrain_network_g"] = "~/runs/run/models/net_g_5.pth"
    run_pipeline(opt, runner="test")
    assert sorted(str(path) for path in Path().iterdir()) == ["home", "options.yml", "scores"]
    with pytest.raises(UserError, match="which a new run renames"):
        run_pipeline(opt)
    assert len(get_logged_values(run_pipeline(opt, "-opt", "home/runs/run/options.yml", "--auto_resume"), "l_pix")) == 0


def test_process_group_timeout_is_extended(parse_options, opt, monkeypatch):
    captured_keywords = {}
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(
        "torch.distributed.init_process_group", lambda backend, **keywords: captured_keywords.update(keywords)
    )
    monkeypatch.setattr("torch.distributed.broadcast_object_list", lambda objects: None)
    parse_options(yaml.safe_dump(opt), "--launcher", "pytorch")
    assert captured_keywords["timeout"].total_seconds() == 7200


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:optim_g:lr = 1e-3", ("train:optim_g:lr", 1e-3)),
        ("name=1e3", ("name", "1e3")),
        ("num_blocks=[1, 2]", ("num_blocks", [1, 2])),
        ("name=007", ("name", "007")),
        ("filename_tmpl={}", ("filename_tmpl", "{}")),
        ("weights=runs/a #1: b.pth", ("weights", "runs/a #1: b.pth")),
        ("lr=!!float 2e-4", ("lr", 2e-4)),
        ("layers=[relu1_1,'relu2_1']", ("layers", ["relu1_1", "relu2_1"])),
        ("sizes=[(1,2),None]", ("sizes", [(1, 2), None])),
        ("pixel_opt={type: L1Loss}", ("pixel_opt", {"type": "L1Loss"})),
        ("metric_opt=none", ("metric_opt", None)),
        ("dataroot_lq=a=b", ("dataroot_lq", "a=b")),
    ],
)
def test_assignment_value_is_read_as_in_an_option_file(text, expected):
    assert parse_assignment(text) == expected


@pytest.mark.parametrize("text", ["key", "=1", "key=["])
def test_malformed_assignment_is_rejected(text):
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_assignment(text)
