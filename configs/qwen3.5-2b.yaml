# PPO on a small Qwen3.5 with one 80 GB GPU. Add your questions and a corpus: see docs/models.md.
model: Qwen/Qwen3.5-2B
protocol:
  template_arguments: {enable_thinking: false}
learner: {critic: shared, mini_batch: 64}
train: {steps: 200, questions: 128}
