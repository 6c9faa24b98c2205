"""A head's variables, under their names in a checkpoint."""

import collections

import keras

from lface_tf.heads.base import MarginHead

_SEED_STATE = "seed_generator_state"
_NAMED_GENERATORS = ("sampler", "mixer")


def head_variables(head: MarginHead) -> dict[str, keras.Variable]:
    """Of variables that share a name, as all generators' states do, the earlier are numbered."""
    generators = {name: getattr(head, name, None) for name in _NAMED_GENERATORS}
    named = {f"head/{name}": found.state for name, found in generators.items() if found}
    taken = {id(state) for state in named.values()}
    uses: collections.Counter[str] = collections.Counter()
    for variable in reversed(head.variables):
        if id(variable) not in taken:
            number = f"#{uses[variable.name]}" if uses[variable.name] else ""
            named[f"head/{variable.name}{number}"] = variable
            uses[variable.name] += 1
    return named


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == _SEED_STATE)


def may_be_absent(name: str) -> bool:
    """Version 0.2 saved one variable of each name, and no generator of a sharded head."""
    return "#" in name or name.removeprefix("head/") in (_SEED_STATE, *_NAMED_GENERATORS)
