"""Loads one rank's shard of a model."""

import contextlib
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.comm.collectives import Collectives
from oarlock.config.checkpoint import read_config
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.models.families import FAMILIES
from oarlock.models.interface import Model
from oarlock.models.shard_file import ShardFile, release_freed_memory
from oarlock.models.sharding import Sharder
from oarlock.models.sources import NUM_READERS, Files, Noise, Source
from oarlock.models.spec import DecoderSpec, ModelSpec
from oarlock.models.weights import Weights

logger = logging.getLogger(__name__)


def preload(folder: str | Path, config: EngineConfig) -> None:
    """Imports the parts of transformers that this checkpoint needs, if any. Runs no op."""
    with contextlib.suppress(StartError):  # the ranks will meet it again, and report it
        raw = read_config(folder, config.hf_overrides)
        family = FAMILIES.get(raw["model_type"])
        if family is None:
            from oarlock.models import fallback

            fallback.preload(raw)
        elif family.vision_tower:
            from oarlock.models.vision import tower_class

            tower_class(raw["model_type"])


def load_model(
    spec: ModelSpec,
    folder: str | Path,
    config: EngineConfig,
    comm: Collectives,
    shard_path: str | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Model:
    started_at, kernels, folder = time.monotonic(), comm.kernels, Path(folder)
    dummy = config.load_format == "dummy"
    identity = (
        folder,
        dummy,
        spec.raw,
        spec.max_model_len,
        comm.rank,
        comm.size,
        type(kernels),
        kernels.dtype,
    )
    shard = ShardFile(shard_path, repr(identity)) if kernels.device.type == "cpu" else None
    renames = spec.family.weight_names if isinstance(spec, DecoderSpec) else {}

    model: Model
    with ThreadPoolExecutor(NUM_READERS) as readers:
        source: Source = Noise(kernels.device) if dummy else Files(folder, renames, readers)
        weights = Weights(source, kernels, shard, advance)
        if isinstance(spec, DecoderSpec):
            model = Sharder(spec, comm, weights).decoder()
            if not weights.restored:
                _refuse_unused(source.unread(), len(spec.blocks))
        else:
            from oarlock.models.fallback import load_fallback

            model = load_fallback(spec, None if dummy else folder, weights)
    if shard:
        shard.seal()
    release_freed_memory()
    verb = "Mapped the weights from the last start" if weights.restored else "Loaded the weights"
    logger.info("%s in %.1f s", verb, time.monotonic() - started_at)
    return model


def _refuse_unused(names: list[str], num_layers: int) -> None:
    """A weight that a layer has and the decoder ignores means that the model is not what its config says."""
    for name in names:
        layer = re.match(r"layers\.(\d+)\.", name)
        used_layer = layer and int(layer[1]) < num_layers and not name.endswith("rotary_emb.inv_freq")
        if used_layer or name in ("lm_head.bias", "norm.bias"):
            raise StartError(f"The checkpoint has the tensor {name}, which config.json does not call for.")
