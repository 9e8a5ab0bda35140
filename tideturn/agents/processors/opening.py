"""The processor for a partition of any stage."""

from collections.abc import Awaitable, Callable, Sequence

from tideturn.agents.kafka.admin import topic_settings, topic_sizes
from tideturn.agents.kafka.barrier import Offsets
from tideturn.agents.kafka.clients import open_admin
from tideturn.agents.processors.base import Processor
from tideturn.agents.processors.joiner import JoinerProcessor
from tideturn.agents.processors.model import ModelProcessor
from tideturn.agents.processors.routers import LabelsProcessor, RouterProcessor
from tideturn.config import PipelineConfig
from tideturn.pipeline.state import State
from tideturn.pipeline.store import Store
from tideturn.topics import Commit


async def open_processor(
    config: PipelineConfig,
    partition: int,
    commit: Commit,
    load: Callable[[Sequence[str]], Awaitable[State]],
    store: Store | None,
    offsets: Offsets,
    model_type: type[ModelProcessor] = ModelProcessor,
) -> Processor:
    state = await load(commit.checkpoint) if commit.checkpoint else None
    async with open_admin(config.broker) as admin:
        sizes, settings = await topic_sizes(admin), await topic_settings(admin, config.topics.rejected)
    processor: Processor
    if config.role == "model":
        earlier = await load(commit.roll_back_to.checkpoint) if commit.roll_back_to else None
        processor = model_type(config, partition, commit, state, store, sizes, earlier)
    elif store:
        processor = JoinerProcessor(config, partition, commit, state, store, sizes, offsets)
    else:
        processor = (LabelsProcessor if config.role == "labels" else RouterProcessor)(config, partition, sizes)
    processor.max_rejected_bytes = int(settings["max.message.bytes"])
    return processor
