"""Every hyperparameter, as a typed field. A flag, a TOML file or a keyword of `train` sets any of them."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dialogym.errors import DialogymError
from dialogym.plugins import refuse_secrets
from dialogym.trust import names_a_key, texts_in, vet

_MOST_EPISODES, _MOST_TOML_BYTES = 2**16, 2**20
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){100}""")
_OF_A_RUN = ("run.json", "learn.json", "comparison.json", "metrics.jsonl")
_Precision = Literal["auto", "fp32", "bf16"]


def setting(default: Any, description: str, **bounds: Any) -> Any:
    """A field. Its description is its line in `--help` and in the manual."""
    return Field(default=default, description=description, **bounds)


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("python knows no such encoding") from None
    return codecs.lookup(name).name


def device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise DialogymError(
            "Dialogym runs on the CPU and on NVIDIA GPUs. As the device, choose auto, cpu, cuda or cuda:N."
        )
    return name


def fastest_precision(device: str) -> str:
    """By the hardware's features and never by timing, so that a seed repeats a run."""
    import torch  # --help does without it

    if device != "cpu" and torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    has = torch.cpu.get_capabilities()
    # Without AMX, Intel's bf16 instructions do no more in a cycle than its fp32 ones.
    is_fast = has.get("amx_bf16") or (has.get("avx512_bf16") and "Intel" not in has.get("cpu_name", ""))
    return "bf16" if is_fast and torch.backends.cpu.get_cpu_capability() == "AVX512" else "fp32"


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Clipping(_Group):
    clip_norm: float = setting(5.0, "greatest gradient norm, in every stage", gt=0)


class CommonSettings(_Group):
    """The run

    What every training run has. A command's settings are a subclass of this and of the groups that it reads.
    """

    size: Literal["smoke", "small", "paper"] = setting("small", "model sizes and budgets")
    continue_from: str = setting("", "start from the trained agents of this run folder")
    seed: int = setting(0, "seed of every random choice but the corpus split", ge=0, lt=2**32)
    device: Annotated[str, AfterValidator(device_name)] = setting("auto", "auto, cpu, cuda or cuda:N")
    precision: _Precision = setting(
        "auto", "of the arithmetic; auto is the fastest here for pretrained transformers, and fp32 for other networks"
    )
    frozen_precision: _Precision = setting(
        "auto", "of pretrained partners, judges, classifiers and critics; it follows --precision unless it is given"
    )
    tensorboard: bool = setting(False, "also write TensorBoard logs into the run's folder")
    wandb: bool = setting(False, "also log the figures to Weights & Biases")
    checkpoint_seconds: float = setting(60.0, "time between checkpoints within a training stage", ge=0)

    own_defaults: ClassVar[Mapping[str, Any]] = {}
    """Where a command's defaults differ from those of the fields, which are the cascade's."""

    @model_validator(mode="before")
    @classmethod
    def _with_own_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**cls.own_defaults, **values}

    @property
    def trains_transformer(self) -> bool:
        return False

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any]) -> Any:
        """The defaults, then what `_presets` makes of the choices, then each of `layers` in turn.

        A precision of `auto` becomes what it means on this machine, so that a run stores that.
        """
        chosen: dict[str, Any] = {}
        for layer in layers:
            chosen |= ({"frozen_precision": layer["precision"]} if "precision" in layer else {}) | dict(layer)
        settings = cls._validate(cls._presets(cls._validate(chosen)) | chosen)
        is_fast = {"precision": settings.trains_transformer, "frozen_precision": True}
        left = (name for name in is_fast if getattr(settings, name) == "auto")
        return settings.model_copy(
            update={name: fastest_precision(settings.device) if is_fast[name] else "fp32" for name in left}
        )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """What a command runs with if nothing is chosen."""
        return cls(**cls._presets(cls())).model_dump()

    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        """The defaults that the `chosen` settings imply."""
        return {}

    @classmethod
    def _validate(cls, values: dict[str, Any]) -> Any:
        for name, field in cls.model_fields.items():
            value = values.get(name)
            if field.annotation == list[str] and value is not None:
                values[name] = [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
            elif isinstance(value, Path):
                values[name] = str(value)
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, list(cls.model_fields), n=1)
                hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
                raise DialogymError(f"There is no setting called {name}. {hint}") from None
            reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
            raise DialogymError(
                f"{name} cannot be {problem['input']!r:.200}. {reason[0].upper()}{reason[1:]}."
            ) from None

    def of(self, *groups: type[BaseModel]) -> dict[str, Any]:
        """The values of some groups' fields."""
        return {name: getattr(self, name) for group in groups for name in group.model_fields}


