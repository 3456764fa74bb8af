# The paper's PPO set-up, for 8 GPUs. docs/method.md lists where it still differs.
model: Qwen/Qwen2.5-7B-Instruct
data:
  train:
    - hf://datasets/RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl
    - hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/train.jsonl
  limit: 40000
  hold_out: 0
retrieval:
  address: retrieval  # E5-base-v2 over wiki-18, deployed beforehand: see docs/retrieval.md
protocol:
  kind: tree
  format: tags
  top_k: 5
  max_expand: 3
  max_turns: 8
  turn_tokens: 512
  observation_tokens: 1024
  episode_tokens: 5120
control:
  schedule: [0.9, 0.9, 0.5, 0.2, 0]
  rho: 0.5
  neighbours: 5
  calibrate: false
  gain_floor: 0.3
  gain_ceiling: 3.0
  trace_tokens: 128
  expand_above: 0.6
  max_targets: 2
  expand_gold_above: null
  bridges: false
  stop_below: 0.2
  stop_window: 2
  stop_gold_above: null
  continue_above: 0.3
  continue_gold_below: -2
  continue_window: 2
  continue_early: false
  max_interventions: 1
reward: {score: f1, floor: 0.1, penalty: 0.2, max_penalty: 0.4, utility_weight: 0}
learner:
  algorithm: ppo  # the default learning rates are the paper's, and LoRA brings its own
  mini_batch: 256
  gamma: 1
  lam: 1
  clip: 0.2
  value_clip: 0.5
  kl: 0.05
  entropy: 0.01
  imitation: 0
warm_start: {episodes: 0}
train: {steps: 390, questions: 512, samples: 1, keep: 1}  # five epochs
