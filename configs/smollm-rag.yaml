# One-shot RAG, for `evaluate --config`, with examples as in smollm-direct.yaml.
protocol:
  kind: rag
  top_k: 2
  observation_tokens: 256
  max_turns: 1
  turn_tokens: 24
  templates:
    prompt: |-
      Give a short answer as <answer>text</answer>.
      <information>
      Peru: Peru lies on the Pacific. Its capital is Lima.
      </information>
      Question: What is the capital of Peru?<|im_end|>
      <|im_start|>assistant
      <answer>Lima</answer><|im_end|>
      <|im_start|>user
      <information>
      Middlemarch: Middlemarch is a novel by George Eliot.
      </information>
      Question: Who wrote Middlemarch?<|im_end|>
      <|im_start|>assistant
      <answer>George Eliot</answer><|im_end|>
      <|im_start|>user
      {information}
      Question: {question}