class StepSettings(_Clipping):
    """Reinforcement learning"""

    algorithm: str = setting(
        "reinforce", "rloo, grpo, ppo or file.py:name; cascade also has reinforce, and sb3 has only ppo and a2c"
    )
    steps: int = setting(75, "batches of episodes to play and learn from", ge=0, le=10**8)
    batch: int = setting(64, "prompts in a step", ge=1, le=16384)
    samples: int = setting(4, "episodes for each prompt", ge=1, le=1024)
    epochs: int = setting(1, "passes of a clipped algorithm over a step's episodes", ge=1, le=100)
    clip_range: float = setting(0.2, "how far later passes may move an action's probability", gt=0)
    guard: bool = setting(True, "hold some general faults of replies at the starting model's level")
    patience: int = setting(3, "stop after so many checks with no better model; 0 also keeps the last model", ge=0)

    @field_validator("samples")
    @classmethod
    def _few_enough_episodes(cls, samples: int, earlier: ValidationInfo) -> int:
        if samples * earlier.data.get("batch", 1) > _MOST_EPISODES:
            raise ValueError(f"a step has at most {_MOST_EPISODES:,} episodes, which is batch times samples")
        return samples


class HeldOutSettings(_Group):
    """Sampling, and the measurements on held-out prompts"""

    temperature: float = setting(0.7, "of the policy that writes, in sampling and scoring alike", gt=0)
    judge: str = setting(
        "", "the critic that gives a second opinion, and is not trained against: strong, lm or a folder"
    )
    test_queries: int = setting(600, "most held-out prompts behind the report", ge=1)
    check_every: int = setting(25, "steps between live checks on validation prompts", ge=1)
    check_queries: int = setting(256, "validation prompts behind a live check", ge=1)


class LoraSettings(_Group):
    lora_rank: int = setting(0, "of the LoRA weights that a causal model trains; 0 trains all weights", ge=0, le=1024)


class VerdictSettings(_Group):
    """The verdict"""

    expect: list[str] = setting(
        [], "a phrase, or a sign or habit by name, that you asked for: it is reported, and is no fault; may repeat"
    )
    sign: list[str] = setting([], "a sign of your own, as file.py:name; may repeat")
    edits: int = setting(
        1000, "most edited replies that the reward scores to explain a gain; with 0, regression explains it", ge=0
    )


class TrainingSettings(StepSettings, HeldOutSettings, VerdictSettings, CommonSettings):
    """What every command of reinforcement learning has."""


class RunSettings(CommonSettings):
    """The run"""

    recipe: Literal["guarded", "paper"] = setting(
        "guarded", "paper: the equations as printed; guarded: harder negatives, a baseline and anchors"
    )
    run: str = setting("", "take the corpus and the pretrained models from this run folder")
    from_scratch: bool = setting(False, "pretrain anew, and use no shipped weights")


class CorpusSettings(_Group):
    """The corpus"""

    data: list[str] = setting([], "a corpus file or folder; may repeat (default: the built-in corpus)")
    format: Literal[
        "auto", "tsv", "csv", "json", "jsonl", "parquet", "arrow", "dailydialog", "parlai", "cornell", "parallel",
        "quadruples",
    ] = setting("auto", "of the files; auto goes by their names and first lines")  # fmt: skip
    query_column: str = setting("", "the queries' column or key; a number from 1 where there is no header")
    response_column: str = setting("", "the responses' column or key")
    turns_column: str = setting(
        "", "the column or key that has a list of turns, or the text where a row is one message"
    )
    speaker_column: str = setting("", "the column that says who speaks, where a row is one message")
    conversation_column: str = setting("", "the column that names a row's conversation; several with commas; or none")
    label_column: str = setting("", "the column whose false or 0 marks a bad reply, which is left out; or none")
    delimiter: str = setting("", "between a table's cells (default: that of its header)", pattern=r'^([^"\r\n]?|\\t)$')
    encoding: Annotated[str, AfterValidator(_text_encoding)] = setting("utf-8", "of the files, such as gb18030")
    pairing: Literal["consecutive", "alternate"] = setting("consecutive", "alternate gives odd/even pairs")
    stop_words: str = setting("", "a file of stop words (default: the corpus's 30 commonest tokens)")
    min_length: int = setting(2, "fewest tokens in a query or response", ge=1)
    max_length: int = setting(24, "most tokens in a query or response", ge=1, le=512)
    min_words: int = setting(0, "fewest words, by spaces, in a turn; the RGRW paper has 4", ge=0)
    max_words: int = setting(0, "most such words, or 0 for no limit; the RGRW paper has 20", ge=0)
    vocabulary_size: int = setting(5120, "most words that the models know", ge=16)
    held_out_share: float = setting(0.05, "share of the pairs for validation, and again for test", gt=0, le=0.3)
    near_copy: float = setting(
        0.5, "similarity to a training pair above which a held-out pair is left out; 1 keeps them", ge=0.3, le=1
    )
    query_candidates: int = setting(
        20, "hits of a query's search among which to pick a response with its words; 1 takes the first", ge=1, le=1000
    )
    response_candidates: int = setting(30, "similar responses searched for quadruples", ge=1, le=1000)
    min_jaccard: float = setting(0.3, "least similarity of a quadruple's two responses", ge=0, le=1)
    max_jaccard: float = setting(0.7, "greatest similarity of a quadruple's two responses", ge=0, le=1)


