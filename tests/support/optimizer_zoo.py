"""Every optimizer of torch, pytorch_optimizer, transformers and prodigyopt, as a function from a model to one."""

import inspect
from functools import partial

import prodigyopt
import pytorch_optimizer
import torch
from transformers.optimization import Adafactor

# Without these, a short run would never reach the state that is hard to restore.
SETTINGS = {
    "ScalableShampoo": {"start_preconditioning_step": 2, "preconditioning_compute_steps": 3},
    "Shampoo": {"preconditioning_compute_steps": 3},
    "SOAP": {"precondition_frequency": 3},
    "Ranger21": {"num_iterations": 24},
    "AdaShift": {"keep_num": 3},
}
LOW_RANK = {"rank": 2, "update_proj_gap": 4, "scale": 0.25, "projection_type": "std"}


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim == 2]


def vectors(model):
    return [parameter for parameter in model.parameters() if parameter.ndim != 2]


def build(kind, model):
    """Each class is given what its first argument is named for."""
    first, settings = next(iter(inspect.signature(kind).parameters)), SETTINGS.get(kind.__name__, {})
    if first == "model":
        return kind(model, **settings)
    if first == "optimizer":
        return kind(torch.optim.AdamW(model.parameters()), **settings)
    if kind in (torch.optim.Muon, pytorch_optimizer.SpectralSphere):
        return kind(matrices(model))
    if "use_muon" in inspect.getsource(kind.__init__) or issubclass(kind, pytorch_optimizer.Muon):
        return kind([{"params": matrices(model), "use_muon": True}, {"params": vectors(model), "use_muon": False}])
    return kind(model.parameters(), **settings)


def low_rank(kind, model):
    return kind([{"params": matrices(model), **LOW_RANK}, {"params": vectors(model)}])


def all_optimizers():
    exported = [*vars(torch.optim).values(), *vars(pytorch_optimizer).values(), Adafactor, prodigyopt.Prodigy]
    kinds = [kind for kind in exported if inspect.isclass(kind) and torch.optim.Optimizer in kind.__mro__[1:]]
    found = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": partial(build, kind) for kind in kinds}
    for name in ("GaLore", "Fira", "APOLLO"):
        found[f"pytorch_optimizer.{name}-low-rank"] = partial(low_rank, getattr(pytorch_optimizer, name))
    return dict(sorted(found.items()))
