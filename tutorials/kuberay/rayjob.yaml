# A pipeline on Kubernetes, with its data and its checkpoint in an object store.
#
# This manifest has NOT been run. It is valid by the RayJob schema of KubeRay 1.6, which it needs.
#
# The image needs `pip install ".[metrics,s3]"`, beside the extras that your stages use. The first of
# these brings Ray's job server. Every pod gets the store's keys from a Secret:
#   kubectl create secret generic object-store \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f rayjob.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: curate
data:
  pipeline.yaml: |
    name: curate
    checkpoint_dir: s3://YOUR_BUCKET/checkpoint
    report: s3://YOUR_BUCKET/report.html
    startup_timeout_s: 900  # Kubernetes may have to find a machine and pull the image.
    stages:
      - {type: JsonlReader, path: "s3://YOUR_BUCKET/raw"}
      - {type: GopherQualityFilter}
      - {type: FuzzyDedup}  # Its work files are kept with the checkpoint.
      - {type: ParquetWriter, path: "s3://YOUR_BUCKET/curated"}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: curate
spec:
  entrypoint: curator-exec run /job/pipeline.yaml --address auto
  backoffLimit: 3  # If the job fails, as when the head is lost, a new cluster resumes from the checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # That of the image. KubeRay refuses authOptions without it.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              envFrom: [{secretRef: {name: object-store}}]
              resources: {limits: {cpu: 2, memory: 8Gi}}
              volumeMounts: [{name: job, mountPath: /job}]
          volumes: [{name: job, configMap: {name: curate}}]
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 20
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                envFrom: [{secretRef: {name: object-store}}]
                resources: {limits: {cpu: 16, memory: 64Gi}}
