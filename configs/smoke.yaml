# A complete run in about a minute on two cores, with no download. It tests the system, not the method.
model: tiny
device: cpu
dtype: float32
threads: 1
data: {world: 40, hops: 1, validation_limit: 16}
retrieval: {encoder: words, summary_words: 3}
protocol: {kind: tree, top_k: 2, max_turns: 6, turn_tokens: 24, observation_tokens: 128, episode_tokens: 640}
rollout: {deterministic: true}
warm_start: {episodes: 64, epochs: 10, batch: 8, lr: 1.0e-2}
learner: {lr: 3.0e-4, critic_lr: 1.0e-3, mini_batch: 8}
train: {steps: 6, questions: 16, checkpoint_every: 1}
