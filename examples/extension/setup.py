import numpy
from setuptools import Extension, setup

setup(
    name="native",
    version="1.0",
    packages=["native"],
    ext_modules=[Extension("native._abi", ["native/abi.c"], include_dirs=[numpy.get_include()])],
    install_requires=["numpy", "einops"],
    extras_require={"test": ["pytest"]},
)
