"""What a run does on disk before it samples: it checks for room, and stores its prompt."""

from typing import Any

from sparsp_core import prompt
from sparsp_core.denoise.keeper import LOG_LIMIT
from sparsp_core.host.sampling.footage import Footage
from sparsp_core.host.sampling.task import Task
from sparsp_core.host.ui.live import Live
from sparsp_core.storage import room
from sparsp_core.storage.jobs import Job, Record, listed
from sparsp_core.ui import delivery


def check_room(task: Task, footage: Footage, job: Job) -> int:
    """Returns the bytes that the journal's log must leave free for the finished blocks and the video."""
    output, latents = task.output, footage.latents.nbytes
    video = 0 if task.no_video else output.estimated_bytes(len(footage.latents) * sum(map(len, footage.spans)))
    sampled = task.plan.given + job.saved_blocks >= len(task.plan.blocks)
    journal = 0 if sampled else max(latents, (LOG_LIMIT + 2) * latents - job.size)
    room.check([(job.folder, journal + video), (output.segment_folder, video), (output.folder, video)], job)
    return latents + 2 * video


def store_prompt(task: Task, job: Job, live: Live) -> None:
    running = live.queue.get_current_queue_volatile()[0] if live.queue else ()
    item: Any = next((item for item in running if item[1] == live.prompt_id), (0, "", {}, {}, []))
    _, _, graph, extra_data, outputs, *_ = item
    record = Record(
        prompt_id=live.prompt_id,
        prompt=prompt.without_cache_keys(graph),
        outputs=list(outputs),
        extra_pnginfo=extra_data.get("extra_pnginfo"),
        workflow=live.state["workflow"],
        node=live.state["node"],
        filename_prefix=task.output.settings.prefix,
        seed=task.recipe.sampling.seed,
        blocks=len(task.plan.blocks),
        given_blocks=task.plan.given,
        fps=task.fps,
    )
    job.begin(record)
    delivery.restore_earlier_stages(job)


def why_it_starts_over(job: Job) -> list[str]:
    """A note for a new job whose very nodes began another that is unfinished."""
    alike = (other for other in listed(job.folder.parent) if other.id != job.id and other.upstream == job.upstream)
    other = next((other for other in alike if not other.whole), None) if job.upstream else None
    cause = "a model, an input file or a value that a patch reads has changed since"
    return (
        [f"The same nodes began the unfinished job {other.id[:8]}, but {cause}. So this starts over."] if other else []
    )
