"""Where diffusers keeps a network and its scheduler: in a pipeline, or in a training run's checkpoint."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from ..errors import ModelError
from ..files.component import Component
from ..files.repository import LocalRepository, Repository

INDEX = "model_index.json"

_SCHEDULERS = ("scheduler_config.json", "scheduler/scheduler_config.json")
_NETWORKS = ("transformer/", "unet/", "")  # the oldest pipelines have no subfolders
_EMA_NETWORKS = ("transformer_ema/", "unet_ema/")
_EMA_SETTINGS = ("decay", "min_decay", "optimization_step", "update_after_step", "use_ema_warmup", "inv_gamma", "power")
"""What `EMAModel.save_pretrained` adds to a network's config."""


def find_network(repository: Repository) -> Component | None:
    """A pipeline's network, a checkpoint's (its EMA, if it has one), or the one that `repository` is."""
    if repository.has(INDEX):
        if network := Component.find(repository, *_NETWORKS):
            return network
        raise ModelError(f"{repository} has no transformer/ or unet/ with a config.json. Copy or download it again.")
    if (network := Component.find(repository, *_EMA_NETWORKS, *_NETWORKS)) is None:
        return None
    logging.getLogger("diffusers.configuration_utils").addFilter(_not_about_ema_settings)
    return replace(network, config={key: value for key, value in network.config.items() if key not in _EMA_SETTINGS})


def find_pipeline(network: Component) -> Repository:
    """The nearest folder with a scheduler, up to the run's: RUN/checkpoint-500/unet_ema has it in RUN."""
    repository = network.repository
    if repository.has(INDEX) or any(map(repository.has, _SCHEDULERS)):
        return repository
    if isinstance(repository, LocalRepository):
        given = Path(os.path.abspath(repository.name))  # noqa: PTH100  (either side of a link may be in the run)
        levels = 1 if network.prefix else 2
        for folder in *given.parents[:levels], *given.resolve().parents[:levels]:
            if any(map((above := LocalRepository(str(folder))).has, _SCHEDULERS)):
                return above
    folder = Path(repository.name if isinstance(repository, LocalRepository) else "LOCAL_COPY")
    raise ModelError(
        f"{network} has no scheduler_config.json beside or above it, so its noise schedule and what it predicts are "
        "unknown. Training scripts save that file only with the whole pipeline. Save it with the settings that you "
        'trained with, such as: diffusers.DDPMScheduler(num_train_timesteps=1000, beta_schedule="linear", '
        f'prediction_type="epsilon").save_pretrained("{folder / "scheduler"}")'
    )


def scheduler_file(pipeline: Repository) -> str:
    return next(filter(pipeline.has, _SCHEDULERS), _SCHEDULERS[-1])


def _not_about_ema_settings(record: logging.LogRecord) -> bool:
    """diffusers tells the user to verify a config that has them, though it wrote them itself."""
    return "'optimization_step'" not in record.getMessage()
