# ray_config.yaml's twin for a machine without GPUs: two ranks, and the bundled DDTree drafter.

http_options:
  host: 127.0.0.1
  port: 30000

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
