"""The keys of a dataset block."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from pydantic import NonNegativeInt

from adllie_arch.errors import UserError
from adllie_model.options import Count, Fraction, NonNegative, Positive, build_from_options
from adllie_model.pds import PDS
from adllie_model.pds.sampling import CameraSource, IsoSelection


@dataclass(frozen=True)
class SourceOptions:
    """An entry of `sources`. The block's own roots take the same keys, and the block's other keys apply to all."""

    dataroot_gt: str  # the references
    dataroot_lq: str | None = None  # None makes the source one of clean photos
    weight: NonNegative = 1.0  # proportional to the source's probability, whatever its size; 0 disables it
    hold_out: NonNegativeInt = 0  # the number of scenes excluded from training
    filename_tmpl: str = "{}"  # as in the block
    meta_info_file: str | None = None  # likewise
    allow_brighter: bool = False  # likewise
    match_exposure: bool | None = None  # None selects the block's value


@dataclass(frozen=True)
class DatasetOptions:
    """`PDSPairedDataset` takes the keys of BasicSR's `PairedImageDataset`, except `color`, and more."""

    # PairedImageDataset's keys
    dataroot_lq: str | None  # None synthesizes inputs from the references
    dataroot_gt: str | None  # None means that there are no references
    phase: Literal["train", "val", "test"] = "train"  # a run sets it from the block's key
    scale: Count = 1  # of the references to the inputs
    gt_size: Count | None = None  # the crop side; smaller images are padded by reflection. None does not crop
    use_hflip: bool = False  # a horizontal flip
    use_rot: bool = False  # a vertical flip and a transposition
    filename_tmpl: str = "{}"  # an input's file name, with {} for its reference's stem
    meta_info_file: str | None = None  # selects pairs: the first column of each line is a reference's path
    mean: tuple[float, float, float] | None = None  # normalizes both images, with `std`; not under ADLLIEModel
    std: tuple[Positive, Positive, Positive] | None = None  # see `mean`

    # adllie's keys
    use_vflip: bool = False  # a vertical flip, without a transposition
    hold_out: NonNegativeInt = 0  # the number of scenes moved from training to validation
    allow_brighter: bool = False  # disables the check for swapped inputs and references
    input_attack: Fraction | None = None  # its probability; None is 0.5 to train a Plus network in ADLLIEModel, or 0
    pds: PDS = field(default_factory=PDS)  # the distributions of the attacks
    camera: CameraSource = None  # a profile from `adllie calibrate`; this and `iso` are moved into `pds`
    iso: IsoSelection = None  # one or a list of the profile's ISO values; None is all
    match_exposure: bool = False  # gives each reference its input's exposure, for a network that only restores
    sources: Mapping[str, Any] | None = None  # more training data: a block of `SourceOptions` by name
    weight: NonNegative = 1.0  # of this block's own roots, relative to the weights of `sources`
    resample_clean: bool = True  # randomly rescales and blurs the crops of clean photos under match_exposure
    other_references: NonNegativeInt = 0  # extra randomly sampled references, for CausalContrastLoss
    cache_mb: NonNegative = 2048  # of decoded images, for each rank and source
    seed: NonNegativeInt = 0  # a run sets it from manual_seed in training; in `val` it fixes the noise
    attack_on_device: bool = False  # a run sets it under ADLLIEModel
    frames: bool = False  # a run sets it for a network with an exposure meter

    # Read by BasicSR's loader or by ADLLIEModel
    name: str = ""
    type: str = ""
    batch_size_per_gpu: Count = 1
    num_worker_per_gpu: NonNegativeInt = 0
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    prefetch_mode: Literal["cpu", "cuda"] | None = None
    iters: Any = None  # the length of each progressive phase; this and the next two need ADLLIEModel
    gt_sizes: Any = None  # the crop side of each phase
    mini_batch_sizes: Any = None  # the batch size of each phase

    # Accepted, with no effect: the storage type is detected, and samples form one shuffled stream
    io_backend: Any = None
    use_shuffle: Any = None
    dataset_enlarge_ratio: Any = None
    num_prefetch_queue: Any = None

    def __post_init__(self) -> None:
        vars(self).update(pds=self.pds.replace_camera(self.camera, self.iso), camera=None, iso=None)
        if self.sources and self.phase != "train":
            raise UserError("sources is for datasets.train: give each validation set its own block, such as val_NAME")
        if self.sources and not self.dataroot_gt and not self.dataroot_lq:
            self._reject_source_keys()
        else:
            self._validate_roots()
        if (self.mean is None) != (self.std is None):
            raise UserError("only one of mean and std is set: set both or neither")
        if self.gt_size and self.gt_size % self.scale:
            raise UserError(f"gt_size {self.gt_size} is not a multiple of scale {self.scale}: change it")

    def _reject_source_keys(self) -> None:
        for entry in fields(SourceOptions):
            if getattr(self, entry.name) not in (None, entry.default) and entry.name != "match_exposure":
                raise UserError(f"{entry.name} applies to the block's own roots, which are empty: set it in a source")

    def _validate_roots(self) -> None:
        if not self.dataroot_gt and not self.dataroot_lq:
            raise UserError("dataroot_gt is empty, and so is dataroot_lq: set at least one")
        if not self.dataroot_gt and self.phase == "train" and (self.sources or not self.attack_on_device):
            raise UserError("dataroot_gt is empty: set it, or train with ADLLIEModel and without sources")
        if not self.dataroot_lq and self.scale != 1:
            raise UserError(
                f"scale must be 1 when dataroot_lq is empty, got {self.scale}: change it, or set dataroot_lq"
            )
        if self.match_exposure and not self.dataroot_gt:
            raise UserError("match_exposure needs dataroot_gt: set it, or remove match_exposure")
        if self.synthesizes_targets and self.phase == "train" and (self.gt_size or 0) < 2:
            raise UserError("match_exposure without dataroot_lq needs a gt_size of at least 2: set it")
        if self.match_exposure and (self.scale != 1 or self.frames):
            cause = "match_exposure gives targets at the input's exposure and size"
            raise UserError(f"{cause}: remove it, or use scale 1 and a network without a meter")

    def list_sources(self) -> list["DatasetOptions"]:
        """Return each source as a block without `sources`: the named ones, then this block's own roots, if any."""
        if not self.sources:
            return [self]
        sources = []
        for name, block in self.sources.items():
            if block is not None:
                keys = asdict(build_from_options(SourceOptions, block, f"datasets.train.sources.{name}"))
                if keys["match_exposure"] is None:
                    del keys["match_exposure"]
                try:
                    sources.append(replace(self, sources={}, **keys))
                except UserError as error:
                    raise UserError(f"datasets.train.sources.{name}: {error}") from None
        return [*sources, replace(self, sources={})] if self.dataroot_gt else sources

    @property
    def synthesizes_targets(self) -> bool:
        """True if `pds.scene` makes both the input and the target from a clean photo."""
        return self.match_exposure and not self.dataroot_lq

    @property
    def split(self) -> str:
        """Held-out scenes come from the training split."""
        return "train" if self.hold_out else self.phase