class PretrainingSettings(_Group):
    """The models and their pretraining"""

    embedding_size: int = setting(128, "width of the word vectors", ge=2, le=4096)
    encoder_size: int = setting(64, "units in each direction of an encoder", ge=1, le=4096)
    decoder_size: int = setting(192, "units of the decoder", ge=1, le=4096)
    layers: int = setting(1, "layers of the generator's encoders and decoder", ge=1, le=64)
    dropout: float = setting(0.1, "dropout in pretraining", ge=0, lt=1)
    transformer_size: int = setting(128, "width of TS2S, the plain transformer", ge=2, le=4096, multiple_of=2)
    transformer_layers: int = setting(2, "layers of its encoder, and of its decoder", ge=1, le=64)
    transformer_heads: int = setting(4, "its attention heads", ge=1, le=64)
    masker_cell: Literal["gru", "lstm"] = setting("gru", "the masker's recurrent cell")
    word_marks: bool = setting(True, "tell the masker which retrieved words occur in either query")
    keep_weight: float = setting(1.4, "weight of a kept word in the masker's loss; above 1 favours F1", gt=0)
    pretraining_batch: int = setting(64, "examples in a pretraining step", ge=1, le=16384)
    pretraining_rate: float = setting(4e-3, "peak learning rate of pretraining", gt=0)
    masker_steps: int = setting(1200, "pretraining steps of the masker", ge=1)
    generator_steps: int = setting(3000, "pretraining steps of the generator", ge=1)
    matcher_steps: int = setting(800, "training steps of the matcher, for retrieval by meaning", ge=1)
    inverse_steps: int = setting(400, "training steps of the inverse model, for mmi and fluency", ge=1)
    quadruple_share: float = setting(0.5, "share of the generator's examples that are quadruples", ge=0, le=1)
    judge_steps: int = setting(300, "training steps of the second critic, which is never trained against", ge=1)


class LanguageModelSettings(LoraSettings):
    """Pretrained language models as generators"""

    generator: str = setting("lstm", "lstm, rgrw, or a Hugging Face causal model by its name or folder", min_length=1)
    tuning_steps: int = setting(400, "steps of a language model's tuning on the corpus", ge=1)
    tuning_batch: int = setting(32, "examples in a step of that tuning", ge=1, le=16384)
    tuning_rate: float = setting(2e-3, "its peak learning rate for new weights; pretrained ones get a twentieth", gt=0)
    rgrw_decoder: str = setting("distilbert/distilgpt2", "RGRW's GPT-2")
    cross_size: int = setting(256, "inner width of RGRW's cross-attentions", ge=1, le=4096)
    unfreeze: list[NonNegativeInt] = setting([], "blocks of RGRW's GPT-2 to train too, counted from 0 at the input")


class WeightSettings(_Group):
    """The response weight"""

    rgrw_encoder: str = setting("sentence-transformers/all-MiniLM-L6-v2", "the BERT of RGRW and the response weight")
    weight_size: int = setting(128, "width of the response weight's transformer", ge=2, le=4096, multiple_of=2)
    weight_layers: int = setting(1, "its layers", ge=1, le=64)
    weight_heads: int = setting(4, "its attention heads", ge=1, le=64)
    weight_steps: int = setting(4000, "its training steps", ge=1)
    weight_batch: int = setting(64, "pairs in a step", ge=1, le=16384)
    weight_rate: float = setting(2e-3, "its peak learning rate", gt=0)
    weight_dropout: float = setting(0.25, "dropout of its input", ge=0, lt=1)
    weight_negatives: int = setting(16, "sampled negatives for each pair", ge=1, le=4096)
    label_smoothing: float = setting(0.1, "of the bitext classifier", ge=0, lt=1)
    response_steps: int = setting(100, "steps of tuning its BERT on responses", ge=0)


