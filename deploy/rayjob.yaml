# Never run. A job for KubeRay 1.6 or later: DeepSeek-V3 on four nodes of eight GPUs. Set the image and the bucket, and
# put HF_TOKEN, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION in the secret "rayquant".
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayquant-deepseek-v3
spec:
  entrypoint: >-
    rayquant quantize s3://BUCKET/DeepSeek-V3 s3://BUCKET/DeepSeek-V3-4bit --work-dir s3://BUCKET/work
    --config deepseek-v3 --address auto --device cuda --workers 32 --wait-for-nodes 1200
  # A retry gets a new cluster, on which the same command resumes.
  backoffLimit: 3
  activeDeadlineSeconds: 43200
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # The operator makes the token, gives it to every pod and to the submitter, and sends it with its own status checks.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      # The driver runs here, so keep this pod off preemptible nodes.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: rayquant
              envFrom: [{secretRef: {name: rayquant}}]
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "200000000000"
          object-spilling-directory: /scratch/spill
        template:
          spec:
            containers:
              - name: worker
                image: rayquant
                env: [{name: TMPDIR, value: /scratch}]
                resources:
                  limits: {cpu: "64", memory: 600Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: scratch, mountPath: /scratch}
            volumes:
              - {name: shared-memory, emptyDir: {medium: Memory}}
              - {name: scratch, emptyDir: {}}
