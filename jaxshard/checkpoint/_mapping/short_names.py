"""Lets a name leave out the `.value` that ends the key of a Flax NNX variable.

`head.kernel` is the *short name* of `head.kernel.value`. A file does not say which of its keys were
variables, so they are known by their form: a variable holds nothing beside its `value`. The layer
`attention.value`, beside `attention.query`, has no short name.
"""

from collections import Counter
from collections.abc import Collection

SUFFIX = ".value"


def short_names(keys: Collection[str]) -> dict[str, str]:
    """The key that each short name stands for. A name that is itself a key stands for no other."""
    found = {key.removesuffix(SUFFIX): key for key in keys if key.endswith(SUFFIX)}
    if not found:
        return {}
    under: Counter[str] = Counter()
    for key in keys:
        while key:
            under[key] += 1
            key = key.rpartition(".")[0]
    return {name: key for name, key in found.items() if under[name] == 1}


def other_spellings(sources: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """For each destination that has one, the source whose key differs from it only by `.value`."""
    shorter = {key: name for name, key in short_names(wanted).items() if name in sources}
    longer = {name: key for name, key in short_names(sources).items() if name in wanted}
    # A source that is a destination too is that one's own.
    return {key: source for key, source in (shorter | longer).items() if source not in wanted}
