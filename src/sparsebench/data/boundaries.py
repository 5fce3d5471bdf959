"""Splits rows of steps into episodes by their end flags, their next observations and the task's horizon.

Evidence that conflicts raises `DataError` with the field and the row. docs/data.md lists the rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from sparsebench.contract.data import Array, Episode
from sparsebench.errors import DataError

CHUNK_SIZE = 2**20  # the number of array elements per temporary array
# `next_observations` equals the following row if it differs by no more than rounding.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-7
MIN_RESET_STEP_RATIO = 1.5  # a reset changes a feature by at least this multiple of its largest one-step change
MAX_SMOOTH_STEP_RATIO = 0.25  # a smooth feature's largest one-step change, as a fraction of its standard deviation
MAX_DENSE_ZERO_FRACTION = 0.01  # a dense reward is exactly 0 on at most this fraction of the steps


@dataclass(frozen=True)
class Flag:
    """A boolean per row, and its key in the file. If the file has no such field, `key` is empty."""

    key: str
    values: Array


@dataclass(frozen=True)
class StepTable:
    """One row per step. The rows of each environment are consecutive, and form one stream."""

    observations: Array
    next_observations: Array | None
    actions: Array
    rewards: Array
    success: Array | None
    terminal: Flag  # the step reached a terminal state
    timeout: Flag  # the step reached a time limit
    end: Flag  # the step is the last of its episode, for either reason
    terminal_is_done: bool = False  # `terminal` is Gym's `done`, which a time limit also sets
    stream_count: int = 1
    file_rows: Array | None = None  # the row in the file of each row of a stream, if they differ
    starts_are_overwritten: bool = False  # a full ring buffer, whose oldest episodes may lack their first steps

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def is_stream_end(self) -> Array:
        mask = np.zeros((self.stream_count, len(self) // self.stream_count), bool)
        mask[:, -1] = True
        return mask.reshape(-1)

    @property
    def has_truncation_flags(self) -> bool:
        """Whether a flag marks a non-terminal end before a stream's last row, so the collector recorded time limits."""
        is_truncated = self.timeout.values | (self.end.values & ~self.terminal.values)
        return bool((is_truncated & ~self.is_stream_end).any())

    def format_row(self, index: SupportsInt) -> str:
        """Format the position in the file of row `index`."""
        stream, row = divmod(int(index), len(self) // self.stream_count)
        if self.file_rows is not None:
            row = self.file_rows[row]
        return f"row {row}" if self.stream_count == 1 else f"row {row} of environment {stream}"


def split_episodes(table: StepTable, horizon: int) -> list[Episode]:
    """Return the episodes of a non-empty `table`, in the order of its rows."""
    is_discontinuous = find_discontinuities(table.observations, table.next_observations) & ~table.is_stream_end
    is_confirmed = is_discontinuous | table.is_stream_end | table.end.values
    is_flagged_end = table.terminal.values | table.timeout.values | table.end.values
    is_flagged_end &= ~_find_repeated_terminals(table, is_confirmed, horizon)
    is_end = is_flagged_end | is_discontinuous | table.is_stream_end
    is_truncated = _validate_unflagged_discontinuities(table, is_end, is_discontinuous & ~is_flagged_end, horizon)
    is_truncated |= is_flagged_end
    _validate_flags(table, is_flagged_end, is_confirmed, horizon)
    has_autoreset_rows = _detect_autoreset_rows(table, is_end, is_discontinuous, horizon)
    if not has_autoreset_rows and not is_discontinuous.any():
        is_end |= _find_horizon_ends(table, is_end, horizon)
    is_terminated = table.terminal.values & ~table.timeout.values if table.terminal_is_done else table.terminal.values
    is_stream_end = table.is_stream_end

    last_rows, lengths = _get_segments(is_end)
    if table.next_observations is None:
        has_last_observation = ~is_stream_end[last_rows] & has_autoreset_rows
    elif has_autoreset_rows:
        has_last_observation = np.ones(len(last_rows), bool)
    else:
        has_last_observation = ~_find_leaked_observations(table, is_end, is_flagged_end, is_discontinuous)
        if (lengths[(is_discontinuous & ~is_flagged_end)[last_rows]] == horizon - 1).any():  # `qlearning_dataset`
            has_last_observation &= ~is_terminated[last_rows]

    episodes = []
    for last_row, length, has_last in zip(last_rows, lengths, has_last_observation, strict=True):
        start, stop = last_row + 1 - length, last_row + 1
        is_first_of_stream = is_stream_end[start - 1]
        if is_first_of_stream and table.starts_are_overwritten and length < horizon:
            continue
        if has_autoreset_rows and not is_first_of_stream:
            start += 1
        if start == stop:
            continue
        if not has_last:
            last_observation = table.observations[last_row]
        elif table.next_observations is None:
            last_observation = table.observations[stop]  # the autoreset row holds it
        else:
            last_observation = table.next_observations[last_row]
        episodes.append(
            Episode(
                np.concatenate([table.observations[start:stop], last_observation[None]]),
                table.actions[start:stop],
                table.rewards[start:stop],
                terminated=bool(is_terminated[last_row]),
                truncated=bool((is_truncated[last_row] or stop - start >= horizon) and not is_terminated[last_row]),
                success=None if table.success is None else table.success[start:stop],
                has_last_observation=bool(has_last),
            )
        )
    return episodes


def find_discontinuities(observations: Array, next_observations: Array | None) -> Array:
    """Return a mask of the rows whose next observation differs from the following row's observation."""
    mask = np.zeros(len(observations), bool)
    if next_observations is not None:
        for rows in _iterate_chunks(observations):
            actual, expected = next_observations[rows], observations[1:][rows]
            candidates = np.flatnonzero((actual != expected).reshape(len(actual), -1).any(axis=1))
            mask[rows.start + candidates] = ~_compare_rows(actual[candidates], expected[candidates])
    return mask


def _compare_rows(actual: Array, expected: Array) -> Array:
    is_close = np.isclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
    return np.asarray(is_close.all(axis=tuple(range(1, is_close.ndim))))


def _iterate_chunks(observations: Array) -> Iterator[slice]:
    """Yield slices that cover the rows that have a following row."""
    row_count = len(observations) - 1
    chunk_rows = max(CHUNK_SIZE // max(observations[0].size, 1), 1)
    for start in range(0, row_count, chunk_rows):
        yield slice(start, min(start + chunk_rows, row_count))


def _get_segments(is_end: Array) -> tuple[Array, Array]:
    """Return the last row and the length of each segment that `is_end` delimits."""
    last_rows = np.flatnonzero(is_end)
    return last_rows, np.diff(last_rows, prepend=-1)


def _validate_flags(table: StepTable, is_end: Array, is_confirmed: Array, horizon: int) -> None:
    """Raise `DataError` if other flags contradict a flagged end that no other evidence confirms."""
    terminal, timeout, end = table.terminal, table.timeout, table.end
    is_unconfirmed = is_end & ~is_confirmed

    for flag, other_flag in (terminal, timeout), (timeout, terminal):
        # Some files use `end` for only one kind of end. If it marks one end of this kind, it must mark them all.
        is_this_kind = flag.values & ~other_flag.values
        if (is_this_kind & end.values).any() and (rows := np.flatnonzero(is_this_kind & is_unconfirmed)).size:
            raise DataError(f"{flag.key} is set at {table.format_row(rows[0])}, but {end.key} ends no episode there")

    is_timeout = timeout.values & is_unconfirmed
    if horizon > 1 and (rows := np.flatnonzero(is_timeout[:-2] & is_timeout[1:-1] & is_timeout[2:])).size:
        raise DataError(
            f"{timeout.key} is set at {table.format_row(rows[0])} and the following rows, but the horizon is "
            f"{horizon}; set it only on the last row of each episode"
        )

    # A reset restarts the time limit. If timeouts keep their period across a terminal flag, there was no reset.
    period_ends, periods = _get_segments(timeout.values | is_confirmed)
    last_rows, lengths = _get_segments(is_end | is_confirmed)
    positions = np.searchsorted(last_rows, period_ends)
    is_periodic = timeout.values[period_ends] & np.isin(periods, [horizon, horizon + 1])
    if (conflicts := positions[is_periodic & (lengths[positions] < horizon)]).size:
        raise DataError(
            f"{terminal.key} is set at {table.format_row(last_rows[conflicts[0] - 1])}, but {timeout.key} at "
            f"{table.format_row(last_rows[conflicts[0]])} shows that the episode continued to the horizon; "
            f"set {terminal.key} only on the last row of an episode"
        )


def _find_repeated_terminals(table: StepTable, is_confirmed: Array, horizon: int) -> Array:
    """Return a mask of the terminal flags that end no episode, because they repeat until an episode's last row.

    d3rlpy 1 sets the flag on an episode's last two rows, and D4RL's AntMaze on every row at the goal.
    """
    terminal, timeout = table.terminal.values, table.timeout.values
    is_repeated = terminal & np.roll(terminal, -1) & ~timeout & ~is_confirmed
    if not is_repeated.any() or horizon == 1 or (terminal.all() and not table.end.key):  # one-step episodes
        return np.zeros_like(is_repeated)
    last_rows, lengths = _get_segments(((terminal | timeout) & ~is_repeated) | is_confirmed)
    rows = np.flatnonzero(is_repeated)
    positions = np.searchsorted(last_rows, rows)
    run_ends = last_rows[positions]
    is_explained = table.end.values[run_ends] | (timeout[run_ends] & (lengths[positions] >= horizon))
    is_explained |= table.is_stream_end[run_ends] & is_explained.any()
    if not is_explained.all():
        raise DataError(
            f"{table.terminal.key} is set at {table.format_row(rows[~is_explained][0])} and the following row, which "
            "is either a one-step episode or a flag that does not reset the environment; set it only on the last row "
            "of an episode, or mark those rows in episode_terminals"
        )
    return is_repeated


def _validate_unflagged_discontinuities(table: StepTable, is_end: Array, is_unflagged: Array, horizon: int) -> Array:
    """Return a mask of the time limits that only `next_observations` shows, or raise if the horizon disagrees."""
    last_rows, lengths = _get_segments(is_end)
    is_full_length = lengths >= horizon - 1  # `d4rl.qlearning_dataset` removes the row of the timeout
    is_conflict = is_unflagged[last_rows] & (table.has_truncation_flags | ~is_full_length)
    if is_conflict.any():
        position = is_conflict.argmax()
        raise DataError(
            f"next_observations at {table.format_row(last_rows[position])} differs from the following row of "
            f"observations, but no flag ends an episode there (step {lengths[position]}, horizon {horizon}); set "
            "timeouts there if one ends, store rows in time order, and give the arrays of several environments the "
            "shape (steps, environments, ...)"
        )
    is_time_limit = np.zeros_like(is_end)
    if is_unflagged.any():
        is_time_limit[last_rows] = is_full_length
    return is_time_limit


def _detect_autoreset_rows(table: StepTable, is_end: Array, is_discontinuous: Array, horizon: int) -> bool:
    """Return whether a filler row follows each episode, as in Gymnasium's vector environments by default.

    That row holds the episode's last observation and a reward of 0. Its next observation is the result of the reset.
    """
    last_rows, lengths = _get_segments(is_end)
    first_rows = last_rows + 1 - lengths
    is_first = table.is_stream_end[first_rows - 1]
    if is_first.all() or is_discontinuous.any() or table.rewards[first_rows[~is_first]].any():
        return False
    if (lengths[is_first] > horizon).any():
        return False
    is_timeout = ~table.terminal.values[last_rows] | table.terminal_is_done
    timeout_lengths = lengths[~is_first & is_timeout & ~table.is_stream_end[last_rows] & (lengths >= horizon)]
    if timeout_lengths.size and (timeout_lengths == horizon + 1).all():
        return True
    if (lengths[~is_first] == horizon + 1).all():
        return True
    other_zero_count = np.count_nonzero(table.rewards == 0) - np.count_nonzero(~is_first)
    return bool(table.rewards[first_rows[is_first]].all() and other_zero_count <= MAX_DENSE_ZERO_FRACTION * len(table))


def _find_horizon_ends(table: StepTable, is_end: Array, horizon: int) -> Array:
    """Return a mask of the unflagged rows at which the horizon ends an episode and the observations show a reset."""
    last_rows, lengths = _get_segments(is_end)
    is_long = lengths > horizon
    is_candidate = np.zeros_like(is_end)
    if not is_long.any():
        return is_candidate
    last_rows, lengths = last_rows[is_long], lengths[is_long]
    for last_row, length in zip(last_rows, lengths, strict=True):
        is_candidate[last_row - length + horizon : last_row : horizon] = True
    rows = np.flatnonzero(is_candidate)
    reset_steps = np.median(_compute_steps(table.observations, rows), axis=0)
    if (reset_steps > MIN_RESET_STEP_RATIO * _compute_largest_steps(table.observations, is_end | is_candidate)).any():
        if table.has_truncation_flags:
            raise DataError(
                f"{table.timeout.key or table.end.key} is not set at {table.format_row(rows[0])}, but the episode "
                f"reaches the horizon of {horizon} there and observations shows a reset"
            )
        return is_candidate

    # An episode may outlast the horizon, as human demonstrations do, if the file's flags could have ended it earlier.
    records_timeouts = bool(table.timeout.key) or table.terminal_is_done
    is_explained = table.end.values[last_rows] | (table.terminal.values[last_rows] & records_timeouts)
    is_explained |= table.timeout.values[last_rows] & (lengths < 2 * (horizon - 1))
    if not table.has_truncation_flags and not is_explained.all():
        position = is_explained.argmin()
        raise DataError(
            f"no flag ends an episode in the {lengths[position]} rows from "
            f"{table.format_row(last_rows[position] + 1 - lengths[position])}, but the horizon is {horizon}; add "
            "timeouts, or mark the last row of each episode in episode_terminals"
        )
    return np.zeros_like(is_end)


def _compute_steps(observations: Array, rows: Array | slice) -> Array:
    """Return the absolute change of each feature from each of `rows` to the following row."""
    changes = np.subtract(observations[1:][rows], observations[rows], dtype=np.float32)
    return np.abs(changes).reshape(len(changes), -1)


def _compute_largest_steps(observations: Array, is_end: Array) -> Array:
    """Return each feature's largest absolute change within an episode."""
    largest_steps = np.zeros(observations[0].size, np.float32)
    for rows in _iterate_chunks(observations):
        steps = _compute_steps(observations, rows)[~is_end[rows]]
        largest_steps = np.maximum(largest_steps, steps.max(axis=0, initial=0))
    return largest_steps


def _find_leaked_observations(table: StepTable, is_end: Array, is_flagged_end: Array, is_discontinuous: Array) -> Array:
    """Return a mask of the episodes whose last next observation is the first observation after a reset.

    `d4rl.qlearning_dataset`, same-step autoreset and a shifted copy of `observations` all store that value.
    """
    assert table.next_observations is not None
    rows = np.flatnonzero(is_end)
    last_observations = table.next_observations[rows]
    is_stream_end = table.is_stream_end[rows]
    is_moving = ~_compare_rows(last_observations, table.observations[rows])  # otherwise padding has the same value
    is_leaked = ~is_discontinuous[rows] & ~is_stream_end & is_moving
    if is_leaked.any() and _is_one_trajectory(table.observations, is_end, rows[is_leaked]):
        return np.zeros_like(is_leaked)
    # The last row of a stream has no following row. It is stored as the other ends of its kind are.
    is_terminal = table.terminal.values[rows] & ~table.timeout.values[rows]
    for is_this_kind in is_terminal, ~is_terminal:
        samples = is_leaked[is_this_kind & ~is_stream_end & is_moving]
        if samples.all() if samples.size else is_leaked.any():
            is_leaked |= is_this_kind & is_stream_end & is_flagged_end[rows]
    # `np.roll` puts the stream's first observation there.
    first_observations = table.observations[:: len(table) // table.stream_count]
    is_rolled = _compare_rows(last_observations[is_stream_end], first_observations)
    is_leaked[is_stream_end] |= is_rolled & is_moving[is_stream_end]
    return is_leaked


def _is_one_trajectory(observations: Array, is_end: Array, rows: Array) -> bool:
    """Return whether the observations show that no reset follows `rows`, as in a maze trajectory split at its goals."""
    largest_steps = _compute_largest_steps(observations, is_end)
    sample = observations[:: max(observations.size // CHUNK_SIZE, 1)]
    std = sample.reshape(len(sample), -1).std(axis=0)
    is_smooth = (largest_steps > 0) & (largest_steps < MAX_SMOOTH_STEP_RATIO * std)
    is_reset = _compute_steps(observations, rows) > MIN_RESET_STEP_RATIO * largest_steps
    return bool(is_smooth.any() and not is_reset[:, is_smooth].any())
