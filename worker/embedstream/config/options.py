"""Reads settings from flags, environment variables and a TOML file, in that order of precedence.

streams.py explains files that have `[[stream]]` sections.
"""

import argparse
import dataclasses
import difflib
import json
import math
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedstream.config.settings import GROUPS, BrokerSettings, ServerSettings, SettingInfo, Settings
from embedstream.config.streams import SHARED, drop_foreign_credentials, name_streams, only_one
from embedstream.errors import SettingsError

PREFIX = "EMBEDSTREAM_"
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Option:
    """A setting as the parsers see it, derived from its field in settings.py."""

    field: str
    about: SettingInfo
    default: Any
    kind: type  # bool, int, float or str; tuple for a setting that can repeat
    choices: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.about.names or (self.field.replace("_", "-"),)

    @property
    def file_names(self) -> tuple[str, ...]:
        return tuple(f"{name}-file" for name in self.names) if self.about.secret else ()

    @property
    def default_in_words(self) -> str:
        if self.about.default or self.default is None:
            return self.about.default
        if self.kind is bool:
            return "on" if self.default else "off"
        return ", ".join(self.default) if self.kind is tuple else str(self.default)


def options_of(group: type) -> list[Option]:
    options = []
    for field in (field for field in dataclasses.fields(group) if "about" in field.metadata):
        hint: Any = field.type
        if isinstance(hint, types.UnionType):
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        kind = str if choices else typing.get_origin(hint) or hint
        options.append(Option(field.name, field.metadata["about"], field.default, kind, choices))
    return options


def variable(name: str) -> str:
    return PREFIX + name.upper().replace("-", "_")


def all_names() -> list[str]:
    return [name for option in options_of(Settings) for name in option.names + option.file_names]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


class _LastValueWins(argparse.Action):
    """Keeps a flag's last value, so that a script can override its own flags.

    If a flag is given again with a different value, we add it to `namespace.repeated`, for a warning.
    """

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            namespace.repeated = [*getattr(namespace, "repeated", ()), flag]
        setattr(namespace, self.dest, value)


def repeated_flags(arguments: argparse.Namespace) -> list[str]:
    flags = dict.fromkeys(getattr(arguments, "repeated", ()))
    return [f"{flag} takes one value and was given several. Only the last is used." for flag in flags]


def add_flags(parser: argparse.ArgumentParser, groups: Sequence[type], turned_on: Sequence[str] = ()) -> None:
    about_config = "TOML file of settings, whose keys are the flags' names without the leading dashes"
    parser.add_argument("--config", action=_LastValueWins, metavar="FILE", help=about_config)
    for group in (group for group in GROUPS if group in groups):
        section = parser.add_argument_group(group.__doc__)
        for option in options_of(group):
            notes = [f"default: {option.default_in_words}"] if option.default_in_words else []
            notes = ["required"] if option.about.default == "required" else notes
            notes = ["default: on"] if option.names[0] in turned_on else notes
            how: dict[str, Any] = {"metavar": "N" if option.kind in (int, float) else "VALUE"}
            if option.choices:
                how = {"metavar": "|".join(option.choices)}
            elif option.names[0].startswith("no-"):
                how = {"action": "store_const", "const": True}
            elif option.kind is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif option.kind is tuple:
                how["action"] = "append"
                notes.append("can repeat")
            how.setdefault("action", _LastValueWins)
            meaning = option.about.meaning + (f" ({'; '.join(notes)})" if notes else "")
            section.add_argument(*map("--{}".format, option.names), dest=option.names[0], help=meaning, **how)
            if option.file_names:
                flags = [f"--{name}" for name in option.file_names]
                meaning = f"File to read the value of --{option.names[0]} from"
                section.add_argument(
                    *flags, dest=option.file_names[0], action=_LastValueWins, metavar="FILE", help=meaning
                )


def read_settings(
    arguments: argparse.Namespace, environment: Mapping[str, str], groups: Sequence[type]
) -> Settings:
    """Returns the settings for a command that works on one stream."""
    return pick_stream(read_streams(arguments, environment, groups), arguments)


def pick_stream(streams: dict[str, Settings], arguments: argparse.Namespace) -> Settings:
    return only_one(streams, "--input " if hasattr(arguments, "input") else f"{variable('input')}=")


