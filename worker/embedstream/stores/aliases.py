"""The rules for aliases that all stores share.

An alias is a second name for a collection, which `embedstream switch` can move to another collection. Only
readers may use an alias. A writer needs the collection's own name, because a switch would otherwise send one
model's vectors to the collection of another model.
"""

from embedstream.errors import SettingsError
from embedstream.stores.base import Store


def refuse_alias(store: Store) -> None:
    """Raises SettingsError if --collection names an alias. A writer calls this before it writes."""
    if (target := store.alias_target()) is not None:
        raise SettingsError(
            f"Cannot write to {store.name}: that name is an alias, which now points at {target}.\n"
            f"Give the collection's own name, as in --collection {target}."
        )


def refuse_chain(store: Store) -> None:
    if (target := store.alias_target()) is not None:
        raise SettingsError(
            f"An alias cannot point at {store.name}, because that name is itself an alias.\n"
            f"Give the collection's own name, as in --collection {target}."
        )


def name_taken_error(alias: str) -> SettingsError:
    return SettingsError(
        f"{alias} cannot be an alias, because a collection or something else in the store has that name.\n"
        "Choose a new name for the alias, and give that name to `search` and `serve` as --collection."
    )
