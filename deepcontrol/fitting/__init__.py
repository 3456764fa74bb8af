"""From documents to a trained agent, compared with RAG."""
