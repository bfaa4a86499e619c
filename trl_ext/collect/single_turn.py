"""Problems that take one reply: episodes of one turn, with no environment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from trl_ext.collect.batch import Completion, rollout_of
from trl_ext.collect.chat_template import ChatTemplate
from trl_ext.collect.episode import Episode
from trl_ext.collect.replies import ReplyParser
from trl_ext.data.checks import check_prompt_length, check_text_only
from trl_ext.reporting import Reporter
from trl_ext.samplers.protocol import Request, Sample, Stops


@dataclass(frozen=True)
class SingleTurn:
    template: ChatTemplate
    parser: ReplyParser
    stops: Stops
    max_completion_length: int | None
    context_length: int | None
    reporter: Reporter

    def begin(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:  # a streamed dataset cannot be checked whole in advance
            check_text_only(episode.row, "A row")
        for prompt, same in groupby(episodes, key=lambda episode: episode.row["prompt"]):
            ids = self.template.encode(prompt)
            check_prompt_length(ids, "A row", self.context_length)
            if len(ids) + (self.max_completion_length or 0) > (self.context_length or math.inf):
                self.reporter.warn(
                    f"Some completions will stop at the model's context of {self.context_length} tokens, short of "
                    "`max_completion_length`."
                )
            for episode in same:
                episode.tokens, episode.prompt_length = list(ids), len(ids)

    def request(self, episode: Episode) -> Request:
        room = (self.context_length or math.inf) - episode.prompt_length
        return Request(episode.tokens, int(min(self.max_completion_length or math.inf, room)), self.stops)

    def advance(self, samples: Mapping[Episode, Sample]) -> None:
        for episode, sample in samples.items():
            episode.add_turn(sample)
            episode.is_over = True

    def close(self) -> None:
        pass

    def completions(self, episodes: Sequence[Episode]) -> list[Completion]:
        prompts = [episode.tokens[: episode.prompt_length] for episode in episodes]
        samples = [episode.turns[0].sample.token_ids for episode in episodes]
        replies = self.parser.replies(prompts, samples, is_chat=not isinstance(episodes[0].row["prompt"], str))
        pad = self.template.tokenizer.pad_token_id  # which TRL also takes for an ending
        return [
            Completion(
                episode.row,
                reply,
                ids,
                rollout_of(episode),
                is_cut=ids[-1] != pad and not self.stops.end(ids),
                still_thinking=self.parser.still_thinking(prompt, ids),
                episode=episode,
            )
            for episode, prompt, ids, reply in zip(episodes, prompts, samples, replies, strict=True)
        ]
