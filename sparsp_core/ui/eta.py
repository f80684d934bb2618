"""How long a run still takes, and how fast it makes its video, from the times of its steps and segments."""

from collections.abc import Sequence

_TRUST = 0.1  # the planner's estimate counts for this share of the steps, and measured time takes over from it
_DECODING_CALLS = 4  # until it is measured, decoding is taken to cost as much as this many calls of the model


class Eta:
    """Estimates the time left, in seconds since the session began. `frames` is by block, or zeros with no decoding."""

    def __init__(self, steps: int, calls: int, frames: Sequence[int], estimate: float) -> None:
        self._steps, self._frames = steps, frames
        decoding = estimate * _DECODING_CALLS / (_DECODING_CALLS + calls) if any(frames) else 0.0
        self._sampling_estimate, self._frame_seconds = estimate - decoding, decoding / max(1, sum(frames))
        self._first: tuple[float, float] | None = None  # the time and share of what was given or resumed
        self._sampling_seconds = self._sampled = 0.0
        self._waiting_since: float | None = None  # for the next segment, whose block is finished
        self._written, self._timed_frames, self._timed_seconds = 0, 0, 0.0
        self.seconds_left, self._now = estimate, 0.0

    def _time_decoding(self, now: float, done: Sequence[int], written: int) -> None:
        if written > self._written and self._waiting_since is not None:
            self._timed_frames += sum(self._frames[self._written : written])
            self._timed_seconds += now - self._waiting_since
            self._frame_seconds, self._waiting_since = self._timed_seconds / max(1, self._timed_frames), None
        self._written = written
        if self._waiting_since is None and written < len(done) and done[written] == self._steps:
            self._waiting_since = now

    def _whole_sampling(self) -> float:
        assert self._first
        share = self._sampled - self._first[1]
        trust = _TRUST * (1 - self._sampled)  # none is left at the end
        return (self._sampling_seconds + trust * self._sampling_estimate) / ((share + trust) or 1)

    def see(self, now: float, done: Sequence[int], written: int, stopping: bool = False) -> None:
        """Updates the estimate. `done` has each block's steps, and the first `written` blocks need no more decoding."""
        sampled = sum(done) / (self._steps * len(done))
        self._first = self._first or (now, sampled)
        if sampled > self._sampled or not (sampled == 1 or stopping):
            self._sampling_seconds = now - self._first[0]
        self._sampled, self._now = sampled, now
        self._time_decoding(now, done, written)
        blocks = list(zip(self._frames, done, strict=True))[written:]
        under_way = 0.0 if self._waiting_since is None else now - self._waiting_since
        spent = min(under_way, 0.8 * self._frame_seconds * blocks[0][0]) if blocks else 0.0

        def decoding(least_steps: int) -> float:
            return self._frame_seconds * sum(frames for frames, steps in blocks if steps >= least_steps) - spent

        if stopping:
            self.seconds_left = decoding(self._steps)
        else:  # decoding goes on beside sampling, but about as many blocks as are in work now are left at its end
            self.seconds_left = max(self._whole_sampling() * (1 - sampled) + decoding(1), decoding(0))

    @property
    def whole_seconds(self) -> float | None:
        """The whole job's time at this rate, with the steps that were given or resumed. None before a step is timed."""
        if not self._first or self._sampled == self._first[1]:
            return None
        return self._now + self.seconds_left + self._whole_sampling() * self._first[1]
