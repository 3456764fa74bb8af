# GRPO on a mixture of experts with eight 141 GB GPUs. Add your questions and a corpus: see docs/models.md.
model: Qwen/Qwen3-30B-A3B-Instruct-2507
learner: {algorithm: grpo, kl: 0}
train: {steps: 200, questions: 128, samples: 8}
