"""The version of the package, which the build system also reads."""

__version__ = "0.1.0"
