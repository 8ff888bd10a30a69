"""`embedstream serve`"""

import argparse

from embedstream.config.parts import reader_settings
from embedstream.config.settings import ServerSettings, Settings
from embedstream.server.service import serve_alone
from embedstream.waiting import run_service


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    run_service(serve_alone(settings.part(ServerSettings), reader_settings(settings)))
    return 0
