"""The metadata is in pyproject.toml, and nothing is compiled. This adds moekit.pth, which serves `MOEKIT_INSTALL`."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    """Python runs a .pth file only from the top of site-packages, where no setting of pyproject.toml can put one."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("moekit/moekit.pth", str(Path(top, "moekit.pth")))


setup(cmdclass={"build_py": BuildWithPth})
