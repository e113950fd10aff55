"""The hook that saves a checkpoint from time to time."""

from dataclasses import dataclass

from rampup.engine.training.checkpoint_files import CheckpointWriter
from rampup.engine.training.loop import Stretch, Training
from rampup.engine.training.resume import checkpoint_of
from rampup.faults.heartbeat import SAVING


@dataclass(frozen=True)
class Checkpointer:
    writer: CheckpointWriter

    def when_due(self, training: Training, stretch: Stretch) -> None:
        """Saves once `checkpoint_seconds` have passed, unless the last checkpoint is still being written."""
        run, progress = training.run, training.progress
        is_writing = self.writer.busy  # Asked at every sync, so that a failed write ends the run at once.
        if progress.seconds - progress.saved_at > run.recipe.checkpoint_seconds and not any(run.gather(is_writing)):
            self.save(training)
            training.sync()
            progress.saved_at = progress.seconds

    def save(self, training: Training) -> None:
        run, backend, progress = training.run, training.backend, training.progress
        progress.saved_at = progress.seconds
        run.heartbeat.mark(SAVING, excused=True)
        self.writer.wait()  # Or two copies would be held at once.
        tree = backend.state.on_host(checkpoint_of(run, backend, progress))
        if run.world.rank == 0:
            self.writer.start(progress.steps, tree)
