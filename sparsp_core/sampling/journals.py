"""A job on disk: the identity that names its journal, opening that, room for it, and the prompt that resumes it."""

import contextlib
import inspect
import itertools
import os
import shutil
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
from sparsp_core.sampling.film import Film
from sparsp_core.sampling.job import VideoJob
from sparsp_core.sampling.output_buffer import OutputBuffer
from sparsp_core.storage import jobs as stored_jobs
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
    later: tuple[Any, ...] = (*link, patched) if any(patched) else link
    names = {key: name for each, own in zip(patches, patched, strict=True) if own for key, name in each.names.items()}
    if (hold := request.blocks.hold_colour) and job.plan.settings.context_mode in ("chain", "paper"):
        later += (hold,)  # in other modes no block is sampled from a corrected one
    later += ("redo",) * request.redo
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


def _shots_journals(jobs: Sequence[VideoJob]) -> list[Journal]:
    """Opens each shot's journal, whose name does not depend on its place in the film."""
    names, root = list[str](), stored_jobs.shots_root(journal_root())
    for job in jobs:
        name = identity(job, [model.flags for model in job.request.models])
        name = fingerprint((name, names[-1])) if job.continued else name
        while name in names:  # the same shot twice
            name = fingerprint(name)
        names.append(name)
    journals = []
    for job, name in zip(jobs, names, strict=True):
        with contextlib.suppress(OSError):
            if (alone := delivery.aside() / name[:32]).is_dir():  # it was a video by itself just before
                shutil.copytree(alone, root / name[:32], ignore=shutil.ignore_patterns("job.json", "*.mp4"))
        with contextlib.suppress(OSError):
            os.utime(root / name[:32])
        journals.append(Journal(root, name))
        migrations.discard_if_wrong(journals[-1], _earlier_faults(job))
    return journals


def _prepare(models: Sequence[Model], cleanup: contextlib.ExitStack) -> None:
    """Run the MODELs' callbacks. Experts take turns within a run, so each keeps the flags that its own have changed."""
    usual = backend_flags.read()
    for model in models:
        if model.patcher.get_all_callbacks("on_pre_run"):
            cleanup.callback(model.patcher.cleanup)
            model.patcher.pre_run()
            model.flags = {name: value for name, value in backend_flags.read().items() if value != usual.get(name)}
            backend_flags.apply(usual)


@contextlib.contextmanager
def opened(jobs: Sequence[VideoJob], progress: Progress) -> Iterator[Film]:
    """Yields the film of these jobs with their journals, and with its models prepared.

    If a journal of format 1 has begun a single job with other windows, the film has those.
    """
    job, earlier = jobs[0], None
    with contextlib.suppress(InputError):
        earlier = VideoJob(job.asked, cut_as_video=True) if job.recut and len(jobs) == 1 else None
    with contextlib.ExitStack() as cleanup:
        _prepare(list(dict.fromkeys(model for each in jobs for model in each.request.models)), cleanup)
        flags = [model.flags for model in job.request.models]
        progress.say("Reading the weights, to find this job's journal")
        if progress.queue:
            delivery.settle(progress.queue)  # the prompt before may have ended this very job
        if len(jobs) > 1:
            yield Film(jobs, _shots_journals(jobs))
        elif earlier and migrations.cuts_references_as_video(journal := _journal(earlier, flags, progress)):
            journal.note(
                "An earlier release began this job. It keeps its windows, which may lose the reference picture."
            )
            yield Film([earlier], [journal])
        else:
            migrations.cuts_references_as_video(journal := _journal(job, flags, progress))
            yield Film([job], [journal])


def stored_job(film: Film) -> StoredJob:
    """The job as it is listed. A film of several shots has a folder beside theirs, for its prompt and segments."""
    names = [journal.folder.name for journal in film.journals]
    return StoredJob(journal_root() / (fingerprint(names)[:32] if names[1:] else names[0]))


def check_room(film: Film, buffer: OutputBuffer, stored: StoredJob) -> int:
    """Returns the bytes that the journals' logs must leave free for the finished blocks and the video."""
    job, output, latents, journals = film.first, film.first.output, sum(shot.rows.nbytes for shot in film.shots), 0
    video = 0 if job.no_video else output.estimated_bytes(len(job.request.samples) * sum(map(len, buffer.spans)))
    take = latents * (output.settings.keep_take and not job.no_video)
    for shot in film.shots:
        own, plan, size = StoredJob(shot.journal.folder), shot.job.plan, shot.rows.nbytes
        if plan.given + own.saved_blocks < len(plan.blocks):
            journals += max(size, (LOG_LIMIT + 2) * size - own.size)
    needs = [(stored.folder, journals + video), (output.segment_folder, video), (output.folder, video + take)]
    room.check(needs, stored)
    return latents + 2 * video + take


def store_prompt(film: Film, stored: StoredJob, progress: Progress) -> None:
    job, plans = film.first, [(shot.job, shot.job.plan) for shot in film.shots]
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
        blocks=sum(len(plan.blocks) - plan.given * own.request.continues for own, plan in plans),
        given_blocks=sum(plan.given for own, plan in plans if not own.request.continues),
        shots=[journal.folder.name for journal in film.journals if len(plans) > 1],
        fps=job.fps,
    )
    stored.begin(record)
    delivery.restore_earlier_stages(stored)
    if record.shots and StoredJob(stored.folder).record.shots:  # once it is on the disk, the record guards its shots
        stored_jobs.forget_shots(journal_root())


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
