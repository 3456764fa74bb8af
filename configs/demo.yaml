# What `deepcontrol demo` runs: sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {world: 80, hops: 2, validation_limit: 60}
retrieval: {encoder: words, summary_words: 3}
protocol: {top_k: 3, max_turns: 4, turn_tokens: 32, observation_tokens: 128, episode_tokens: 768}
control: {resolution: false, monitor: 0}
warm_start: {episodes: 176, batch: 4, lr: 1.5e-3, share: 0.5}
learner: {algorithm: grpo, lora: 16, lr: 1.0e-4, kl: 0, entropy: 0, imitation: 1, pack_tokens: 2048}
train: {minutes: 6.5, steps: 40, questions: 4, samples: 4, validate_every: 40}
