"""Packaging, and the start-up hook that lets an unmodified BasicSR find adllie."""

import re
import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Generated here because many .gitignore files drop *.pth. ImportError means that an editable install has moved.
_IMPORT_STATEMENT = "try:\n import adllie_model\nexcept ImportError:\n pass"
HOOK_LINE = f"import os; os.environ.get('ADLLIE_HOOK') == '0' or exec({_IMPORT_STATEMENT!r})\n"


class BuildWithHook(build_py):
    def run(self):
        super().run()
        directory = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        directory.mkdir(parents=True, exist_ok=True)
        # In lower case, so that it is read after the __editable__*.pth that makes the package importable.
        (directory / "adllie.pth").write_text(HOOK_LINE)
        if not self.editable_mode:  # `-opt NAME` finds them there
            target = directory / "adllie_model" / "shipped_options"
            shutil.rmtree(target, ignore_errors=True)  # an earlier build's
            shutil.copytree("options", target, ignore=shutil.ignore_patterns("*.py", "__pycache__"))


requirements = (line.partition("#")[0].strip() for line in Path("requirements.txt").read_text().splitlines())

setup(
    name="adllie",
    version=re.search(r'__version__ = "(.+)"', Path("adllie/__init__.py").read_text(encoding="utf-8"))[1],
    description="Low-light enhancement with physics-based attack and noise-aware defence, as a BasicSR plug-in",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["adllie*"]),
    package_data={
        "adllie.experiments": ["*.yml"],
        "": ["py.typed"],
        "adllie.ui": ["static/*"],
        "adllie_arch.weights": ["*.pth"],
        "adllie.cli": ["*.yml"],
        "adllie_model.metrics": ["*.txt"],
    },
    install_requires=[
        *filter(None, requirements),
        # On 3.13 BasicSR needs a separate command (docs/install.md), so its imports are listed here. Elsewhere it
        # requires opencv-python, which a second OpenCV would overwrite.
        'basicsr>=1.4.2; python_version < "3.13"',
        'opencv-python>=4.11; python_version < "3.13"',  # earlier versions decode a truncated JPEG
        *(
            f'{name}; python_version >= "3.13"'
            for name in ("opencv-python-headless>=4.11", "requests", "tensorboard", "torchvision")
        ),
    ],
    extras_require={
        "lpips": ["lpips"],
        # pyiqa requires opencv-python-headless, so beside BasicSR's opencv-python it is installed with --no-deps.
        "pyiqa": ['pyiqa; python_version >= "3.13"', "einops", "timm"],
        "plots": ["matplotlib"],
        "heic": ["pillow-heif>=1.5"],  # its wheels bundle the x265 encoder, which is licensed under the GPL
        "spandrel": ["spandrel>=0.4.2,<0.5"],  # a private attribute of its descriptors is used
        "video": ["av>=19.2"],  # needs Python 3.11
        "raw": ["rawpy>=0.27"],
        "ui": ["starlette>=0.49.1", "uvicorn"],
        "export": ["onnx", "onnxruntime", "onnxscript"],
    },
    entry_points={"console_scripts": ["adllie = adllie.cli:main"]},
    cmdclass={"build_py": BuildWithHook},
)
