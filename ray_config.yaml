# Qwen3.5-397B in NVFP4 on eight Blackwell GPUs, drafting trees with its own MTP head. It has not been run on them.
#
#   draftwood plan --config ray_config.yaml     what goes on which GPU
#   draftwood serve --config ray_config.yaml    on one machine
#   serve deploy ray_config.yaml                on a running Ray cluster

proxy_location: EveryNode

http_options:
  host: 127.0.0.1  # To let other machines in, use 0.0.0.0 and set api_key below.
  port: 30000

controller_options:  # Draftwood's part of Serve's proxies and controller. docs/deploying.md says what it does.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftwood.launch.serve.gate.middleware
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: draftwood.launch.serve.autoscaling.install

applications:
  - name: qwen  # Also the name for draftwood.connect and --connect.
    route_prefix: /
    import_path: draftwood.launch.serve:build_app
    args:  # Each is a flag too: tp_size is --tp-size.
      model: nvidia/Qwen3.5-397B-A17B-NVFP4
      device: cuda
      tp_size: 8
      speculative_algorithm: MTP
      speculative_num_draft_tokens: 16  # The largest tree, root included. Under load, trees shrink to nothing.
      speculative_num_steps: 5
      speculative_eagle_topk: 4
      reasoning_parser: qwen3
      tool_call_parser: qwen3_coder
      max_running_requests: 64
    deployments:
      - name: Draftwood
        num_replicas: 1  # Each takes eight GPUs.
