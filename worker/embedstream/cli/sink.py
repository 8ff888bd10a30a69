"""`embedstream sink`"""

import argparse
import gc
import sys

from embedstream.config.parts import ConnectionSettings
from embedstream.config.settings import ProcessSettings, Settings, SinkSettings, StoreSettings
from embedstream.sink.service import Sink
from embedstream.waiting import run_service


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    connection, store = settings.part(ConnectionSettings), settings.part(StoreSettings)
    process, options = settings.part(ProcessSettings), settings.part(SinkSettings)
    # The thread that writes to the store waits this long for the GIL after each step, while the next page is
    # decoded. The default of 5 ms would leave the store idle.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(50_000)  # A page makes thousands of objects that live until it is stored.
    return run_service(Sink(connection, settings.output, store, process, options, settings.group).run())
