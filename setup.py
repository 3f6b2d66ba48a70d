"""Maps the four source folders into the `shoal` namespace."""

from setuptools import find_packages, setup

FOLDERS = ["engine", "worker", "cluster", "protos"]

setup(
    package_dir={f"shoal.{folder}": folder for folder in FOLDERS},
    packages=[
        f"shoal.{package}"
        for package in find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
    ],
    package_data={"": ["py.typed", "*.pyi", "*.proto"]},
)
