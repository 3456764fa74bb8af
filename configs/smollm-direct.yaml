# No retrieval, for `evaluate --config`. SmolLM2-135M only follows the format after two examples, which are
# written as earlier turns in its own chat markup.
protocol:
  kind: direct
  max_turns: 1
  turn_tokens: 24
  templates:
    prompt: |-
      Give a short answer as <answer>text</answer>.
      Question: What is the capital of Peru?<|im_end|>
      <|im_start|>assistant
      <answer>Lima</answer><|im_end|>
      <|im_start|>user
      Question: Who wrote Middlemarch?<|im_end|>
      <|im_start|>assistant
      <answer>George Eliot</answer><|im_end|>
      <|im_start|>user
      Question: {question}
