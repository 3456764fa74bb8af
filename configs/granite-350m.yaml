# A tool-calling model becomes a search agent in 30 minutes on two CPU cores. Add data.train and retrieval.index.
model: ibm-granite/granite-4.0-350m
data: {validation_limit: 64}
protocol:
  search_tokens: 224
  observation_tokens: 368
  turn_tokens: 80
  episode_tokens: 1536
  max_turns: 4
  max_expand: 2
  max_children: 2
  # The model was tuned to read a text and then a request, so it learns to answer much sooner this way.
  templates: {results: "{items}\n\nQuestion: {question}\nReply with the answer alone, or search again."}
control: {resolution: false, max_aliases: 2, monitor: 0}
warm_start: {episodes: 1200, batch: 4, lr: 3.0e-4, guided: 0, share: 0.68}
learner: {algorithm: grpo, lora: 16, lr: 3.0e-5, kl: 0, entropy: 0, imitation: 1}
train: {minutes: 30, steps: 1000, questions: 4, samples: 4, checkpoint_every: 5, validate_every: 1000}
