"""Self-critical training: draw outputs for each prompt, and move towards the better ones.

    loss = -mean over outputs of  advantage x log p(output)
           + likelihood weight x mean over prompts of the taught reply's cross-entropy

An output's advantage is its reward less the mean of the prompt's other outputs, which leaves the
gradient unbiased. So does dividing by a constant, and not by a length or a spread (Dr. GRPO).
"""

import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import Step
from ofax.common.console import log
from ofax.common.hardware import autocast
from ofax.errors import OfaxError
from ofax.measures import label_of
from ofax.models.answering import parse_output
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.batching import USUAL_WIDTH, Batching
from ofax.models.decoding import Output, Search
from ofax.records import Prompt
from trainer.distributed.ranks import Ranks
from trainer.objectives.base import Objective, StepRefused, Tallies, WholeModel
from trainer.objectives.reward.rewards import Reward, open_rewards
from trainer.objectives.reward.settings import RewardSettings
from trainer.settings.config import TrainConfig

_SHOWN = 4


def advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """[prompts, samples]. Exactly zero where a prompt's rewards are all equal."""
    centred = rewards - rewards[:, :1]
    return centred - (centred.sum(1, keepdims=True) - centred) / (rewards.shape[1] - 1)


class SelfCritical(Objective):
    def __init__(self, model: Backbone, config: TrainConfig, settings: RewardSettings) -> None:
        super().__init__(model, config)
        self.samples = settings.samples
        self.likelihood_weight = settings.likelihood_weight
        self._settings = settings
        self._weights = settings.weights()
        self._rewards: dict[str, Reward] = {}
        self._tallies: Tallies = {}
        self._shown: list[dict[str, Any]] = []
        self._has_taught = False
        self._batching: Batching | None = None

    def start(self, train: Mapping[str, ShardDataset], ranks: Ranks) -> None:
        self._rewards = open_rewards(self._settings, self.config, train, ranks)

    def prepare(self, step: Step, ranks: Ranks, whole_model: WholeModel) -> list[Batch]:
        with (
            whole_model() as model,
            model.inference(),
            autocast(self.config.precision, ranks.device),
        ):
            drawn = self._draw(model, step, ranks.device)
        self._tallies = defaultdict(list)
        self._shown = []
        problem = None
        try:
            rewards = list(map(self._judge, step.batches, drawn))
        except OfaxError as error:
            problem = str(error)
        if problem := next(filter(None, ranks.gather(problem)), None):
            raise StepRefused(problem)
        if not self._has_taught:
            self._has_taught = not all(ranks.gather(all(self._tallies["flat_groups",])))
            if not self._has_taught:
                log.warning(
                    f"The rewards taught nothing in step {step.number}: each prompt's replies "
                    "all earned the same. Check the reward, or raise --samples."
                )
        return list(map(self.weighted, step.batches, drawn, rewards))

    def largest(self, batch: Batch) -> Batch:
        """Every sample runs to the limit on its length, and earns another reward."""
        endless = Output(ids=batch.targets[:1].tolist() * self.model.traits.max_new_tokens)
        rewards = np.tile(np.eye(self.samples)[0], (len(batch.rows), 1))
        return self.weighted(batch, [endless] * rewards.size, rewards)

    def _draw(self, model: Backbone, step: Step, device: torch.device) -> list[list[Output]]:
        """Each micro-batch's outputs. Decoding is bound by launches, so all are drawn together, in
        as few batches as fit.
        """

        def draw(batch: Batch) -> list[list[Output]]:
            """An output's seed follows from its place in the step, whichever rank has that."""
            places = (step.places[row] for row in batch.rows)
            keys = itertools.product([self.config.seed], [step.number], places, range(self.samples))
            seeds = [
                int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) for key in keys
            ]
            outputs = model.generate(batch, Search(model.traits.max_new_tokens, seeds=seeds))
            return [outputs[at : at + self.samples] for at in range(0, len(outputs), self.samples)]

        self._batching = self._batching or Batching(model, device)
        rows = [row for batch in step.batches for row in batch.as_rows()]
        size = max(self._batching.default_size * USUAL_WIDTH // self.samples, 1)
        of_rows = self._batching.map_rows(draw, rows, size)
        return [[one for row in batch.rows for one in of_rows[row]] for batch in step.batches]

    def _judge(self, batch: Batch, outputs: Sequence[Output]) -> NDArray[np.float64]:
        """[prompts, samples]: the weighted sum of the rewards."""
        prompts = (prompt for prompt in batch.prompts for _ in range(self.samples))
        said = [
            (prompt.example, parse_output(self.model, prompt, output))
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        totals = np.zeros(len(said))
        tallies = self._tallies
        for name, weight in self._weights.items():
            values = self._rewards[name](said)
            totals += [weight * (value or 0.0) for value in values]
            tallies["rewards", label_of(name)] += (v for v in values if v is not None)
        groups = totals.reshape(-1, self.samples)
        tallies["reward",] += totals.tolist()
        tallies["output_tokens",] += (len(output.ids) for output in outputs)
        tallies["flat_groups",] += (np.ptp(groups, axis=1) == 0).tolist()
        self._shown = self._shown or [
            {"task": example.task, "id": example.id, "text": prediction.text, "reward": total}
            for (example, prediction), total in zip(said[:_SHOWN], totals.tolist(), strict=False)
        ]
        return groups

    def weighted(
        self, batch: Batch, outputs: Sequence[Output], rewards: NDArray[np.float64]
    ) -> Batch:
        """The batch whose targets are each prompt's outputs, and then its taught reply."""
        remaining = iter(outputs)
        replies = []
        weights = []
        taught = batch.targets.split(list(batch.lengths))
        counts = torch.ones_like(batch.targets) if batch.weights is None else batch.weights
        learnt = (counts > 0).split(list(batch.lengths))
        rows = zip(batch.prompts, taught, learnt, advantages(rewards), strict=True)
        for prompt, target, are_learnt, own in rows:
            for advantage, output in zip(own.tolist(), remaining, strict=False):
                replies.append(output.ids if advantage else output.ids[:1])
                weights += [(advantage, 0.0)] * len(replies[-1])
            replies.append(self._taught(prompt, target.tolist()))
            teaches = len(replies[-1]) > 1 or self.model.traits.reply_format.answer_leads
            share = self.likelihood_weight * self.samples if teaches else 0.0
            weights += (
                (share * is_learnt, self.config.label_smoothing)
                for is_learnt in are_learnt[: len(replies[-1])].tolist()
            )
        return dataclasses.replace(
            batch,
            inputs={**batch.inputs, "replies": replies, "weights": torch.tensor(weights)},
            targets=torch.tensor([token for reply in replies for token in reply]),
        )

    def _taught(self, prompt: Prompt, target: list[int]) -> list[int]:
        """A row that merely lacks an explanation must not teach the model to give none."""
        lacking = self.config.explanations and prompt.target and not prompt.target.explanation
        if lacking and not self.model.traits.reply_format.answer_leads:
            return target[:1]  # `weighted` gives it no weight.
        return target[:-1] if lacking and target[1:] else target

    def losses(self, batch: Batch) -> Tensor:
        log_probs = self.model.reply_logits(batch, batch.inputs["replies"]).float().log_softmax(1)
        weights, smoothing = batch.inputs["weights"].T
        chosen = log_probs.gather(1, batch.targets[:, None])[:, 0]
        return -weights * chosen.lerp(log_probs.mean(1), smoothing)

    def count(self, batch: Batch) -> int:
        return len(batch.rows) * self.samples

    def tally(self, batches: Sequence[Batch], losses: Sequence[float]) -> Tallies:
        share = self.likelihood_weight * self.samples
        if not share:
            return self._tallies
        remaining = iter(losses)
        for batch in batches:
            for place, reply in enumerate(batch.inputs["replies"]):
                own = [next(remaining) / share for _ in reply]
                row, turn = divmod(place, self.samples + 1)
                if turn == self.samples:  # The target reply follows the samples.
                    self._tallies["task_loss", batch.prompts[row].example.task] += own
        return self._tallies

    def progress(self, loss: float) -> str:
        return f"reward {np.mean(self._tallies['reward',]):.3f}"

    def notes(self) -> dict[str, Any]:
        return {"samples": self._shown}