def read_streams(
    arguments: argparse.Namespace,
    environment: Mapping[str, str],
    groups: Sequence[type],
    turned_on: Sequence[str] = (),
) -> dict[str, Settings]:
    """Returns each stream's settings, keyed by the stream's name.

    Only the settings in `groups` are read, so that one file or environment can serve every command. The
    on/off settings that `turned_on` names are on, unless the user turns them off.
    """
    path = arguments.config or environment.get(variable("config"))
    config, tables = _read_config(path) if path else ({}, [])
    config, names = dict.fromkeys(turned_on, True) | config, all_names()
    # An empty variable counts as unset, since Docker Compose passes unset variables as empty ones. The
    # exceptions are the prompts, for which the empty string is a real value.
    prompts = (variable("prompt"), variable("query-prompt"))
    variables = {name: text for name, text in environment.items() if text or name in prompts}
    given = [
        {name: (f"--{name}", getattr(arguments, name, None)) for name in names},
        {name: (variable(name), variables.get(variable(name))) for name in names},
    ]
    top = {name: (f"{name} in {path}", config.get(name)) for name in names}
    files: dict[str, str] = {}  # the contents of secret files, cached because a pipe can be read only once
    if ServerSettings in groups and not _values([*given, top], [ServerSettings], files).get("api_key"):
        _refuse_empty_key(environment)
    if not tables:
        return name_streams([Settings(**_values([*given, top], groups, files))])

    routes, streams = [], []
    # A [[stream]] section overrides environment variables. Otherwise an EMBEDSTREAM_BROKER that the user has
    # exported for other commands would replace the broker that the section names.
    flags, from_variables = given
    selectors = _values(given, [BrokerSettings], files)
    for number, table in enumerate(tables, 1):
        where = f"[[stream]] {number} of {path}"
        own = {name: (f"{name} in {where}", table.get(name)) for name in names}
        route = _values([own, *given, top], [BrokerSettings], files)
        # --input, --output and their variables choose which sections to use, and never override a section's
        # own input or output. With `--input texts`, we leave out a section that names any other input.
        if all(route[end] == selectors[end] for end in ("input", "output") if end in selectors):
            values = _values([flags, own, from_variables, top], groups, files)
            values = drop_foreign_credentials(values, _values([own], groups, files))
            try:
                streams.append(Settings(**values))
            except SettingsError as error:
                raise SettingsError(f"{where}: {error}") from None
            routes.append(BrokerSettings(**route))
    if not streams:
        expected = " and ".join(
            f"the {end} {selectors[end]}" for end in ("input", "output") if end in selectors
        )
        raise SettingsError(
            f"No [[stream]] of {path} has {expected}.\n"
            "With [[stream]] sections, --input, --output and their variables only select a section."
        )
    return dict(zip(name_streams(routes), streams, strict=True))


def _refuse_empty_key(environment: Mapping[str, str]) -> None:
    """Raises SettingsError if a variable for the API key is set but empty.

    A secret that failed to load often arrives as an empty variable. If we treated that variable as unset, as
    we do other empty variables, the server would accept requests with no key.
    """
    for name in map(variable, ("api-key", "api-key-file")):
        if environment.get(name) == "":
            raise SettingsError(
                f"{name} is set, but empty. Give it a value, or unset it to serve with no key."
            )


def _values(
    layers: Sequence[Mapping[str, tuple[str, Any]]], groups: Sequence[type], files: dict[str, str]
) -> dict[str, Any]:
    """Merges the layers, of which the first has the highest precedence, into values keyed by field.

    A layer maps each setting's name to its origin (for error messages) and its raw value, or None if unset.
    """
    values: dict[str, Any] = {}
    for layer in reversed(layers):
        found = {}
        for option in (option for group in groups for option in options_of(group)):
            for name in reversed(option.names + option.file_names):
                where, raw = layer[name]
                if raw is not None:
                    if (is_file := name in option.file_names) and str(raw) not in files:
                        files[str(raw)] = _read_text(where, str(raw)).rstrip("\r\n")
                    text = files[str(raw)] if is_file else raw
                    found[option.field] = _convert(option, where, text)
        # --prompt and --prompt-name cannot be used together. So a layer that sets either of them discards
        # both from the layers of lower precedence: the flag --prompt replaces the file's prompt-name.
        if found.keys() & {"prompt", "prompt_name"}:
            values.pop("prompt", None)
            values.pop("prompt_name", None)
        values |= found
    return values


def only_flags_or_defaults(arguments: argparse.Namespace, settings: Settings, group: type) -> bool:
    """Returns whether every setting of `group` either was given as a flag or has its default value.

    If not, a value came from an environment variable or the config file. A worker may read the same variables
    and file, and so get that value too, whereas a flag affects only this command.
    """
    return all(
        getattr(settings, option.field) == option.default or getattr(arguments, option.names[0]) is not None
        for option in options_of(group)
    )


