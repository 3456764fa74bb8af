"""The implementations of `Retriever`. `retrieval_service.client` chooses among them."""
