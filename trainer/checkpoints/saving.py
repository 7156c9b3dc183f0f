"""Writes checkpoints on a thread, so that training goes on meanwhile.

Training waits only while its state is copied to the host's memory. The ranks' threads then report
through the job's key-value store, not through collectives, which belong to the main thread. The
first rank's thread gives the checkpoint its name once every file is on disk.
"""

import dataclasses
import json
import shutil
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ofax.common.console import log
from ofax.common.files import open_for_writing, partial_folder, publish_folder, sync, write_json
from ofax.errors import OfaxError
from ofax.models.store import save_weightless
from ofax.models.tensors import write_tensors
from trainer.checkpoints import files as checkpoint
from trainer.checkpoints.frozen import frozen_tensors
from trainer.engine import Engine

_GRACE_SECONDS = 60
"""How long a job that is failing still waits for the other ranks' share of a checkpoint."""


class Saver:
    def __init__(
        self, engine: Engine, root: Path, keep: int, resumed: checkpoint.Checkpoint | None = None
    ) -> None:
        self._newest = resumed and resumed.folder
        self._frozen = resumed.state.files[checkpoint.FROZEN] if resumed else None
        """On the first rank, the checksum that the shared frozen weights were written with."""
        self._frozen_is_damaged = False
        self._engine = engine
        self._ranks = engine.ranks
        self._root = root
        self._keep = keep
        self._thread = ThreadPoolExecutor(1)
        self._abandoned = threading.Event()
        self._writing: Future[None] | None = None

    def save(self, step: int, *, in_background: bool) -> None:
        """Every rank calls it. A host without room for a copy waits for the disk instead."""
        self.finish()
        ranks = self._ranks
        partial = partial_folder(self._root / f"step-{step}")
        ranks.on_first(lambda: checkpoint.clear_scraps(self._root))
        key = ranks.on_first(lambda: uuid.uuid4().hex)
        with self._naming_failures(step):
            files = self._deepspeed_files(partial)
            linked = self._write_model(partial)
        self._newest = self._root / f"step-{step}"
        size = sum(leaf.nbytes for leaf in tree_leaves(files) if isinstance(leaf, Tensor))
        room = psutil.virtual_memory().available > 2 * size * ranks.on_this_machine
        copied = in_background and room
        if copied:
            files = tree_map_only(Tensor, lambda t: t.detach().to("cpu", copy=True), files)
        scale = self._engine.loss_scale
        state = checkpoint.State(
            step=step,
            ranks=ranks.count,
            zero_stage=self._engine.stage,
            loss_scale=dataclasses.asdict(scale) if scale else None,
            files={},
        )
        self._writing = self._thread.submit(self._write, partial, files, state, key, linked)
        if not copied:
            self._writing.result()

    def check(self) -> None:
        """Raises what has gone wrong with this rank's writing, without waiting."""
        if self._writing and self._writing.done():
            self._writing.result()

    def finish(self) -> None:
        """Every rank calls it, and waits until the last checkpoint has its name."""
        if self._writing:
            self._writing.result()
            self._writing = None
            if any(self._ranks.gather(self._frozen_is_damaged)):
                self._mend_frozen()

    def _mend_frozen(self) -> None:
        self._write_frozen(self._root / checkpoint.MENDING)
        if self._frozen and self._ranks.first:
            self._frozen = checkpoint.replace_frozen(self._root, self._frozen)
            self._frozen_is_damaged = False
            checkpoint.clear_scraps(self._root)
            log.warning(f"The frozen weights in {self._root} were damaged, and are written anew.")

    def close(self) -> None:
        """A failure in a later step must not cost the checkpoint that is being written."""
        if self._writing:
            wait([self._writing], _GRACE_SECONDS)
        self._abandoned.set()
        self._thread.shutdown()

    def _deepspeed_files(self, partial: Path) -> dict[str, Any]:
        """What DeepSpeed would write on this rank, by the files' names."""
        deepspeed = self._engine.deepspeed
        files = {}

        def collect(state_dict: Any, path: str) -> None:
            files[Path(path).name] = state_dict

        deepspeed.checkpoint_engine.save = collect
        try:
            deepspeed.save_checkpoint(
                self._root, partial.name, save_latest=False, exclude_frozen_parameters=True
            )
        finally:
            del deepspeed.checkpoint_engine.save
        return files

    def _write_model(self, partial: Path) -> bool:
        """What DeepSpeed leaves out. With it, a resume needs nothing of the start model.

        Says whether the frozen weights are a link to the last checkpoint's.
        """
        if self._ranks.first:
            save_weightless(self._engine.model, partial / checkpoint.SETUP)
        linked = self._ranks.on_first(lambda: self._link_frozen(partial))
        if not linked:
            self._write_frozen(partial)
        return linked

    def _write_frozen(self, folder: Path) -> None:
        engine = self._engine
        count = len(engine.model.untrained())
        engine.write_on_first(
            lambda tensors: write_tensors(folder / checkpoint.FROZEN, tensors, count, {}),
            frozen_tensors(engine.model, engine.gather),
        )

    def _link_frozen(self, partial: Path) -> bool:
        """Where most of a model is frozen, checkpoints share one copy of that, by hard links."""
        engine = self._engine
        if (
            not self._newest
            or engine.statistics
            or 2 * engine.trained_parameters > engine.parameters
        ):
            return False
        try:
            (partial / checkpoint.FROZEN).hardlink_to(self._newest / checkpoint.FROZEN)
        except OSError:  # Not every file system has them.
            return False
        return True

    def _write(
        self, partial: Path, files: dict[str, Any], state: checkpoint.State, key: str, linked: bool
    ) -> None:
        ranks = self._ranks
        names = list(files)
        with self._naming_failures(state.step):
            for name in names:
                with open_for_writing(partial / name) as file:
                    torch.save(files.pop(name), file)
                sync(partial / name)  # Only the machine that wrote a file can flush it.
            if ranks.first:
                setup = (
                    path.relative_to(partial) for path in partial.glob(f"{checkpoint.SETUP}/**/*")
                )
                names += [checkpoint.FROZEN, *map(str, setup)]
            checksums = checkpoint.measure(partial, names)
            if ranks.first and linked and self._frozen:  # Damage must not get a fresh checksum.
                self._frozen_is_damaged = checksums[checkpoint.FROZEN] != self._frozen
                checksums[checkpoint.FROZEN] = self._frozen
            self._frozen = checksums.get(checkpoint.FROZEN)
            ranks.store.set(f"{key}/{ranks.rank}", json.dumps(checksums))
            if not ranks.first:
                return
            keys = [f"{key}/{rank}" for rank in range(ranks.count)]
            while not ranks.store.check(keys):
                if self._abandoned.wait(0.05):
                    return
            reports = (json.loads(ranks.store.get(each)) for each in keys)
            self._publish(
                partial, state.replace(files={n: v for r in reports for n, v in r.items()})
            )

    def _publish(self, partial: Path, state: checkpoint.State) -> None:
        if not all((partial / name).is_file() for name in state.files):
            raise OfaxError(
                f"Not every rank's files reached {self._root}. Put --out on storage that all "
                "machines share."
            )
        write_json(partial / checkpoint.STATE, state.model_dump())
        publish_folder(self._root / f"step-{state.step}")
        for script in self._root.glob("zero_to_*.py"):  # DeepSpeed's; they lose frozen weights.
            script.unlink()
        for old in checkpoint.newest_first(self._root)[self._keep :]:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))  # Never half a step-N.

    @contextmanager
    def _naming_failures(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError) and "inline_container" not in str(error):
                raise  # torch.save reports a failed write as a RuntimeError from that file.
            free = shutil.disk_usage(self._root).free if self._root.exists() else 0
            shutil.rmtree(partial_folder(self._root / f"step-{step}"), ignore_errors=True)
            raise OfaxError(
                f"Cannot write the checkpoint of step {step} in {self._root}: {cause or error}. "
                f"{free / 2**30:.1f} GiB were free. Earlier checkpoints are intact: make room, "
                "and run the same command to resume."
            ) from None
