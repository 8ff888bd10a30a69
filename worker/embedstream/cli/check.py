"""Say whether `run` would start, and if not, why. Changes nothing."""

import argparse

from embedstream.cli.run import GROUPS
from embedstream.settings import Settings

__all__ = ["GROUPS", "add_arguments", "execute"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes the settings of `run`."""


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from embedstream.cli.checks import Checks

    return Checks(settings).run()
