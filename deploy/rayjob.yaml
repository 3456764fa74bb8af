# One training job on Kubernetes, with KubeRay 1.6 or later. Build deploy/Dockerfile, set the image, then:
#   kubectl apply -f deploy/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: deepcontrol-runs
spec:
  accessModes: [ReadWriteOnce]  # only the head writes
  resources:
    requests: {storage: 500Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: deepcontrol
spec:
  entrypoint: deepcontrol train demo --out /runs/first
  backoffLimit: 3  # each retry gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP  # reach the dashboard with `kubectl port-forward`
      rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/deepcontrol:CHANGE-ME
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: deepcontrol-runs}
    workerGroupSpecs:
      # A fixed size: the job starts when these pods are ready, and divides their GPUs.
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
