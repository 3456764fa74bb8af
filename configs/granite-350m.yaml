# A tool-calling model becomes a search agent in 30 minutes on two CPU cores. Add data.train and retrieval.index.
model: ibm-granite/granite-4.0-350m
data: {validation_limit: 96}
protocol: {max_turns: 4, turn_tokens: 80, observation_tokens: 384, episode_tokens: 1536, max_expand: 2, max_children: 2}
control: {resolution: false, max_aliases: 2, monitor: 0}
warm_start: {episodes: 2000, batch: 4, lr: 5.0e-4, guided: 0, share: 0.65}
learner: {algorithm: grpo, lora: 16, lr: 3.0e-5, kl: 0, entropy: 0, imitation: 1}
train: {minutes: 30, steps: 1000, questions: 4, samples: 4, checkpoint_every: 5, validate_every: 1000}
