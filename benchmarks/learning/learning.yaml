# What the arms of `benchmarks.learning` have in common.
device: cpu
dtype: float32
protocol:
  kind: tree
  format: tags
  top_k: 2
  max_turns: 13
  turn_tokens: 16
  observation_tokens: 96
  episode_tokens: 768
  templates: {prompt: "{question}", reminder: "{problem}"}
warm_start: {episodes: 20000, epochs: 2, batch: 8, lr: 4.0e-3}
learner: {lr: 7.0e-4, critic_lr: 1.0e-3, mini_batch: 16}  # `tune` chose this rate with control and without
control: {monitor: 0}
train: {steps: 30, questions: 32}
