# ray_config.yaml's twin for a machine without GPUs: two ranks, and the bundled drafter.

http_options:
  host: 127.0.0.1
  port: 30000

controller_options:  # Draftwood's part of Serve's proxies and controller. docs/deploying.md says what it does.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftwood.launch.serve.gate.middleware
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: draftwood.launch.serve.autoscaling.install

applications:
  - name: smol
    import_path: draftwood.launch.serve:build_app
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      device: cpu
      tp_size: 2
      max_running_requests: 64
    deployments:
      - name: Draftwood
        num_replicas: 1
