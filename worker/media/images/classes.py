"""Turns names into classes. A name comes from a download or over HTTP, so it is looked up and never imported."""

import pkgutil
import re
from pathlib import Path
from typing import Any

import diffusers
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.schedulers.scheduling_utils import SchedulerMixin

from shared.errors import FatalError, brief
from worker.engine.files import read_json
from worker.loading.hub import PIPELINE_INDEX

# LocalAI's names. With `k_` before it, each takes Karras's sigmas.
_SCHEDULERS: dict[str, tuple[str, dict[str, str]]] = {
    "ddim": ("DDIMScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "lms": ("LMSDiscreteScheduler", {}),
    "dpm_2": ("KDPM2DiscreteScheduler", {}),
    "dpm_2_a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_sde": ("DPMSolverSinglestepScheduler", {}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
}
# An Auto class goes on to load whichever class its own folder names.
_CONCRETE_CLASS = re.compile(r"(?!Auto[A-Z]|DiffusionPipeline$)[A-Z][A-Za-z0-9_]*")


def check_index(folder: Path) -> None:
    """Refuse a pipeline that is made of anything but diffusers' and transformers' own classes."""
    index = read_json(folder / PIPELINE_INDEX)
    if not isinstance(index, dict):
        raise FatalError(f"{folder / PIPELINE_INDEX} is not a JSON object.")
    if not _subclass(name := index.get("_class_name"), DiffusionPipeline):
        raise _needs_trust(f"the pipeline {name!r}")
    families = {module.name for module in pkgutil.iter_modules(diffusers.pipelines.__path__) if module.ispkg}
    for part, entry in index.items():
        if not part.startswith("_") and isinstance(entry, str | dict) and len(entry) == 2:  # It unpacks like a list.
            raise _needs_trust(f"{entry} as its {part}")
        if part.startswith("_") or not isinstance(entry, list) or entry == [None, None]:
            continue
        library, name = map(str, entry) if len(entry) == 2 else ("", "")
        is_known = library in {"diffusers", "transformers", *families} and _CONCRETE_CLASS.fullmatch(name)
        if not (is_known and part.isidentifier()) or (folder / part / f"{library}.py").exists():
            raise _needs_trust(f"{entry} as its {part}")


def pipeline_class(name: str | None) -> Any:
    """DiffusionPipeline itself loads the class that the folder names."""
    if not name or name.startswith("AutoPipelineFor"):
        return DiffusionPipeline
    if not (found := _subclass(name, DiffusionPipeline)):
        raise FatalError(f"The pipeline {name!r} is not one of diffusers', such as StableDiffusionXLPipeline.")
    return found


def scheduler_for(name: str, own: Any) -> Any:
    """The scheduler of that name, with the settings of the pipeline's own."""
    if name == "euler" and is_flow_matching(own):
        return own
    class_name, options = _SCHEDULERS.get(name.removeprefix("k_"), (name, {}))
    if not (found := _subclass(class_name, SchedulerMixin)):
        known = ", ".join(_SCHEDULERS)
        raise FatalError(f"The scheduler {name!r} is not one of diffusers' classes, nor one of these: {known}.")
    karras = {"use_karras_sigmas": True} if name.startswith("k_") else {}
    config = dict(own.config)
    if found is not type(own) or class_name != name:
        # These choose a method within one class. DEIS's make DPM++ raise, and an SDE's would turn it into one.
        config = {key: value for key, value in config.items() if key not in ("algorithm_type", "solver_type")}
    scheduler = found.from_config(config, **options, **karras)
    if is_flow_matching(scheduler) != is_flow_matching(own):
        raise FatalError(f"The scheduler {name} cannot replace {type(own).__name__}: only one does flow matching.")
    return scheduler


def is_flow_matching(scheduler: Any) -> bool:
    name, prediction = type(scheduler).__name__, scheduler.config.get("prediction_type")
    return name.startswith("FlowMatch") or prediction == "flow_prediction"


def _subclass(name: object, base: type) -> Any:
    if not (isinstance(name, str) and _CONCRETE_CLASS.fullmatch(name)):
        return None
    try:
        found: Any = getattr(diffusers, name, None)
        if hasattr(found, "_backends"):  # diffusers' stand-in for a class that needs a package which is missing.
            found.from_config()
    except (ImportError, RuntimeError) as error:
        raise FatalError(f"{name} cannot be imported: {brief(error)}.") from None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _needs_trust(what: str) -> FatalError:
    return FatalError(
        f"{PIPELINE_INDEX} names {what}, which is not part of diffusers or transformers. "
        "If you trust the code that comes with this model, add --trust-remote-code."
    )
