"""Puts libdrover.so in the wheel: the one that DROVER_LIBRARY names, or one built from this checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.errors import SetupError

ROOT = Path(__file__).resolve().parent.parent


class BuildWithLibrary(build_py):
    def run(self):
        super().run()
        package = ROOT / "python/src/drover" if self.editable_mode else Path(self.build_lib, "drover")
        script = ROOT / "scripts/build-libdrover.sh"
        if not script.exists():
            raise SetupError("build this package in a checkout of Drover: it needs the Go source beside python/")
        shutil.copy(ROOT / "worker/capi/drover.h", package)
        if library := os.environ.get("DROVER_LIBRARY"):
            shutil.copy(library, package / "libdrover.so")
        elif shutil.which("go"):
            subprocess.run([script, package], check=True)
        else:
            raise SetupError("libdrover.so needs Go and a C compiler; install them, or name one in DROVER_LIBRARY")


class ForOnePlatform(Distribution):
    def has_ext_modules(self):
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(distclass=ForOnePlatform, cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": ForAnyPython})