class CriticSettings(_Group):
    """The critic's training"""

    critic_size: int = setting(64, "units in each direction of the LSTM critic", ge=1, le=4096)
    critic_steps: int = setting(700, "training steps of the critic", ge=1)
    critic_batch: int = setting(128, "pairs in a step of the critic", ge=2, le=16384)
    critic_rate: float = setting(4e-3, "peak learning rate of the critic", gt=0)
    critic_dropout: float = setting(0.2, "dropout of the LSTM critic", ge=0, lt=1)
    critic_samples: int = setting(16000, "training queries that the cascade answers for the critic", ge=1)
    hard_negatives: int = setting(1, "hard negatives for each pair, under the guarded recipe", ge=1, le=64)
    critic_network: Literal["sense", "lstm"] = setting(
        "sense", "the guarded recipe's critic; lstm judges only whether a response fits its query"
    )
    critic_rounds: int = setting(2, "rounds of the sense critic against agents that learn to fool it", ge=0, le=100)
    critic_teacher: str = setting("", "a critic that teaches it in those rounds: strong, or a folder")
    critic_words: str = setting(
        "", "a Hugging Face encoder that gives the sense critic its word vectors (default: fit them to the corpus)"
    )


class RewardSettings(_Group):
    """The reward"""

    reward: list[str] = setting(["critic"], "NAME[=WEIGHT]: a built-in, file.py:name or module:name; may repeat")
    critic: str = setting("", "the critic that `critic` and `match` use: strong, or a folder")
    response_weight: str = setting("", "a folder made by `keywords`, for the keyword reward and RGRW")
    bleu_order: int = setting(2, "longest n-gram of the bleu reward", ge=1, le=64)
    chrf_order: int = setting(6, "longest character n-gram of the chrf reward", ge=1, le=64)
    repetition_order: int = setting(2, "longest n-gram that the repetition penalty counts", ge=1, le=64)
    length_target: int = setting(24, "tokens at which the length reward is highest", ge=1)
    copy_source: Literal["both", "query", "retrieved"] = setting("both", "what the copy penalty compares with")


class EpisodeSettings(HeldOutSettings):
    """Episodes and their evaluation"""

    retrieval: Literal["query", "response"] = setting("query", "how a training episode's pair is retrieved")
    search: Literal["meaning", "words"] = setting(
        "meaning", "a query retrieves a response that suits it, or that of a query with its words"
    )
    drafts: int = setting(8, "retrieved pairs behind a decoded response; the best draft is kept", ge=1, le=100)
    draft_critic: float = setting(1.0, "weight of the run's own critic, beside likelihood, in that choice", ge=0)
    beam: int = setting(2, "beam width of decoded responses; 1 is greedy", ge=1, le=128)
    beam_repeats: bool = setting(False, "let a decoded response repeat a bigram or an uncommon word")

    @field_validator("test_queries", "check_queries")
    @classmethod
    def _two_to_mismatch(cls, queries: int) -> int:
        if queries < 2:
            raise ValueError("the cascade also scores each response under another query, and so needs 2 or more")
        return queries


class PromptSettings(_Group):
    """Your own queries"""

    prompts: str = setting("", "a text file with a prompt on each line, or a table of prompts")
    test_prompts: str = setting("", "the held-out ones (default: a quarter of the prompts)")


class ReinforceSettings(StepSettings):
    """Reinforcement learning"""

    baseline: str = setting(
        "leave-one-out", "none, moving-average, self-critical, leave-one-out, learned, or file.py:name"
    )
    baseline_decay: float = setting(0.9, "memory of the moving-average baseline", ge=0, lt=1)
    baseline_rate: float = setting(1e-2, "learning rate of the learned baseline", gt=0)
    masker_rate: float = setting(3e-3, "learning rate of the masker", ge=0)
    generator_rate: float = setting(
        7.5e-4, "learning rate of the generator; a language model's own weights get a twentieth", ge=0
    )
    masker_anchor: float = setting(0.05, "weight of the masker's KL from its pretrained self", ge=0)
    proxy_weight: float = setting(1.0, "weight of the masker's pretraining loss beside the reward, if anchored", ge=0)
    generator_anchor: float = setting(0.1, "weight of the generator's KL from its pretrained self", ge=0)
    survey: int = setting(4, "queries searched for a rare reward of yours, for each episode; 0 for none", ge=0, le=100)
    normalize: bool = setting(False, "scale each reward term by its running mean and deviation")
    refresh_every: int = setting(0, "train the critic on the policy's samples every so many steps", ge=0)
    refresh_rate: float = setting(0.1, "learning rate of that training, as a share of the usual one", gt=0)

    @field_validator("steps")
    @classmethod
    def _some_steps(cls, steps: int) -> int:
        if not steps:
            raise ValueError("give 1 or more. Only learn takes 0, to stop after --imitate")
        return steps


