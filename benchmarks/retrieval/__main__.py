from benchmarks.retrieval.service import main

if __name__ == "__main__":
    main()
