"""Works out the settings of the workers that fill an output, from the output's manifest. No I/O."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from embedstream.config.parts import CatalogSettings, InputSettings, StreamSettings
from embedstream.config.settings import Settings
from embedstream.messages.manifest import Manifest, is_abbreviated
from embedstream.replay.decoding import CommandDecoder

RECORDED = ("input", "group", "dead_letter", "id_field", "key_format")


def describe_worker(
    settings: Settings, manifest: Manifest | None, *, overrides: Container[str]
) -> tuple[StreamSettings, CommandDecoder]:
    """The manifest supplies each setting that it records, except the settings named in `overrides`."""
    if manifest:
        recorded: dict[str, Any] = {
            name: value
            for name in RECORDED
            if (value := getattr(manifest, name)) and not is_abbreviated(value) and name not in overrides
        }
        if manifest.id_field == "" and settings.input_format == "auto":
            # The manifest's id field is empty only for change events, whose ids come from their keys.
            recorded["input_format"] = "debezium"
        settings = replace(settings, **recorded)
    decoder = CommandDecoder(settings.part(InputSettings), settings.part(CatalogSettings))
    return settings.part(StreamSettings), decoder


def changed_settings(settings: Settings) -> set[str]:
    """Returns the names in RECORDED whose values are not the defaults for this output."""
    defaults = Settings(output=settings.output, input=f"{settings.output}.input")
    values = {name: getattr(defaults, name) for name in RECORDED} | {"input": Settings.input}
    return {name for name in RECORDED if getattr(settings, name) != values[name]}


def for_output(settings: Settings, output: str) -> Settings:
    """Returns the settings with another output. A default group or dead-letter name changes to match."""
    derived: dict[str, Any] = dict.fromkeys({"group", "dead_letter"} - changed_settings(settings), "")
    return replace(settings, output=output, **derived)
