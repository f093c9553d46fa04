import errno
import fcntl
import os

import lmdb
import numpy as np
import pytest
from basicsr.data.paired_image_dataset import PairedImageDataset

from adllie_arch.errors import UserError
from adllie_model.data import convert
from adllie_model.data.pairing import find_pairs
from tests.data.helpers import run_lmdb_command


def test_a_users_own_handle_is_named_as_the_cause(tmp_path, pairs):
    run_lmdb_command(pairs, "-o", tmp_path)
    with (
        lmdb.open(str(tmp_path / "lq.lmdb"), readonly=True, lock=False),
        pytest.raises(UserError, match="already open"),
    ):
        images = find_pairs(tmp_path / "lq.lmdb", tmp_path / "gt.lmdb")
        images.load(images.pairs[0])


@pytest.mark.parametrize("stock_first", [True, False])
def test_database_is_shared_with_stock_dataset(tmp_path, pairs, stock_first):
    run_lmdb_command(pairs, "-o", tmp_path)
    roots = {"dataroot_lq": str(tmp_path / "lq.lmdb"), "dataroot_gt": str(tmp_path / "gt.lmdb")}
    stock = PairedImageDataset({**roots, "io_backend": {"type": "lmdb"}, "phase": "val", "scale": 1})
    if stock_first:
        stock[0]
    images = find_pairs(*roots.values())
    for index, pair in enumerate(images.pairs):
        np.testing.assert_allclose(images.load(pair)[1], 255 * stock[index]["gt"].permute(1, 2, 0), atol=1e-3)


def test_conversion_needs_no_lock_and_grows_the_map(tmp_path, pairs, monkeypatch):
    def refuse_lock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    monkeypatch.setattr(convert, "_MAP_MARGIN_BYTES", 1)
    run_lmdb_command(pairs, "-o", tmp_path)
    assert sorted(os.listdir(tmp_path / "lq.lmdb")) == ["data.mdb", "meta_info.txt"]
    images = find_pairs(tmp_path / "lq.lmdb", pairs / "low")
    assert [np.array_equal(*images.load(pair)) for pair in images.pairs] == [True] * 6
    with lmdb.open(str(tmp_path / "lq.lmdb"), map_size=0, readonly=True, lock=False) as environment:
        assert environment.info()["map_size"] < 3 * (tmp_path / "lq.lmdb/data.mdb").stat().st_size
