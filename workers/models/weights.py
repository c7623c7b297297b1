"""Finds a model's state dict in a checkpoint, and loads it."""

import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stepline.workers.errors import ModelError, refusing
from stepline.workers.models.weight_files import SAVE_AGAIN, Unread, read_weights
from stepline.workers.torch_internals import STATE_DICT_VERSIONS

# The attributes in which torch.compile, DataParallel, DDP, FSDP, activation checkpointing and Lightning hold a module.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
_MAX_DEPTH = 4
_NAMES_SHOWN = 8
_PLAIN_EXTRA_STATE = (
    "it is in {}, so have get_extra_state return only tensors, Python numbers and strings, in any nest, and save again"
)

Spelling = Callable[[str], str]
"""Turns a key into the form in which the file's keys and the model's are compared."""


def load_weights(model: Any, reference: str) -> None:
    """`reference` is a file or a folder, and then perhaps `:` and the dotted keys that lead to the weights in it."""
    file, _, keys = (reference, "", "") if Path(reference).exists() else reference.partition(":")
    path = Path(os.path.expanduser(file))  # noqa: PTH111  (Path's raises on `~text`)
    if not path.exists():
        raise ModelError(f"there is no weights file {path.resolve()}")
    if not isinstance(model, nn.Module):
        raise ModelError(f"weights need an nn.Module, and the model is a {type(model).__name__}")
    with refusing(f"the weights {reference} failed to load"):
        saved = _follow(read_weights(path), keys, file)
        weights, where = _only_state_dict(saved, model, f"{file}:{keys}." if keys else f"{file}:")
        if unread := list(_unread(weights)):
            extra = [key for key in weights if str(key).endswith("_extra_state") and [*_unread(weights[key])]]
            way_out = _PLAIN_EXTRA_STATE.format(extra[0]) if extra else SAVE_AGAIN
            raise ModelError(f"{where} holds a {unread[0].origin}, and code in weights is never run; {way_out}")
        # Whatever plain PyTorch loads is loaded that way, since a model's own hooks may rename the keys.
        with suppress(RuntimeError):
            model.load_state_dict(weights)
            return
        _load_renamed(model, weights, where)


def _follow(saved: Any, keys: str, file: str) -> Any:
    """What lies under dotted `keys`. Each is a nested mapping's key, or a module's prefix in a larger state dict."""
    if not keys:
        return saved
    items = {str(key): value for key, value in saved.items()} if isinstance(saved, Mapping) else {}
    for key in sorted(items, key=len, reverse=True):
        if f"{keys}.".startswith(f"{key}."):
            return _follow(items[key], keys[len(key) + 1 :], file)
    if picked := OrderedDict((key, value) for key, value in items.items() if key.startswith(f"{keys}.")):
        vars(picked).update(getattr(saved, "__dict__", {}))
        return picked
    raise ModelError(f"{file} has no key {keys!r}; it has {_listed(items)}")


def _only_state_dict(saved: Any, model: nn.Module, way: str) -> tuple[Mapping[Any, Any], str]:
    """The one mapping that has names like the model's, and the reference that leads to it.

    If there are two, as with a model and its moving average, the user must choose, even if only one fits exactly.
    """
    top = way[:-1]
    if not isinstance(saved, Mapping):
        raise ModelError(f"{top} holds a {type(saved).__name__}, and no state dict; {SAVE_AGAIN}")
    found = {where[:-1]: each for where, each in _mappings(saved, way) if _last_names(each)}
    wanted = _last_names(model.state_dict())
    alike = [where for where, each in found.items() if _last_names(each) & wanted]
    choices = alike or list(found)
    if top in choices or not choices:
        return saved, top
    if len(alike) == 1:
        return found[alike[0]], alike[0]
    raise ModelError(f"{top} is a checkpoint with {_listed(choices)}; name the weights, as in weights: {choices[0]}")


def _mappings(value: Any, way: str, depth: int = 0) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if isinstance(value, Mapping) and depth <= _MAX_DEPTH:
        yield way, value
        for key, child in value.items():
            yield from _mappings(child, f"{way}{key}.", depth + 1)


def _last_names(mapping: Mapping[Any, Any]) -> set[str]:
    """How the keys of the mapping's tensors end, such as `weight` and `bias`."""
    return {str(key).rpartition(".")[2] for key, value in mapping.items() if isinstance(value, Tensor)}


