# Qwen3.5-397B under KubeRay, on one or two nodes with eight GPUs each.
# It fits KubeRay's schema and Serve's, and has never been applied to a Kubernetes cluster.
#
#   kubectl create secret generic draftwood --from-literal DRAFTWOOD_API_KEY=... --from-literal HF_TOKEN=...
#   kubectl apply --filename rayservice.yaml    # The API is then at the service draftwood-serve-svc, port 8000.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: draftwood
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftwood.launch.serve.gate.middleware
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: draftwood.launch.serve.autoscaling.install
    applications:
      - name: qwen
        import_path: draftwood.launch.serve:build_app
        args:
          model: nvidia/Qwen3.5-397B-A17B-NVFP4
          device: cuda
          tp_size: 8
          max_running_requests: 64
        deployments:
          - name: Draftwood
            num_replicas: auto
            autoscaling_config: {min_replicas: 1, max_replicas: 2}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token  # KubeRay makes Ray's token, and gives it to every pod.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: draftwood  # Built from the Dockerfile, and pushed where your cluster can pull it.
              envFrom:
                - secretRef: {name: draftwood}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 330
            securityContext: {fsGroup: 1000}
            containers:
              - name: ray-worker
                image: draftwood
                envFrom:
                  - secretRef: {name: draftwood}
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "300"}
                resources:
                  limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
                volumeMounts:
                  - {name: cache, mountPath: /home/draftwood/.cache}
            volumes:
              - name: cache
                emptyDir: {}  # A volume that outlives the pod saves downloading the model again.
