import os
import platform
import resource
import shutil
import signal
from collections import Counter

import lmdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adllie_arch.errors import UserError
from adllie_model.data.dataset import PDSPairedDataset
from adllie_model.data.storage import DirectoryStore
from adllie_model.data.tiled_image import TiledImage, append_tiles, encode_tiles
from adllie_model.image_io.images import write_image
from tests.conftest import get_dataroots, write_pairs
from tests.data.helpers import are_samples_equal, make_scene_image, run_lmdb_command
from tests.host.processes import run_forked

NAMES = [f"{index:02}.png" for index in range(40)]  # 01 is not among the pairs that the integrity check decodes


def make_checked_dataset(root, **options):
    return PDSPairedDataset({"dataroot_lq": str(root), "dataroot_gt": str(root), "cache_mb": 0, **options})


def truncate_file(path):
    os.truncate(path, path.stat().st_size * 9 // 10)


def swap_low_and_high(root, name=""):
    (root / "low" / name).rename(root / "temporary")
    (root / "high" / name).rename(root / "low" / name)
    (root / "temporary").rename(root / "high" / name)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".npy"])
@pytest.mark.parametrize(
    ("defect", "message"), [("truncated", "is damaged"), ("size", "is 48x31"), ("link", "cannot read")]
)
def test_invalid_uncached_file_is_reported_before_training(tmp_path, suffix, defect, message):
    root, save = tmp_path / "set", np.save if suffix == ".npy" else write_image
    for side in ("low", "high"):
        (root / side).mkdir(parents=True)
        for name in NAMES:
            save((root / side / name).with_suffix(suffix), make_scene_image(name))
    invalid_path = root / f"high/01{suffix}"
    if defect == "link":
        invalid_path.unlink()
        invalid_path.symlink_to(tmp_path / "missing")
    else:
        truncate_file(invalid_path) if defect == "truncated" else save(invalid_path, make_scene_image(0, (31, 48)))
    with pytest.raises(UserError, match=f"high/01{suffix} {message}|{message} .*high/01"):
        make_checked_dataset(root)
    with pytest.raises(SystemExit, match=message):
        run_lmdb_command(root, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sizes_are_compared_after_orientation(tmp_path):
    write_pairs(tmp_path, NAMES)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(tmp_path / "low/01.png").rotate(90, expand=True).save(tmp_path / "low/01.jpg", exif=exif)
    (tmp_path / "low/01.png").unlink()
    assert {item["lq"].shape for item in make_checked_dataset(tmp_path, batch_size_per_gpu=2)} == {(3, 40, 48)}


@pytest.mark.parametrize("name", ["", "3.png"], ids=["all", "one"])
def test_swapped_pairs_are_rejected_unless_allowed(tmp_path, name):
    swap_low_and_high(root := write_pairs(tmp_path / "set", [f"{index}.png" for index in range(6)]), name)
    with pytest.raises(UserError, match=f"low/{name}.* swapped"):
        make_checked_dataset(root)
    with pytest.raises(SystemExit, match="swapped"):
        run_lmdb_command(root, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run_lmdb_command(root, "-o", tmp_path / "out", "--allow-brighter")
    assert len(make_checked_dataset(tmp_path / "out", allow_brighter=True)) == 6


def test_equal_roots_black_pairs_and_mixed_exposures_are_accepted(tmp_path):
    write_pairs(tmp_path / "mixed", NAMES[:6])
    for name in NAMES[:3]:
        swap_low_and_high(tmp_path / "mixed", name)
    for side, level in (("low", 1), ("high", 0)):
        write_image(tmp_path / f"black/{side}/a.png", np.full((8, 8, 3), level, np.uint8))
    assert [len(make_checked_dataset(tmp_path / root)) for root in ("mixed", "mixed/high", "black")] == [6, 6, 1]


def delete_key(database):
    with lmdb.open(str(database), map_size=2**24) as environment, environment.begin(write=True) as transaction:
        transaction.delete(b"01")


def flip_tile_bit(database):
    content = bytearray((database / "tiles.bin").read_bytes())
    content[100] ^= 1
    (database / "tiles.bin").write_bytes(content)


def duplicate_key(database):
    with (database / "meta_info.txt").open("a") as file:
        file.write("01.png (40,48,3) 1\n")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (delete_key, "no image 01"),
        (flip_tile_bit, "tiles.bin is damaged"),
        (duplicate_key, "has both 01 and 01"),
        (lambda database: truncate_file(database / "tiles.bin"), "truncated tiles.bin"),
        (lambda database: (database / "tiles.bin").unlink(), "tiles.bin"),
        (lambda database: (database / "meta_info.txt").unlink(), "no readable meta_info.txt"),
        (lambda database: truncate_file(database / "thumbnails.npz"), "damaged thumbnails.npz"),
        (shutil.rmtree, "gt.lmdb"),
    ],
)
def test_corrupt_database_is_reported_before_training(tmp_path, corrupt, message):
    run_lmdb_command(write_pairs(tmp_path / "set", NAMES), "-o", tmp_path / "out", "--tiled")
    corrupt(tmp_path / "out/gt.lmdb")
    with pytest.raises(UserError, match=message):
        make_checked_dataset(tmp_path / "out", hold_out=int("thumbnails" in message))


