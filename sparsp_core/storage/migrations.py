"""What becomes of a journal that an earlier release began."""

from collections.abc import Mapping

from sparsp_core.storage.journal import Journal


def discard_if_wrong(journal: Journal, faults: Mapping[str, str]) -> None:
    """Empties a journal whose blocks were made with one of these `faults`, by name. A new one is marked as right."""
    if wrong := [fault for name, fault in faults.items() if not journal.choice(name, "right", released="")]:
        journal.note(f"An earlier release began this job, and {wrong[0]}. So the job starts over.")
        journal.remove()
        discard_if_wrong(journal, faults)


def cuts_references_as_video(journal: Journal) -> bool:
    """Whether a journal's windows take a reference picture for part of the video. A new one records that none do."""
    return journal.choice("references", made="recognised", released="video") == "video"
