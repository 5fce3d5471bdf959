"""`evaluate`: scores a trained policy again, and records a video of it."""

import os
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sparsebench.errors import SparsebenchError, validate_integer
from sparsebench.execution.local import run_in_subprocess
from sparsebench.files import PathLike, atomic_write_path
from sparsebench.storage.saved_runs import SavedRun, find_saved_run
from sparsebench.studies.requests import MAX_EPISODES, MAX_SEED
from sparsebench.studies.task_references import resolve_saved_task
from sparsebench.tasks.base import Task
from sparsebench.tasks.policies import Policy
from sparsebench.tasks.rollout import SeedStream, evaluate_policy, make_episode_seeds, run_episodes
from sparsebench.training.policies import restore_policy

DEFAULT_EPISODES = 50  # for a checkpoint without a record
VIDEO_SIZE = 320  # pixels along each side
VIDEO_SUFFIXES = ".mp4", ".gif"
VIDEO_FPS = 25
DEFAULT_SIMULATOR_FPS = 10


@dataclass(frozen=True)
class Evaluation:
    method: str
    task: str
    seed: int
    score: float
    metric: str
    returns: list[float]
    successes: list[bool]


def evaluate(
    run: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    video: PathLike | None = None,
    method: PathLike | None = None,
    task: str | None = None,
) -> Evaluation:
    """Score the policy of a record or checkpoint, by default on the record's episodes.

    The arguments are those of `sparsebench evaluate`.
    """
    saved = find_saved_run(run)
    if video is not None and Path(video).suffix.lower() not in VIDEO_SUFFIXES:
        raise SparsebenchError(f"the video's name must end in {' or '.join(VIDEO_SUFFIXES)}; got {video}")
    if episodes is None:
        episodes = saved.record.episodes if saved.record else DEFAULT_EPISODES
    if seed is None:
        seed = saved.record.seed if saved.record else saved.metadata.seed or 0
    return run_in_subprocess(
        partial(
            _evaluate_saved_run,
            saved,
            episode_count=validate_integer("episodes", episodes, maximum=MAX_EPISODES),
            seed=validate_integer("the seed", seed, 0, MAX_SEED),
            task=resolve_saved_task(saved, task),
            method_file=method,
            video_path=Path(video) if video else None,
        )
    )


def _evaluate_saved_run(
    saved: SavedRun, *, task: Task, method_file: PathLike | None, episode_count: int, seed: int, video_path: Path | None
) -> Evaluation:
    policy = restore_policy(saved.checkpoint_path, task, method_file=method_file)
    stream = SeedStream.TUNE if saved.record and saved.record.config.tuning else SeedStream.SCORE
    episode_seeds = make_episode_seeds(stream, seed, episode_count)
    if video_path:
        _record_video(task, policy, episode_seeds[0], video_path)
    scores, returns, successes = evaluate_policy(task, policy, episode_seeds)
    return Evaluation(
        method=saved.metadata.method,
        task=task.name,
        seed=seed,
        score=float(np.mean(scores)),
        metric=task.metric,
        returns=returns,
        successes=successes,
    )


def _record_video(task: Task, policy: Policy, episode_seed: int, video_path: Path) -> None:
    """Write one episode at about the simulator's own speed."""
    import imageio.v2 as imageio

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a display
    simulator, render = task.create_renderer(VIDEO_SIZE)
    (episode,) = run_episodes(task, policy, [episode_seed])
    simulator_fps = getattr(getattr(simulator, "env", None), "metadata", {}).get("render_fps", DEFAULT_SIMULATOR_FPS)
    stride = max(round(simulator_fps / VIDEO_FPS), 1)
    simulator.reset(episode_seed)
    frames = [render()]
    for step, action in enumerate(episode.actions, start=1):
        simulator.step(action)
        if step % stride == 0 or step == len(episode):
            frames.append(render())
    if video_path.suffix.lower() == ".mp4":
        options = {"fps": simulator_fps / stride, "macro_block_size": 2}
    else:
        options = {"duration": 1000 * stride / simulator_fps, "loop": 0}
    # JAX warns of any fork, even the one that only starts ffmpeg.
    with (
        atomic_write_path(video_path) as partial_path,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        imageio.mimwrite(partial_path, frames, **options)