def test_conversion_reads_each_file_once(tmp_path, pairs, monkeypatch):
    reads, read = Counter(), DirectoryStore.read_bytes
    monkeypatch.setattr(
        DirectoryStore, "read_bytes", lambda store, address: reads.update([address]) or read(store, address)
    )
    run_lmdb_command(pairs, "-o", tmp_path)
    assert list(reads.values()) == [1] * 12


def test_killed_conversion_is_reported_and_can_be_rerun(tmp_path, pairs):
    program = "import os; from adllie.cli import main; os.fsync = lambda _: os.kill(os.getpid(), 9); main(arguments)"
    assert run_forked(exec, (program, {"arguments": ["lmdb", str(pairs), "-o", str(tmp_path)]})) == [-signal.SIGKILL]
    assert os.listdir(tmp_path) == [".partial"]
    for root in (tmp_path, tmp_path / "lq.lmdb"):
        with pytest.raises(UserError, match="interrupted"):
            make_checked_dataset(root)
    (running := tmp_path / f".partial/{os.getppid()}@{platform.node()}").mkdir()
    with pytest.raises(SystemExit, match="another conversion"):
        run_lmdb_command(pairs, "-o", tmp_path)
    os.utime(running.rename(running.with_name("1@other-host")), (0, 0))
    run_lmdb_command(pairs, "-o", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["gt.lmdb", "lq.lmdb"]
    assert len(make_checked_dataset(tmp_path)) == 6


def test_full_disk_or_sigterm_preserves_existing_databases(tmp_path, pairs, monkeypatch):
    run_lmdb_command(pairs, "-o", out := tmp_path / "out")
    larger, limits = write_pairs(tmp_path / "larger", NAMES), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SystemExit, match="cannot write to"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
            run_lmdb_command(larger, "-o", out, "--overwrite")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run_lmdb_command(larger, "-o", out, "--overwrite")
    assert sorted(os.listdir(out)) == ["gt.lmdb", "lq.lmdb"]
    assert len(make_checked_dataset(out)) == 6


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([np.uint8, np.uint16]), st.data())
def test_tiled_window_equals_image_window(tmp_path_factory, height, width, dtype, data):
    image = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(height, width, 3), dtype=dtype)
    with (path := tmp_path_factory.mktemp("tiles") / "tiles.bin").open("wb") as file:
        file.write(b"an earlier image")
        tiled = TiledImage(append_tiles(file, encode_tiles(image), image.shape, image.itemsize), path)
    starts = [data.draw(st.integers(0, length - 1)) for length in (height, width)]
    window = tuple(slice(start, start + data.draw(st.integers(1, 140))) for start in starts)
    np.testing.assert_array_equal(tiled[window], image[window], strict=True)
    np.testing.assert_array_equal(tiled[:, :], image, strict=True)


@pytest.mark.parametrize("gt_size", [40, 170, None])
def test_tiled_database_matches_source_and_decodes_only_cropped_tiles(tmp_path, monkeypatch, gt_size):
    run_lmdb_command(write_pairs(tmp_path, NAMES[:3], (150, 260)), "-o", tmp_path / "out", "--tiled")
    options = {"gt_size": gt_size, "use_hflip": True, "use_rot": True, "other_references": 1}
    expected, cached = (
        make_checked_dataset(tmp_path, **get_dataroots(tmp_path), **options),
        make_checked_dataset(tmp_path / "out", cache_mb=9, **options),
    )
    tiled, decoded, decode = make_checked_dataset(tmp_path / "out", **options), [], TiledImage._decode_tile
    monkeypatch.setattr(TiledImage, "_decode_tile", lambda *arguments: decoded.append(1) or decode(*arguments))
    for index in range(4):
        assert are_samples_equal(tiled[index], expected[index])
        assert are_samples_equal(cached[index], expected[index])
    assert len(decoded) <= 4 * 3 * (4 if gt_size == 40 else 15)
