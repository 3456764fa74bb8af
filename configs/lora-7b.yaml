# PPO on a 7B model with one 80 GB GPU. Add your questions and a corpus: see docs/training.md.
model: Qwen/Qwen2.5-7B-Instruct
learner: {lora: 32, mini_batch: 64}
train: {steps: 200, questions: 128}
