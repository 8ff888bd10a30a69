"""Puts into words what stands in the way of a switch, and how to cure it."""

from embedstream.messages.manifest import LOST_INPUT_CURE, why_incomplete, why_input_was_lost
from embedstream.switch.comparison import Finding
from embedstream.switch.pipeline import Pipeline
from embedstream.terminal import counted, shorten

FIRST_IDS = 20
_ID_WIDTH = 200


def lost_input(new: Pipeline) -> list[str]:
    """No comparison can list the edits that were lost, so the loss itself is a reason to refuse."""
    if not (clause := new.manifest and why_input_was_lost(new.manifest)):
        return []
    return [f"{new.name} may hold outdated documents, because {clause}. {LOST_INPUT_CURE}"]


def findings(present: Pipeline, new: Pipeline, *, new_is_behind: bool, present_is_behind: bool) -> list[str]:
    """Returns, for each kind of finding, a line with the count, lines with the first ids, and the cure."""
    lines = []
    for finding in Finding:
        if not (count := new.spill.count("findings", "finding = ?", finding)):
            continue
        documents = counted(count, "document")
        heading = {
            Finding.MISSING: f"lacks {documents} that {present.name} has:",
            Finding.DEAD_LETTER: f"lacks the newest version of {documents}, because of dead letters:",
            Finding.NOT_DELETED: f"still has {documents} that {present.name} has deleted:",
        }[finding]
        query = "SELECT key FROM findings WHERE finding = ? ORDER BY key LIMIT ?"
        ids = [shorten(key, _ID_WIDTH) for (key,) in new.spill.run(query, finding, FIRST_IDS)]
        more = [f"and {count - len(ids):,} more"] if count > len(ids) else []
        cure = _cure(finding, present, new, new_is_behind)
        if present_is_behind and finding is not Finding.DEAD_LETTER:
            cure += f" Some of these differences may be harmless, because {present.name} is itself behind."
        lines += [f"{new.name} {heading}", *(f"  {each}" for each in ids + more), cure]
    return lines


def _cure(finding: Finding, present: Pipeline, new: Pipeline, new_is_behind: bool) -> str:
    stream = new.stream
    if finding is Finding.DEAD_LETTER:
        return (
            f"`embedstream dlq list --dead-letter {stream.dead_letter}` says why. Fix the cause, and then "
            "run `embedstream dlq replay` with the new workers' settings."
        )
    if new_is_behind:
        return f"This may resolve itself when {new.name} has caught up."
    what = "these documents" if finding is Finding.MISSING else "their deletes"
    if clause := new.manifest and why_incomplete(stream.output, new.manifest):
        return f"The likely cause is that {clause}. Send {what} to {stream.input} again."
    if stream.input != present.stream.input:
        return f"{new.name} has another input than {present.name}. Send {what} to {stream.input}."
    return (
        f"Send {what} to {stream.input} again. To see where a document stopped, run "
        f"`embedstream verify --output {stream.output} --collection {new.name} --id ID`."
    )
