# Kimi K2.6 in INT4 on eight Blackwell GPUs, with DDTree. It has not been run on them.

http_options:
  host: 127.0.0.1
  port: 30000

controller_options:  # Draftwood's part of Serve's proxies and controller. docs/deploying.md says what it does.
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: draftwood.launch.serve.gate.middleware
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: draftwood.launch.serve.autoscaling.install

applications:
  - name: kimi
    import_path: draftwood.launch.serve:build_app
    args:
      model: moonshotai/Kimi-K2.6
      trust_remote_code: true  # Its tokenizer is code.
      device: cuda
      tp_size: 8
      speculative_algorithm: DDTREE
      speculative_draft_model_path: z-lab/Kimi-K2.6-DFlash  # Or any DFlash drafter for this target.
      speculative_num_draft_tokens: 32
      reasoning_parser: kimi_k2
      tool_call_parser: kimi_k2
      mem_fraction_static: 0.94  # The weights take three quarters of each GPU.
      kv_cache_dtype: fp8_e4m3
      max_running_requests: 32
