# PPO on a middle-sized Qwen3.5 with eight 80 GB GPUs. Add your questions and a corpus: see docs/models.md.
model: Qwen/Qwen3.5-9B
protocol:
  template_arguments: {enable_thinking: false}
learner: {critic: shared}
train: {steps: 200}
