"""The episode loop: one batched call to the model a turn, and the environments' steps between."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from trl_ext.engine.decoder import Request, Sample
from trl_ext.envs.protocol import Step
from trl_ext.envs.seeding import stream
from trl_ext.episodes.chat import ChatFormat
from trl_ext.episodes.config import LONGEST_OBSERVATION, LoopConfig
from trl_ext.episodes.episode import Episode, Turn
from trl_ext.episodes.hosting import Hosts
from trl_ext.plugin import History

type Speak = Callable[[Mapping[int, Request]], Mapping[int, Sample] | None]
"""Answers a turn's requests. `None` says that no process has any left."""
type Insert = Callable[[Sequence[History]], Sequence[str | None]]


@dataclass(frozen=True)
class EpisodeLoop:
    chat: ChatFormat
    config: LoopConfig
    stop_token_ids: Sequence[int]
    """The one that closes a turn comes first."""
    max_completion_length: int | None
    context_length: int | None

    def begin(self, episodes: Sequence[Episode], hosts: Hosts) -> None:
        for episode, (text, info) in hosts.reset(episodes).items():
            episode.name = str(info["name"]) if "name" in info else None
            episode.first_info, episode.is_inline = info, bool(info.get("inline"))
            episode.stops, episode.prefill = tuple(info.get("stop", ())), info.get("prefill", "")
            episode.opening, episode.tokens = self.chat.opening(
                episode.options.get("prompt"), info.get("system"), self._within_limit(episode, text), episode.prefill
            )
            episode.prompt_length = len(episode.tokens)
            if self._room(episode) < 1:
                episode.is_over = episode.overflowed = True
                episode.failure = (
                    f"The first observation makes a prompt of {episode.prompt_length} tokens, which leaves no room for "
                    f"a reply in the context of {self.context_length}."
                )

    def play(self, episodes: Sequence[Episode], hosts: Hosts, speak: Speak, insert: Insert | None = None) -> None:
        while (samples := speak({i: self._request(e) for i, e in enumerate(episodes) if not e.is_over})) is not None:
            replies = {}
            for index, sample in samples.items():
                episode = episodes[index]
                replies[episode] = self.chat.reply_text(sample.token_ids)
                episode.turns.append(Turn(len(episode.tokens), sample, episode.prefill, replies[episode]))
                episode.tokens += sample.token_ids
            for episode, step in hosts.step(replies).items():
                self._observe(episode, step)
            running = [episode for episode in replies if not episode.is_over]
            texts = insert([_history(episode) for episode in running]) if insert else [None] * len(running)
            for episode, text in zip(running, texts, strict=True):
                self._open_turn(episode, text)
        for episode in episodes:
            self._close(episode)

    def _request(self, episode: Episode) -> Request:
        most = min(self._room(episode), self.config.max_turn_length or math.inf)
        return Request(episode.tokens, int(most), partial(self._ends_reply, episode.stops), episode.stops)

    def _ends_reply(self, stops: Sequence[str], ids: list[int]) -> bool:
        if ids[-1] in self.stop_token_ids or not stops:
            return ids[-1] in self.stop_token_ids
        return self.chat.spells_any(ids[-max(len(stop.encode()) for stop in stops) - 1 :], stops)

    def _observe(self, episode: Episode, step: Step) -> None:
        turn = episode.turns[-1]
        text, turn.reward, terminated, truncated, turn.info = step
        episode.is_over = terminated or truncated
        if not episode.is_over and len(episode.turns) == self.config.max_turns:
            _end_unfinished(episode)
        turn.observation = self._within_limit(episode, text)

    def _open_turn(self, episode: Episode, insertion: str | None) -> None:
        """An insertion that leaves no room for a reply is skipped whole."""
        turn, room = episode.turns[-1], self._room(episode)
        prefill = turn.info.get("prefill", "")
        frame = partial(self.chat.next_turn, episode.tokens[-1], turn.observation, is_inline=episode.is_inline)
        following = frame(prefill)
        if insertion:
            before, inside = frame(""), self.chat.plain(insertion)
            if len(longer := before + inside + self.chat.prefill_alone(prefill, episode.is_inline)) < room:
                start = len(episode.tokens) + len(before)
                following, turn.insertion, turn.inserted = longer, insertion, range(start, start + len(inside))
        if len(following) >= room:
            episode.overflowed = True
            _end_unfinished(episode)
            return
        episode.tokens += following
        episode.prefill, episode.stops = prefill, tuple(turn.info.get("stop", episode.stops))

    def _close(self, episode: Episode) -> None:
        """TRL takes a row that ends on no stop token for a cut one. The token added here is never trained."""
        if episode.failure:
            episode.tokens = [*(episode.tokens[: episode.prompt_length] or self.stop_token_ids[:1])]
            episode.prompt_length = len(episode.tokens)
        elif episode.tokens[-1] in self.stop_token_ids or not self._ends_reply(
            episode.stops, episode.turns[-1].sample.token_ids
        ):
            return
        episode.tokens.append(self.stop_token_ids[0])

    def _room(self, episode: Episode) -> float:
        most = episode.prompt_length + (self.max_completion_length or math.inf)
        return min(most, self.context_length or math.inf) - len(episode.tokens)

    def _within_limit(self, episode: Episode, observation: str) -> str:
        default = min(LONGEST_OBSERVATION, (self.context_length or 2 * LONGEST_OBSERVATION) // 2)
        text = observation.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
        shortened = self.chat.shortened(text, self.config.max_observation_length or default)
        episode.was_cut |= shortened != text and not episode.is_over
        return shortened


def _end_unfinished(episode: Episode) -> None:
    episode.is_over = True
    episode.turns[-1].reward += float(episode.turns[-1].info.get("unfinished_reward", 0))


def _history(episode: Episode) -> History:
    rng = stream(f"insertion {len(episode.turns)}", episode.options["noise_seed"])
    return History(episode.question, tuple(episode.steps), episode.member, rng)
