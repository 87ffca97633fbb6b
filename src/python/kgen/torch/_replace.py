"""Quantizing a whole model's linear layers."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from .. import _specs
from ._layer import Device, Tune, check_tune
from ._linear import Linear

# The kernels work through a row in groups of so many weights.
GROUP = 32


def replace_linears(
    model: torch.nn.Module,
    format: str | Sequence[str],
    *,
    skip: str | Sequence[str] = "lm_head",
    device: Device | None = None,
    specs: _specs.Folder | None = None,
    tune: Tune = "quick",
) -> dict[str, str]:
    """Replaces each `torch.nn.Linear` in `model` by a quantized one, and gives their names and formats.

    Of several formats, a layer takes the first whose blocks divide its rows. A layer stays if its name,
    or the end of its name after a dot, matches a pattern of `skip`, such as "gate" or "layers.0.*".
    """
    check_tune(tune)
    formats = [_specs.load(specs).format(it) for it in ([format] if isinstance(format, str) else format)]
    if not formats:
        raise ValueError("format is empty; name at least one, such as 'Q4_K'")
    patterns = [skip] if isinstance(skip, str) else skip
    chosen: dict[str, str] = {}
    # Names of one layer, which stays one.
    aliases: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # A subclass may compute something else.
        if type(module) is not torch.nn.Linear or not name:
            continue
        if any(fnmatchcase(name, it) or fnmatchcase(name, f"*.{it}") for it in patterns):
            continue
        if module.weight.is_meta:
            raise ValueError(f"{name} is on the meta device, and so has no weights; load the whole model first")
        fitting = [it.name for it in formats if module.in_features % max(it.block_values, GROUP) == 0]
        if not fitting:
            sizes = ", ".join(f"{max(it.block_values, GROUP)} for {it.name}" for it in formats)
            raise ValueError(
                f"{name} has rows of {module.in_features} weights, which must be a multiple of {sizes}; "
                "list a format with smaller blocks too, as in ['Q4_K', 'Q5_0'], or name the layer in skip"
            )
        chosen[name] = fitting[0]
        aliases.setdefault(id(module), []).append(name)
    if not chosen:
        raise ValueError("the model contains no torch.nn.Linear outside of skip, so there is nothing to replace")
    # One at a time, so that each layer's float weights are freed before the next is placed.
    for names in aliases.values():
        old = model.get_submodule(names[0])
        assert isinstance(old, torch.nn.Linear)
        try:
            new = Linear.from_float(old.weight, chosen[names[0]], old.bias, device=device, specs=specs, tune=tune)
        except Exception as error:
            error.add_note(f"This was in {names[0]}. The layers before it have been replaced.")
            raise
        for name in names:
            model.set_submodule(name, new.train(old.training))
    return chosen
