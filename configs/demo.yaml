# What `deepcontrol demo` runs: sized for two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {world: 80, hops: 2, validation_limit: 20}
retrieval: {summary_words: 3}
protocol: {top_k: 2, turn_tokens: 32, observation_tokens: 128, episode_tokens: 768}
control: {max_candidates: 3}
warm_start: {episodes: 72, batch: 2, lr: 3.0e-4}
learner: {lr: 5.0e-6, critic_lr: 2.0e-5, entropy: 0, pack_tokens: 2048}
train: {steps: 5, questions: 5}
