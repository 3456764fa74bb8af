"""Every setting, with its default, its bounds and its meaning.

These are plain dataclasses, so that the services need no pydantic; `config.py` validates them with it.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

SCHEDULED = ("lr", "critic_lr", "clip", "clip_high", "kl", "entropy", "imitation")  # of LearnerSettings


def setting(default: Any, description: str, **bounds: float) -> Any:
    metadata = {"description": description, **bounds}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


class Section:
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@dataclass(frozen=True)
class DataSettings(Section):
    train: tuple[str, ...] = setting((), "Question files to train on.")
    limit: int | None = setting(None, "Train on a fixed sample of at most this many questions.", ge=1)
    validation: tuple[str, ...] = setting((), "Question files scored during the run, without control.")
    hold_out: float = setting(
        0.1,
        "With no validation file, the share of `train` that is held out, up to `validation_limit`.",
        ge=0,
        le=0.5,
    )
    validation_limit: int = setting(512, "Validate on a fixed sample of at most this many questions.", ge=1)
    question_field: str | None = setting(
        None, "The field that holds the question, as a dotted path. By default it is found by its name."
    )
    answer_field: str | None = setting(
        None, "The field that holds the gold answer, as a dotted path. By default it is found by its name."
    )
    world: int = setting(
        0,
        "Generate a fictional encyclopedia about this many people, and use its questions and corpus.",
        ge=0,
        le=500,
    )
    hops: int = setting(2, "The most passages that a generated question needs.", ge=1, le=3)


@dataclass(frozen=True)
class RetrievalSettings(Section):
    address: str | None = setting(
        None, "A running service's URL or Serve application, or `module:name` of your own search function."
    )
    index: str | None = setting(None, "An index folder, which the job serves for itself.")
    corpus: tuple[str, ...] = setting((), "Files or folders, which the job indexes and serves for itself.")
    retriever: Literal["bm25", "dense", "hybrid", "pyserini"] = setting("bm25", "How `corpus` is indexed.")
    encoder: str = setting("intfloat/e5-small-v2", "Embeds `corpus`, for dense search and for novelty.")
    summary_words: int = setting(
        20, "A summary of `corpus` is the fewest sentences with this many words.", ge=1
    )


@dataclass(frozen=True)
class Templates(Section):
    """Only the named `{fields}` are filled in; other braces stay as they are."""

    system: str | None = setting(None, "The system message; by default, the chat template's own.")
    prompt: str | None = setting(
        None, "The first message: `{question}`, and for rag `{information}`. By default, the protocol's own."
    )
    results: str = setting(
        "<search_results>\n{items}\n</search_results>",
        "The reply to a search. It may repeat the `{question}`.",
    )
    information: str = setting(
        "<information>\n{items}\n</information>", "The reply to an expansion, which may too."
    )
    node: str = setting("[{id}] {title}: {text}", "A source or section, by its summary.")
    passage: str = setting("{title}: {text}", "A passage in full.")
    nothing: str = setting("Nothing found.", "Stands in for the items when there are none.")
    reminder: str = setting(
        "{problem} Write exactly one action: {actions}.", "The reply to a malformed turn."
    )
    stop: str = setting("<control>Stop searching and answer.</control>", "Stop guidance.")
    resume: str = setting("<control>Search again before you answer.</control>", "Continue guidance.")
    expand: str = setting("<control>Expand {ids}.</control>", "Expand guidance.")
    notice: str = setting("<control>Last turn. Answer now.</control>", "Sent when the budget runs out.")
    answer: str = setting("<answer>{text}</answer>", "How the policy writes an answer, for gold scores.")


@dataclass(frozen=True)
class ProtocolSettings(Section):
    kind: Literal["evidence", "tree", "flat", "rag", "direct"] = setting(
        "evidence",
        "`evidence`: a search shows the text that matched, and expand shows more around it. "
        "`tree`: the paper's summaries, opened by expand. `flat`: whole passages, as in Search-R1. "
        "`rag`: passages for the question in the prompt, and no actions. `direct`: no retrieval.",
    )
    format: str = setting(
        "auto",
        "How actions are written: `native` is the model's own tool calls, `tags` is the paper's, and "
        "`module:name` is a format of yours. `auto` is native if the model's template can call tools.",
    )
    template_arguments: dict[str, Any] = setting(  # noqa: RUF009 (`setting` makes a new dict each time.)
        {}, "Arguments for the chat template, such as `{enable_thinking: false}`."
    )
    date: str = setting(
        "2027-01-01", "The date for chat templates that show one, so that prompts never change."
    )
    tools: tuple[str, ...] = setting(
        (), "Typed Python functions that the agent may call, each as `module:name`."
    )
    mcp: tuple[str, ...] = setting(
        (), "MCP servers whose tools the agent may call, each as a URL or as the command that starts it."
    )
    tool_deadline: float = setting(30, "Seconds that one call of such a tool may take.", gt=0)
    cite: bool = setting(
        False, "Answers end with the ids of their evidence, or say that the documents hold no answer."
    )
    top_k: int = setting(5, "Passages that a search shows; sources, when the kind is tree.", ge=1, le=100)
    search_tokens: int = setting(
        288, "Tokens that the excerpts of one search share, when the kind is evidence.", ge=32
    )
    max_expand: int = setting(3, "Ids one expansion may name.", ge=1)
    max_children: int = setting(5, "Children shown for an id; expanding it again shows the next.", ge=1)
    max_turns: int = setting(8, "Turns an episode.", ge=1)
    turn_tokens: int = setting(512, "Tokens the policy may sample in a turn.", ge=1)
    observation_tokens: int = setting(1024, "Tokens an observation, shared among its items.", ge=32)
    episode_tokens: int = setting(5120, "Tokens an episode, the prompt included.", ge=32)
    templates: Templates = Templates()


@dataclass(frozen=True)
class RolloutSettings(Section):
    engine: Literal["auto", "vllm", "transformers"] = setting("auto", "`auto` is vLLM on a GPU only.")
    workers: int | None = setting(
        None, "Rollout actors; by default one a GPU if colocated, and else a quarter of the GPUs.", ge=1
    )
    colocate: bool | None = setting(
        None,
        "Put a worker and a learner rank on each GPU, taking turns. By default they do on one GPU, and on "
        "more unless `workers`, `tensor_parallel`, `learner.ranks` or `train.max_staleness` is set.",
    )
    tensor_parallel: int = setting(1, "GPUs of one machine for each vLLM engine.", ge=1)
    sync: Literal["auto", "direct", "store"] = setting(
        "auto",
        "How weights reach the workers: `direct` by CUDA IPC, NCCL or gloo, or through Ray's object `store`. "
        "`auto` is direct on GPUs.",
    )
    concurrency: int = setting(256, "Episodes that a worker runs at once.", ge=1)
    deterministic: bool = setting(
        False, "Run one sequence at a time, so that a run repeats exactly. Slow; transformers engine only."
    )
    temperature: float = setting(1.0, "Sampling temperature in training.", gt=0)
    gpu_memory: float | None = setting(
        None, "vLLM's share of its GPU; by default 0.85, less what a colocated learner holds.", gt=0, lt=1
    )


@dataclass(frozen=True)
class ControlSettings(Section):
    replicas: int = setting(1, "Controller actors.", ge=1)
    schedule: tuple[float, ...] = setting(
        (0.9, 0.9, 0.5, 0.2, 0.0),
        "The share of controlled episodes, over equal parts of the run. `[0]` turns control off.",
        min_length=1,
    )
    ramp: bool = setting(False, "Move linearly between the schedule's values.")
    monitor: float = setting(0.05, "The share of autonomous episodes that are scored anyway.", ge=0, le=1)
    signal: str = setting(
        "utility", "What each search step is worth to the rules: `utility`, or `module:name` of your own."
    )
    rules: tuple[str, ...] = setting(
        ("stop", "continue"),
        "The rules that may overrule a search or an answer, asked in order: `stop`, `continue`, or "
        "`module:name` of your own.",
    )
    rho: float = setting(0.3, "Novelty's weight in utility; effectiveness has the rest.", ge=0, le=1)
    neighbours: int = setting(1, "Nearest earlier passages that novelty averages over.", ge=1)
    calibrate: bool = setting(True, "Divide novelty by the corpus's background distance.")
    gain_floor: float = setting(0.3, "The gain in gold score at which effectiveness leaves 0.")
    gain_ceiling: float = setting(3.0, "The gain at which effectiveness reaches 1.")
    trace_tokens: int = setting(0, "Reasoning tokens decoded before each gold score.", ge=0)
    max_aliases: int = setting(8, "Gold answers scored for a question.", ge=1)
    resolution: bool = setting(True, "Give expand guidance.")
    max_candidates: int = setting(4, "Passages of a search that are scored one by one.", ge=1)
    max_targets: int = setting(2, "Passages that expand guidance aims at.", ge=1)
    expand_above: float = setting(0.5, "The utility that makes a passage a target...")
    expand_gold_above: float | None = setting(-2.0, "...if it also brings the gold score above this.")
    bridges: bool = setting(True, "With no target, aim at a passage that names a source holding the answer.")
    extent: bool = setting(True, "Give stop and continue guidance.")
    stop_gold_above: float | None = setting(
        -1.0, "Stop once a step has raised the gold score to above this..."
    )
    stop_below: float | None = setting(
        None, "...and the last steps all had less utility than this; 0.2 if the above is null."
    )
    stop_window: int = setting(1, "How many steps that takes.", ge=1)
    continue_gold_below: float = setting(-2.0, "Continue while the gold score is at most this...")
    continue_above: float = setting(0.0, "...and the last steps all had at least this utility.")
    continue_window: int = setting(2, "How many steps that takes.", ge=1)
    continue_early: bool = setting(True, "Let fewer steps do when there have been no more.")
    max_interventions: int = setting(2, "Stops and continues an episode.", ge=0)


@dataclass(frozen=True)
class RewardSettings(Section):
    score: Literal["strict_f1", "strict_em", "f1", "em"] = setting(
        "strict_f1",
        "What a final answer earns. The strict scores pay no hedge, and respect signs, symbols, numbers "
        "and dates. `f1` and `em` are the published ones.",
    )
    judge: str | None = setting(
        None, "A chat model that says whether an answer means the same as a gold one, in place of `score`."
    )
    judge_endpoint: str | None = setting(
        None, "An OpenAI-compatible base URL that serves the judge. Without one, it runs on the driver's CPU."
    )
    citation: float = setting(
        0.2, "Under `protocol.cite`, what an answer earns if all its ids are right.", ge=0
    )
    floor: float = setting(0.1, "The least that a final answer earns.", ge=0)
    penalty: float = setting(0.2, "For each malformed turn and each ignored control message.", ge=0)
    max_penalty: float = setting(0.4, "The most that penalties add up to.", ge=0)
    utility_weight: float = setting(0.0, "Pays each step's utility, up to its effectiveness.", ge=0)
    function: str | None = setting(
        None,
        "`module:name` of a plain or async function from a `Trajectory` to a number, or to a dict of named "
        "parts, in place of the above outcome.",
    )
    deadline: float = setting(
        60,
        "Seconds that one call of that function or of a judge's endpoint may take. It is tried three times.",
        gt=0,
    )


@dataclass(frozen=True)
class LearnerSettings(Section):
    algorithm: Literal["ppo", "grpo"] = setting("ppo", "GRPO has no critic; it needs `train.samples` > 1.")
    advantage: str = setting(
        "auto",
        "The advantage estimator: `gae`, `grpo`, `dr_grpo`, or `module:name` of your own. "
        "`auto` is `gae` under PPO and `grpo` under GRPO.",
    )
    loss: str = setting("ppo", "The policy loss: `ppo`, `gspo`, `cispo`, or `module:name` of your own.")
    average: Literal["token", "sequence", "constant"] = setting(
        "token",
        "The policy's loss is a mean over tokens, a mean of each episode's mean, or a mean of each "
        "episode's sum over `protocol.episode_tokens`, as in Dr. GRPO.",
    )
    ranks: int | None = setting(None, "FSDP2 ranks; by default one for each GPU that it has.", ge=1)
    lora: int = setting(0, "Train LoRA adapters of this rank over frozen weights; 0 trains them all.", ge=0)
    critic: Literal["separate", "shared"] = setting(
        "separate", "PPO's critic is a network of its own, or only a value head on the policy's trunk."
    )
    lr: float = setting(5e-7, "The policy's learning rate; with LoRA, 1e-5 by default.", gt=0)
    critic_lr: float = setting(1e-5, "The critic's learning rate; with LoRA, 1e-4 by default.", gt=0)
    weight_decay: float = setting(0.01, "AdamW's.", ge=0)
    mini_batch: int = setting(256, "Episodes an update.", ge=1)
    epochs: int = setting(1, "Passes over each step's episodes.", ge=1)
    gamma: float = setting(1.0, "The discount, for each sampled token.", ge=0, le=1)
    lam: float = setting(1.0, "GAE's lambda.", ge=0, le=1)
    clip: float = setting(0.2, "How far the policy ratio may move from 1.", gt=0)
    clip_high: float | None = setting(None, "How far it may rise above 1; by default, `clip`.", gt=0)
    value_clip: float = setting(0.5, "How far a value may move from the old one.", gt=0)
    kl: float = setting(0.05, "The weight of the KL to the reference; 0 loads no reference.", ge=0)
    entropy: float = setting(0.01, "The weight of the entropy bonus.", ge=0)
    imitation: float = setting(
        3.0,
        "The weight of imitating guided actions, in their episode retold without the guidance. "
        "0 trains on episodes as they were, as the paper does.",
        ge=0,
    )
    schedules: dict[str, tuple[tuple[float, float], ...]] = setting(  # noqa: RUF009
        {},
        "Multiplies settings over the run, between points of `[share of the run, factor]`, as in "
        f"`{{lr: [[0, 1], [1, 0.1]]}}`. It takes {', '.join(SCHEDULED)}.",
    )
    max_engine_weight: float = setting(2.0, "Caps the learner-to-engine importance weight.", ge=1)
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm.", gt=0)
    pack_tokens: int | None = setting(
        None, "Tokens in one forward pass; by default, as many as fit, on a CPU up to 4,096.", ge=1
    )
    recompute: bool | None = setting(
        None, "Recompute activations, for a third more time. By default only in as many layers as must."
    )
    compile: bool = setting(True, "Run the layers through torch.compile, on a GPU in bfloat16.")
    offload: bool = setting(False, "Keep weights, gradients and the optimiser in the machine's own memory.")


@dataclass(frozen=True)
class WarmStartSettings(Section):
    episodes: int = setting(0, "Scripted episodes to imitate before RL; 0 is none.", ge=0)
    teacher: str | None = setting(
        None, "A stronger chat model that plays the episodes in place of the script. Its right ones are kept."
    )
    teacher_endpoint: str | None = setting(
        None, "An OpenAI-compatible base URL that serves the teacher. Without one, it runs in the driver."
    )
    epochs: int = setting(1, "Passes over them.", ge=1)
    batch: int = setting(4, "Episodes an update.", ge=1)
    lr: float = setting(2e-4, "The peak learning rate, which decays linearly.", gt=0)
    share: float = setting(0.6, "The most of `train.minutes` that the warm start may take.", gt=0, lt=1)
    guided: float = setting(0.3, "The share of them that show control messages being obeyed.", ge=0, le=1)


@dataclass(frozen=True)
class TrainSettings(Section):
    steps: int = setting(100, "Steps of rollout and learning.", ge=1)
    minutes: float | None = setting(
        None,
        "A wall-clock budget. The run ends when it or `steps` is used up, and the schedules scale to fit.",
        gt=0,
    )
    questions: int = setting(512, "Questions a step. With `samples`, at most 100,000 episodes.", ge=1)
    samples: int = setting(1, "Episodes for each question.", ge=1)
    refill: int = setting(
        0,
        "Under GRPO, the most extra rounds of rollout that replace a step's groups with equal rewards.",
        ge=0,
    )
    max_staleness: int = setting(0, "1 samples the next step's episodes while the learner works.", ge=0, le=1)
    checkpoint_every: int = setting(20, "Steps between checkpoints. The last step always has one.", ge=1)
    keep: int = setting(2, "Recent checkpoints to keep, beside the best.", ge=1)
    storage: str | None = setting(
        None,
        "A folder or `s3://` address for the checkpoints and a copy of the model; by default, the run's.",
    )
    stop_on_collapse: bool = setting(False, "End the job when the reward collapses, instead of warning.")
    patience: float = setting(600, "Seconds to wait for a retriever that fails most episodes.", ge=0)
    validate_every: int = setting(20, "Steps between validations. The last step always has one.", ge=1)
    deadline: float = setting(3600, "Seconds that any one call to an actor may take.", gt=0)


@dataclass(frozen=True)
class LogSettings(Section):
    tensorboard: bool = setting(False, "Also write metrics to `tensorboard/` in the run's folder.")
    wandb: str | None = setting(None, "Also send metrics to this Weights & Biases project.")


@dataclass(frozen=True)
class Settings(Section):
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A chat model's name or folder; `tiny` makes a small random one.",
    )
    label: str | None = setting(None, "A name for the run. `compare` and `report` group runs by it.")
    seed: int = setting(0, "Seeds the question order, the modes and the sampling.", ge=0)
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "`auto` is `cuda` if the cluster has a GPU.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "For compute; `auto` is bfloat16 on a GPU, and on a CPU that has instructions for it. "
        "Master weights are always float32.",
    )
    threads: int | None = setting(
        None, "CPU threads for each actor; by default, its share of the cores.", ge=1
    )
    data: DataSettings = DataSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    protocol: ProtocolSettings = ProtocolSettings()
    rollout: RolloutSettings = RolloutSettings()
    control: ControlSettings = ControlSettings()
    reward: RewardSettings = RewardSettings()
    learner: LearnerSettings = LearnerSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    train: TrainSettings = TrainSettings()
    log: LogSettings = LogSettings()