def unknown_variables(environment: Mapping[str, str]) -> list[str]:
    """Returns a warning for each EMBEDSTREAM_* variable that is not a setting.

    Such a variable cannot be an error, because Kubernetes adds variables that are named after each Service.
    A Service named embedstream gives every pod an EMBEDSTREAM_SERVICE_HOST, for example.
    """
    known = [variable(name) for name in [*all_names(), "config"]]
    unknown = [name for name in environment if name.startswith(PREFIX) and name not in known]
    return [f"{name} is not a setting.{did_you_mean(name, known)}" for name in unknown]


def whitespace_warnings(settings: Settings) -> list[str]:
    """Warns of secrets with white space at either end. This is no error, since a password may have it."""
    secrets = {
        each.names[0]: getattr(settings, each.field) for each in options_of(Settings) if each.about.secret
    }
    return [
        f"--{name} begins or ends with white space, which counts as part of it. If a login fails, remove "
        "the white space from the value or its file."
        for name, value in secrets.items()
        if value and value != value.strip()
    ]


def to_environment(settings: Settings) -> dict[str, str]:
    """Returns the environment variables that give a child process these settings."""
    changed = (each for each in options_of(Settings) if getattr(settings, each.field) is not each.default)
    values = {variable(option.names[0]): getattr(settings, option.field) for option in changed}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}


def _read_text(where: str, path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingsError(f"{where}: cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise SettingsError(f"{where}: {path} is not UTF-8 text.") from None


def _read_config(path: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the file's top-level settings and its [[stream]] sections."""
    try:
        parsed = tomllib.loads(_read_text("--config", path))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"--config: {path} is not valid TOML: {error}.") from None
    tables = parsed.pop("stream", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise SettingsError(f"{path} must open each stream with [[stream]], in double brackets.")
    shared = [
        name for each in options_of(Settings) if each.field in SHARED for name in each.names + each.file_names
    ]
    tables = [_known_keys(table, f"[[stream]] {n} of {path}") for n, table in enumerate(tables, 1)]
    for number, table in enumerate(tables, 1):
        for key in (key for key in table if key in shared):
            raise SettingsError(
                f"[[stream]] {number} of {path} has {key}, which all streams share.\n"
                "Move it above the first [[stream]]."
            )
    return _known_keys(parsed, path), tables


def _known_keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    config = {key.replace("_", "-"): value for key, value in table.items()}
    for key, value in config.items():
        if isinstance(value, dict):
            raise SettingsError(
                f"{where} has the table [{key}]. Put settings at the top level. The file may have "
                "no tables but [[stream]]."
            )
        if key not in all_names():
            known = [*all_names(), "stream"]
            raise SettingsError(f"{where} has the unknown key {key}.{did_you_mean(key, known)}")
    return config


def _convert(option: Option, where: str, raw: Any) -> Any:
    """`raw` is a string from a flag or a variable, or a typed value from TOML or argparse."""
    shown = "" if option.about.secret else f" is {raw!r}, but"

    def refuse(expected: str) -> SettingsError:
        return SettingsError(f"{where}{shown} must be {expected}")

    if option.kind is bool:
        if str(raw).lower() not in _TRUE + _FALSE:
            raise refuse("true or false.")
        return str(raw).lower() in _TRUE
    if option.kind is tuple:
        items = _split(raw) if isinstance(raw, str) else raw
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise SettingsError(f"{where} must be a list of strings.")
        return tuple(item for item in items if item)
    if option.kind is str:
        if not isinstance(raw, str):
            raise refuse("a string, in quotes.")
        by_lowercase = {choice.lower(): choice for choice in option.choices}
        if by_lowercase and raw.lower() not in by_lowercase:
            raise refuse(f"one of {', '.join(option.choices)}.{did_you_mean(raw, option.choices)}")
        return by_lowercase.get(raw.lower(), raw)
    try:
        number = option.kind(str(raw))
        finite = math.isfinite(number)
    except (ValueError, OverflowError):
        finite = False
    if not finite:
        raise refuse("a whole number." if option.kind is int else "a number.")
    if option.about.minimum is not None and number < option.about.minimum:
        raise refuse(f"{option.about.minimum} or more.")
    if option.about.maximum is not None and number > option.about.maximum:
        raise refuse(f"{option.about.maximum} or less.")
    return number


def _split(text: str) -> Any:
    """Parses a variable's list, which is comma-separated or a JSON array. Returns None for bad JSON."""
    try:
        return json.loads(text) if text.startswith("[") else [item.strip() for item in text.split(",")]
    except ValueError:
        return None