def _unread(value: Any) -> Iterator[Any]:
    """The objects and classes in `value` that were not rebuilt. A mapping of tensors is of use whatever its class."""
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, Unread) and (value is kind or not _last_names(value)):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _unread(child)


def _load_renamed(model: nn.Module, weights: Mapping[Any, Any], where: str) -> None:
    """Load under the renaming that matches the most keys, and accept it only if it leaves none out on either side."""
    own, saved = model.state_dict(), {str(key): value for key, value in weights.items()}

    def matches(pair: tuple[Spelling, Spelling]) -> int:
        return len({*map(pair[0], saved)} & {*map(pair[1], own)})

    spell_saved, spell_own = max(_renamings(saved, own), key=matches)
    own_names = {spell_own(name): name for name in own}
    renamed = OrderedDict((own_names.get(spell_saved(key), spell_saved(key)), value) for key, value in saved.items())
    # A module reads its saved version here, to convert weights that an older version of it wrote.
    saved_versions = getattr(weights, STATE_DICT_VERSIONS, {})
    versions = {spell_saved(_as_prefix(name)): each for name, each in saved_versions.items()}
    vars(renamed)[STATE_DICT_VERSIONS] = {
        name: versions.get(spell_own(_as_prefix(name)), {}) for name, _ in model.named_modules(remove_duplicate=False)
    }

    missing, unexpected = model.load_state_dict(renamed, strict=False)
    own = model.state_dict()
    # A file holds tied weights once.
    loaded = [own[name] for name in own.keys() & renamed.keys()]
    missing = [name for name in missing if not any(_lies_in(own.get(name), other) for other in loaded)]
    if missing or unexpected:
        faults = [f"it lacks {_listed(missing)}"] if missing else []
        faults += [f"the model has no {_listed(unexpected)}"] if unexpected else []
        raise ModelError(f"{where} does not fit the model: {', and '.join(faults)}; {_way_out(where, saved, own)}")


def _renamings(saved: Collection[str], own: Collection[str]) -> Iterator[tuple[Spelling, Spelling]]:
    """Ways to spell the file's keys and the model's, the least changed first. No way makes two keys the same.

    One side may lose a prefix that all its keys share. Both may not: `encoder.weight` is no `decoder.weight`.
    """
    for unwrap in (str, _unwrapped):
        theirs, ours = ({unwrap(key) for key in keys} for keys in (saved, own))
        if (len(theirs), len(ours)) == (len(saved), len(own)):
            yield unwrap, unwrap
            yield from ((_without(prefix, unwrap), unwrap) for prefix in _common_prefixes(theirs))
            yield from ((unwrap, _without(prefix, unwrap)) for prefix in _common_prefixes(ours))


def _unwrapped(key: str) -> str:
    *modules, name = key.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPERS), name])


def _without(prefix: str, unwrap: Spelling) -> Spelling:
    return lambda key: unwrap(key).removeprefix(prefix)


def _prefixes(key: str) -> list[str]:
    """`a.` and `a.b.` for `a.b.weight`."""
    return [key[: end + 1] for end, letter in enumerate(key) if letter == "."]


def _common_prefixes(keys: Collection[str]) -> list[str]:
    return [prefix for prefix in _prefixes(min(keys, default="")) if all(key.startswith(prefix) for key in keys)]


def _as_prefix(module: str) -> str:
    return f"{module}." if module else ""


def _lies_in(part: Any, whole: Any) -> bool:
    """Whether loading `whole` has written every element of `part`."""
    if not (isinstance(part, Tensor) and isinstance(whole, Tensor)) or whole.is_sparse or part.is_sparse:
        return False
    storage = whole.untyped_storage()
    shares = part.untyped_storage().data_ptr() == storage.data_ptr()
    return shares and (whole.nbytes == storage.nbytes() or part.is_set_to(whole))


def _way_out(where: str, saved: Collection[str], own: Collection[str]) -> str:
    """The advice for weights that do not fit. If the state dict holds several modules, one may be the model."""
    modules = defaultdict(set)
    for key in saved:
        for prefix in _prefixes(key):
            modules[prefix[:-1]].add(_unwrapped(key.removeprefix(prefix)))
    wanted = set(map(_unwrapped, own))
    if fitting := [prefix for prefix, keys in modules.items() if keys == wanted]:
        example = f"{where}{'.' if ':' in where else ':'}{fitting[0]}"
        return f"the keys under {_listed(fitting)} fit, so name the prefix, as in weights: {example}"
    return "check the model's class and args"


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(list(names)[:_NAMES_SHOWN]) + more or "no keys"
