"""Episodes in an environment: what each turn asks of the sampler, and what the environment answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

from trl_ext.collect.batch import Completion, rollout_of
from trl_ext.collect.chat_template import ChatTemplate
from trl_ext.collect.env_pool import EnvPool
from trl_ext.collect.episode import Episode, Turn
from trl_ext.collect.episode_config import LONGEST_OBSERVATION, LoopConfig
from trl_ext.collect.failures import EpisodeEnd, FailureLimit
from trl_ext.collect.replies import ReplyParser
from trl_ext.collect.turn_format import TurnFormat
from trl_ext.envs.protocol import Step
from trl_ext.envs.seeding import stream
from trl_ext.plugin import History
from trl_ext.processes import ALONE, Processes
from trl_ext.reporting import Reporter
from trl_ext.samplers.protocol import Request, Sample, Stops

type Insert = Callable[[Sequence[History]], Sequence[str | None]]


@dataclass(frozen=True)
class MultiTurn:
    template: ChatTemplate
    parser: ReplyParser
    pool: EnvPool
    config: LoopConfig
    max_completion_length: int | None
    context_length: int | None
    failures: FailureLimit
    reporter: Reporter
    processes: Processes = ALONE
    insert: Insert | None = None

    def __post_init__(self) -> None:
        self.chat  # noqa: B018  # refuses a template that cannot frame an episode, before any is played

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return self.template.stop_ids(is_chat=True)

    @cached_property
    def chat(self) -> TurnFormat:
        return TurnFormat(self.template.tokenizer, self.template.render, self.stop_ids)

    def begin(self, episodes: Sequence[Episode]) -> None:
        for episode, (text, info) in self.pool.reset(episodes).items():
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
        for episode in episodes:
            episode.row["prompt"] = episode.opening or [{"role": "user", "content": ""}]
            if not episode.tokens:  # it failed, and its row still needs a prompt
                episode.tokens, episode.prompt_length = [self.stop_ids[0]], 1

    def request(self, episode: Episode) -> Request:
        most = min(self._room(episode), self.config.max_turn_length or math.inf)
        return Request(episode.tokens, int(most), self._stops(episode), is_last=False)

    def advance(self, samples: Mapping[Episode, Sample]) -> None:
        for episode, sample in samples.items():
            reply = self.parser.channels_as_tags(episode.tokens, sample.token_ids)
            episode.add_turn(sample, self.chat.reply_text(sample.token_ids) if reply is None else reply)
        for episode, step in self.pool.step({episode: episode.turns[-1].reply for episode in samples}).items():
            self._observe(episode, step)
        running = [episode for episode in samples if not episode.is_over]
        texts = self.insert([_history(episode) for episode in running]) if self.insert else [None] * len(running)
        for episode, text in zip(running, texts, strict=True):
            self._open_turn(episode, text)

    def close(self) -> None:
        self.pool.close()

    def completions(self, episodes: Sequence[Episode]) -> list[Completion]:
        # Every process sees every failure, so that they all stop together.
        outcomes = self.processes.gather([EpisodeEnd(e.seed, e.failure, e.stops_run) for e in episodes])
        for kind, warning in self.failures.see(outcomes):
            self.reporter.warn(warning, key=kind)
        return list(map(self._completion, episodes))

    def _completion(self, episode: Episode) -> Completion:
        self._end_with_stop_token(episode)
        inserted = episode.inserted_mask
        arrays = {"turn_rewards": episode.per_token(_reward_on_last_token)}
        if self.insert:
            arrays["inserted_mask"] = inserted
        row = episode.row | {"episode_return": episode.reward, "episode_info": episode.info}
        thinking = self.parser.still_thinking(episode.tokens[: episode.prompt_length], episode.completion_ids)
        return Completion(
            row,
            episode.messages,
            list(compress(episode.completion_ids, (~inserted).tolist())) if self.insert else episode.completion_ids,
            rollout_of(episode, keeps_entropies=bool(self.insert), **arrays),
            is_cut=episode.tokens[-1] not in self.stop_ids,
            still_thinking=thinking,
            episode=episode,
        )

    def _stops(self, episode: Episode) -> Stops:
        return self.template.stops(self.stop_ids, episode.stops)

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

    def _end_with_stop_token(self, episode: Episode) -> None:
        """A row that ends on no stop token counts as cut off. The token added here is never trained."""
        if episode.failure:
            episode.tokens[episode.prompt_length :] = self.stop_ids[:1]
        elif episode.tokens[-1] not in self.stop_ids and self._stops(episode).end(episode.turns[-1].sample.token_ids):
            episode.tokens.append(self.stop_ids[0])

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


def _reward_on_last_token(turn: Turn) -> list[float]:
    return [0.0] * (len(turn.sample.token_ids) - 1) + [turn.reward]
