# A retrieval service that outlives jobs: `serve deploy deploy/retrieval.yaml`, then retrieval.address=retrieval.
# It opens no port. It runs the code that `ray up` installed.
proxy_location: Disabled
applications:
  - name: retrieval
    import_path: retrieval_service.serve_entry:build
    route_prefix: null
    args:
      index: ~/indexes/main
      machines: {deepcontrol/role: retrieval}  # those that hold the index; {} if all do
      gpus: 0  # for each replica
    deployments:
      - name: Replica
        num_replicas: 1
