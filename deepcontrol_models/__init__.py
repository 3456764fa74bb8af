"""What the learner and the engines share about transformers models. Unlike the core, it needs torch."""
