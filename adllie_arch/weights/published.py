"""The checkpoints that have a name: those packaged with adllie, and the authors' own."""

from typing import NamedTuple


class PublishedWeights(NamedTuple):
    source: str  # a URL, or hf:OWNER/REPO/FILE
    sha256: str | None  # None if the file was not available for hashing
    licence: str
    training_set: str
    reference_psnr: str  # on LOL-v1's test set
    reproduced_psnr: float | None  # through adllie, on a copy of the file


class PackagedModel(NamedTuple):
    network: str
    recipe: str  # a shipped option file
    training_set: str
    psnr: float | None  # on LOL-v1's test set


PACKAGED_MODELS = {  # each is NAME.pth in this directory
    "default": PackagedModel("NightUNetPlus", "train_default_last_stage", "CID22, CLIC 2025 and LOL-v1", 21.51),
    "fast": PackagedModel("NightUNet", "train_fast", "that of default, from which it is distilled", 21.46),
    "lol": PackagedModel("RetinexFormerPlus", "train_lol", "LOL-v1, without 24 held-out scenes", 19.68),
    "fourllie-plus-lolv1": PackagedModel("FourLLIEPlus", "train_FourLLIE_plus_short", "LOL-v1", 21.09),
}
_ZERO_DCE = "https://raw.githubusercontent.com/Li-Chongyi/Zero-DCE/e0f4adc54d0f23348c4a9b84acc08fe8778d5bfd"
_SCI = "https://raw.githubusercontent.com/vis-opt-group/SCI/f6f88fd73cd614dbeee17d61a0dbde3678b7e183/CVPR/weights"
_FOURLLIE = "https://raw.githubusercontent.com/wangchx67/FourLLIE/a6bf7abfb6e0fc7d93784d2a051021002936918a"
_RETINEXMAMBA = "https://raw.githubusercontent.com/YhuoyuH/RetinexMamba/2ba2ba54214f0762db091601c06a1de74eae98ff"
PUBLISHED_WEIGHTS = {
    "fourllie-lolv2-real": PublishedWeights(
        f"{_FOURLLIE}/pre-trained/lol2-real.pth",
        "eff41549274ce63e10cdece0f4e003a20d812141b9d75bc638e9db058cd34649",
        "none stated",
        "LOL-v2-real, which may share LOL-v1's test scenes",
        "none published",
        20.03,
    ),
    "retinexmamba-lolv1": PublishedWeights(
        f"{_RETINEXMAMBA}/pretrained_weights/LOL_v1.pth",
        "bca6c5c138b49f79028d2dd44deb2f250a289f357c7f51e66bcfe8699622d78e",
        "MIT",
        "LOL-v1",
        "see arXiv 2405.03349",
        24.02,
    ),
    "zerodce": PublishedWeights(
        f"{_ZERO_DCE}/Zero-DCE_code/snapshots/Epoch99.pth",
        "a4395acb874f320375d9704997cef874eaaaaa26a1777ceb29a92b70f74c3612",
        "CC BY-NC 4.0",
        "SICE part 1, without references",
        "14.86 dB with the authors' code",
        14.86,
    ),
    "sci-medium": PublishedWeights(
        f"{_SCI}/medium.pt",
        "4ff1e7e66e8f18114f790e5085ca4c936f0858e329e7ad1cb65b8aa09a9c6916",
        "MIT",
        "mainly LOL and LSRW, without references; the authors do not say which images",
        "14.85 dB with the authors' code",
        14.85,
    ),
    "sci-difficult": PublishedWeights(
        f"{_SCI}/difficult.pt",
        "657fa1f280cae1035df0d5cbe628e91f2d0f28660df608a3fa3f7e9a71da5a13",
        "MIT",
        "mainly DARK FACE, without references",
        "13.87 dB with the authors' code",
        13.87,
    ),
    "retinexformer-lolv1": PublishedWeights(
        "hf:CaiYuanhao/Retinexformer/LOL_v1.pth", None, "MIT", "LOL-v1", "25.16 dB in the paper", None
    ),
    "hvi-cidnet-lolv1": PublishedWeights(
        "hf:Fediory/HVI-CIDNet-LOLv1-wperc/model.safetensors",
        None,
        "MIT",
        "LOL-v1",
        "23.81 dB from the authors, whose test scales the saturation; needs spandrel, which does not",
        None,
    ),
    "darkir-lolblur": PublishedWeights(
        "hf:Cidaut/DarkIR/DarkIR_384.pt", None, "MIT", "LOL-Blur", "none published; 27.00 dB on LOL-Blur", None
    ),
}
