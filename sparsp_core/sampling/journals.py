"""A job on disk: the identity that names its journal, opening that, room for it, and the prompt that resumes it."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import comfy.model_base
import comfy.model_patcher
import comfy.samplers

from sparsp_core import backend_flags, prompt
from sparsp_core.blocks import timeline
from sparsp_core.blocks.checkpoint import LOG_LIMIT
from sparsp_core.engine.model import Model
from sparsp_core.errors import InputError
from sparsp_core.patches import packing
from sparsp_core.patches.identity import Identity
from sparsp_core.sampling import conditioning, from_guider, guides
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.storage import migrations, room
from sparsp_core.storage.fingerprint import fingerprint
from sparsp_core.storage.jobs import Record, StoredJob, listed
from sparsp_core.storage.journal import Journal
from sparsp_core.ui import delivery
from sparsp_core.ui.output import journal_root
from sparsp_core.ui.progress import Progress

# Raise it whenever the same inputs come to give other latents, so that no run resumes from stale blocks.
_METHOD = 1

Flags = Sequence[Mapping[str, Any]]  # the back-end flags that each expert's callbacks set


def _code_of(kind: type) -> list[Any]:
    """The methods that a guider's class adds to ComfyUI's."""
    own = itertools.takewhile(lambda base: base is not comfy.samplers.CFGGuider, kind.__mro__)
    return [method for base in own for method in vars(base).values() if inspect.isfunction(method)]


def identity(job: VideoJob, flags: Flags) -> str:
    """A digest of everything that decides the latents, and of nothing else."""
    request, models = job.asked, job.asked.models
    experts = [
        (m.digest(), m.build_config, m.patcher.object_patches, m.controlnets.decisive_options(), e.sigmas, e.cfg)
        for m, e in zip(models, request.experts, strict=True)
    ]
    sampling = (request.sampling.sampler, request.sampling.seed, job.noise.order, job.noise.pool)
    timed = job.fps if any(timeline.KEY in values for _, values in request.positive + request.negative) else None
    content: tuple[Any, ...] = (request.positive, request.negative, request.latent, request.beginning, timed)
    content += (request.sound, job.sound_noise) if request.sound else ()
    if request.denoised:
        guider = request.experts[0].guider
        content += (request.further_prompts, guider and (_code_of(type(guider)), from_guider.own_state(guider)))
    opaque, patches = (comfy.model_patcher.ModelPatcher, comfy.model_base.BaseModel), [m.patches for m in models]
    link = () if request.pool.link_precision == "exact" else (request.pool.link_precision,)  # older journals have none
    carried, files = zip(*map(packing.identity, patches), strict=True)
    patched = [(*own, *each.items()) for own, each in zip(carried, flags, strict=True)]
    hidden = Identity(patches, (request.sampling.sampler, content), set().union(*files))
    job.notes += [hidden.note()] if hidden.unreadable else []
    later = (*link, patched) if any(patched) else link
    names = {key: name for each, own in zip(patches, patched, strict=True) if own for key, name in each.names.items()}
    decisive = (_METHOD, experts, sampling, content, job.plan.settings, request.attention, *later, *hidden.parts())
    return fingerprint(decisive, opaque, names=names)


def _earlier_faults(job: VideoJob) -> dict[str, str]:
    """What an earlier release would have got wrong in this job."""
    video, sound, keyframes, faults = job.request.video, job.request.sound, job.entries(guides.KEYFRAMES), {}
    starts = (conditioning.new_frames(window, video).start for window in job.plan.windows)
    if any(guides.splits_a_chunk(keyframes, start, video) for start in starts):
        faults["guide clips"] = "lost a part of a guide clip"
    if job.cuts_references:
        faults["long references"] = "gave every window all of a long reference"
    if sound and video.sound and sound.fps >= 2 * video.sound.per_second and len(job.plan.blocks[0]) == 1:
        faults["first block"] = "gave its first block no sound"
    return faults


def _journal(job: VideoJob, flags: Flags, progress: Progress) -> Journal:
    journal = Journal(journal_root(), identity(job, flags))
    if (
        job.no_video and not progress.queue and StoredJob(journal.folder).whole
    ):  # a script repeats a job to compare runs
        journal.remove()
    migrations.discard_if_wrong(journal, _earlier_faults(job))
    return journal


def _prepare(models: Sequence[Model], cleanup: contextlib.ExitStack) -> Flags:
    """Run the MODELs' callbacks. Experts take turns within a run, so each keeps the flags that its own have changed."""
    usual = backend_flags.read()
    for model in models:
        if model.patcher.get_all_callbacks("on_pre_run"):
            cleanup.callback(model.patcher.cleanup)
            model.patcher.pre_run()
            model.flags = {name: value for name, value in backend_flags.read().items() if value != usual.get(name)}
            backend_flags.apply(usual)
    return [model.flags for model in models]