# A part that reads more than one group takes one of these, so that mypy holds it to what it reads.
# fmt: off
class EvaluationSettings(EpisodeSettings, RunSettings): ...
class TrainerSettings(ReinforceSettings, EvaluationSettings, TrainingSettings): ...
class WeightTrainingSettings(_Clipping, WeightSettings, RunSettings): ...
class PretrainerSettings(_Clipping, PretrainingSettings, CorpusSettings, RunSettings): ...
# fmt: on


class CriticTrainingSettings(_Clipping, CriticSettings, RunSettings):
    @property
    def has_sense_critic(self) -> bool:
        return self.recipe == "guarded" and self.critic_network == "sense"


class Settings(
    TrainerSettings,
    PromptSettings,
    RewardSettings,
    CriticTrainingSettings,
    WeightTrainingSettings,
    LanguageModelSettings,
    PretrainerSettings,
):
    """All the settings of a run."""

    @property
    def trains_transformer(self) -> bool:
        return self.generator != "lstm"

    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        agent = {} if chosen.generator == "lstm" else LANGUAGE_MODEL_SIZES[chosen.size]
        steps = _UNANCHORED_STEPS if chosen.recipe == "paper" else {}
        return {**steps, **SIZES[chosen.size], **agent, **RECIPES[chosen.recipe]}


SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "vocabulary_size": 1024, "embedding_size": 32, "encoder_size": 16, "decoder_size": 32,
        "masker_steps": 40, "generator_steps": 120, "inverse_steps": 20, "judge_steps": 20,
        "pretraining_rate": 1e-2, "critic_size": 16, "critic_steps": 40, "critic_batch": 64,
        "critic_samples": 512, "steps": 20, "batch": 16, "beam": 2, "test_queries": 200,
        "check_every": 10, "check_queries": 64, "checkpoint_seconds": 5.0, "tuning_steps": 4, "tuning_batch": 8,
        "cross_size": 64, "weight_size": 32, "weight_steps": 20, "weight_batch": 32,
        "response_steps": 2, "transformer_size": 32, "transformer_layers": 1, "matcher_steps": 20, "survey": 0,
        "drafts": 2, "critic_rounds": 1,
    },
    "small": {},
    "paper": {
        "vocabulary_size": 30000, "embedding_size": 300, "encoder_size": 500, "decoder_size": 500,
        "layers": 2, "dropout": 0.3, "pretraining_batch": 128, "pretraining_rate": 1e-3,
        "masker_steps": 20000, "generator_steps": 40000, "inverse_steps": 10000, "judge_steps": 10000,
        "critic_size": 500, "critic_steps": 20000, "critic_rate": 1e-3, "critic_dropout": 0.3,
        "critic_samples": 500000, "steps": 5000, "masker_rate": 1e-4, "generator_rate": 1e-4,
        "check_every": 250, "checkpoint_seconds": 600.0, "tuning_steps": 40000, "tuning_rate": 6.25e-5,
        "rgrw_encoder": "google-bert/bert-base-uncased", "rgrw_decoder": "openai-community/gpt2", "cross_size": 768,
        "weight_size": 512, "weight_layers": 6, "weight_heads": 8, "weight_steps": 13000, "weight_batch": 32,
        "weight_rate": 1e-4, "response_steps": 4000, "transformer_size": 512, "transformer_layers": 6,
        "transformer_heads": 8, "matcher_steps": 10000, "batch": 32, "beam": 5, "test_queries": 1500,
    },
}  # fmt: skip

LANGUAGE_MODEL_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "steps": 2, "batch": 2, "generator_rate": 4e-4, "beam": 1, "test_queries": 16, "check_queries": 8, "drafts": 1,
    },
    "small": {
        "steps": 60, "batch": 8, "generator_rate": 4e-4, "beam": 1, "test_queries": 1000, "check_every": 20,
        "check_queries": 128, "checkpoint_seconds": 300.0, "generator_anchor": 0.25, "drafts": 1, "masker_rate": 2e-3,
    },
    "paper": {"drafts": 1},
}  # fmt: skip
"""What changes where the generator is a pretrained transformer."""

RECIPES: dict[str, dict[str, Any]] = {
    "guarded": {},
    "paper": {
        "baseline": "none", "masker_anchor": 0.0, "generator_anchor": 0.0, "word_marks": False,
        "keep_weight": 1.0, "critic_samples": 500000, "search": "words", "proxy_weight": 0.0, "survey": 0,
        "drafts": 1, "draft_critic": 0.0, "guard": False, "patience": 0,
    },
}  # fmt: skip

_UNANCHORED_STEPS = {"steps": 150, "batch": 32, "masker_rate": 2e-3, "generator_rate": 5e-4, "beam": 5}
"""For the paper's recipe, which has no anchor to steady large steps, and only one draft. A size overrules these."""

PLAIN_LEARNING = {"guard": False, "patience": 0, "replays": 0, "momentum": 0.9, "pay_cut": True}
"""The settings with which `learn` only follows the gradient."""
_ADDED: dict[str, dict[str, Any]] = {
    "joint_weight": {"exact_tuning": True},
    "held_out_share": {"near_copy": 1.0},
    "retrieval": {"search": "words", "drafts": 1, "draft_critic": 0.0},
    "masker_anchor": {"proxy_weight": 0.0},
    "baseline": {"survey": 0, "guard": False, "patience": 0},
    "value_rate": PLAIN_LEARNING,
    "critic_size": {"critic_network": "lstm", "critic_rounds": 0},
    "precision": {"frozen_precision": "fp32"},
}
"""Settings that older runs lack, with the values that those ran under, by an older setting of the same group."""


def read_config(path: str | Path) -> dict[str, Any]:
    """The settings in a TOML file. A run's `config.toml` also has a `versions` table, which sets nothing.

    Where a run is older than a setting, it gets the value under which it does what it did.
    """
    stored = {key.replace("-", "_"): value for key, value in _read_toml(path).items()}
    if stored.pop("versions", None) is None:
        return stored
    return {
        name: value for beside, added in _ADDED.items() if beside in stored for name, value in added.items()
    } | stored


def _read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MOST_TOML_BYTES + 1)
        if len(data) > _MOST_TOML_BYTES:
            raise ValueError("it is over the limit of 1 MB")
        if _DEEP_KEY.search(text := data.decode("utf-8-sig")):  # tomllib would need the square of its depth
            raise RecursionError
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        reason = "it is nested too deeply. Write name = value on each line" if type(error) is RecursionError else error
        raise DialogymError(f"Cannot read the settings in {path}: {reason}.") from None


def with_config(path: str | Path | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` options over the settings in a file, which is vetted unless the user wrote it."""
    kept = stored_under(path, given) if path else {}
    for text in texts_in([kept, given]):
        refuse_secrets(text)
    if path:
        file = Path(path).expanduser()
        if "trust_code" in kept:
            raise DialogymError(f"A file cannot vouch for itself. Take trust_code out of {path}, and add --trust-code.")
        homes = (file.parent, file.resolve().parent)
        is_of_a_run = "versions" in _read_toml(file) or any((h / name).exists() for h in homes for name in _OF_A_RUN)
        # Even a file that seems to be written by hand does not choose which secret goes to a server.
        vet({name: value for name, value in kept.items() if is_of_a_run or names_a_key(value)}, file)
    return kept | dict(given)


def stored_under(path: str | Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a file that the `given` options leave standing.

    A run's `config.toml`, which `versions` marks, spells out all that its size and recipe implied. That gives way with
    them.
    """
    stored = read_config(path)
    overruled = {"from_scratch", "run", "continue_from"} if given.keys() & {"run", "continue_from"} else set()
    if "versions" in _read_toml(path):
        overruled |= {"frozen_precision"} if "precision" in given else set()
        if given.get("generator", stored.get("generator")) != stored.get("generator"):
            overruled |= LANGUAGE_MODEL_SIZES["small"].keys()
        for name, presets in (("size", SIZES), ("recipe", RECIPES)):
            if given.get(name, stored.get(name)) != stored.get(name):
                overruled |= {key for preset in presets.values() for key in preset}
    return {key: value for key, value in stored.items() if key not in overruled and key not in given}