@contextlib.contextmanager
def opened(job: VideoJob, progress: Progress) -> Iterator[tuple[VideoJob, Journal]]:
    """Yields the job to run and its journal, with its models prepared.

    If a journal of format 1 has begun the job with other windows, the job comes back with those.
    """
    earlier = None
    with contextlib.suppress(InputError):
        earlier = VideoJob(job.asked, cut_as_video=True) if job.recut else None
    with contextlib.ExitStack() as cleanup:
        flags = _prepare(job.request.models, cleanup)
        progress.say("Reading the weights, to find this job's journal")
        if progress.queue:
            delivery.settle(progress.queue)  # the prompt before may have ended this very job
        if earlier and migrations.cuts_references_as_video(journal := _journal(earlier, flags, progress)):
            journal.note(
                "An earlier release began this job. It keeps its windows, which may lose the reference picture."
            )
            yield earlier, journal
        else:
            migrations.cuts_references_as_video(journal := _journal(job, flags, progress))
            yield job, journal


def check_room(job: VideoJob, buffer: OutputBuffer, stored: StoredJob) -> int:
    """Returns the bytes that the journal's log must leave free for the finished blocks and the video."""
    output, latents = job.output, buffer.latents.nbytes
    video = 0 if job.no_video else output.estimated_bytes(len(buffer.latents) * sum(map(len, buffer.spans)))
    sampled = job.plan.given + stored.saved_blocks >= len(job.plan.blocks)
    journal = 0 if sampled else max(latents, (LOG_LIMIT + 2) * latents - stored.size)
    room.check([(stored.folder, journal + video), (output.segment_folder, video), (output.folder, video)], stored)
    return latents + 2 * video


def store_prompt(job: VideoJob, stored: StoredJob, progress: Progress) -> None:
    _, _, graph, extra_data, outputs, *_ = progress.item
    record = Record(
        prompt_id=progress.prompt_id,
        prompt=prompt.without_cache_keys(graph),
        outputs=list(outputs),
        extra_pnginfo=extra_data.get("extra_pnginfo"),
        workflow=progress.state["workflow"],
        node=progress.state["node"],
        filename_prefix=job.output.settings.prefix,
        seed=job.request.sampling.seed,
        blocks=len(job.plan.blocks),
        given_blocks=job.plan.given,
        fps=job.fps,
    )
    stored.begin(record)
    delivery.restore_earlier_stages(stored)


def why_it_starts_over(stored: StoredJob) -> list[str]:
    """Returns a note if the very nodes of this new job began another job that is unfinished."""
    alike = (
        other for other in listed(stored.folder.parent) if other.id != stored.id and other.upstream == stored.upstream
    )
    other = next((other for other in alike if not other.whole), None) if stored.upstream else None
    cause = "a model, an input file or a value that a patch reads has changed since"
    return (
        [f"The same nodes began the unfinished job {other.id[:8]}, but {cause}. So this starts over."] if other else []
    )
