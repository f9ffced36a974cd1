"""The settings of SGLang and vLLM that we lack: which can be ignored, and why the others cannot."""

import re
from typing import Any

# They tune the other runtime, or restate what we detect. Each is named in full, since a pattern would let typos by.
WITHOUT_EFFECT = """
    attention_backend decode_attention_backend prefill_attention_backend mm_attention_backend sampling_backend
    speculative_draft_attention_backend moe_runner_backend moe_a2a_backend speculative_moe_runner_backend moe_backend
    speculative_moe_a2a_backend bf16_gemm_backend fp4_gemm_backend fp8_gemm_backend fp4_gemm_runner_backend
    fp8_gemm_runner_backend all2all_backend distributed_executor_backend radix_cache_backend tokenizer_backend
    linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend linear_attn_verify_backend linear_backend
    gdn_prefill_backend attention_config kernel_config disable_cascade_attn

    mamba_backend mamba_cache_dtype mamba_cache_mode mamba_block_size mamba_full_memory_ratio mamba_ssm_dtype
    mamba_ssm_cache_dtype mamba_radix_cache_strategy mamba_scheduler_strategy mamba_track_interval max_mamba_cache_size
    mamba_prefill_backend disable_hybrid_kv_cache_manager

    cuda_graph_bs cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_max_bs_decode cuda_graph_max_bs_prefill
    cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_sizes disable_cuda_graph_padding
    disable_prefill_cuda_graph disable_piecewise_cuda_graph enable_piecewise_cuda_graph enable_torch_compile
    torch_compile_max_bs triton_attention_num_kv_splits triton_attention_reduce_in_fp32 triton_attention_split_tile_size
    disable_flashinfer_autotune enable_flashinfer_autotune flashinfer_mla_disable_ragged
    disable_flashinfer_cutlass_moe_fp4_allgather disable_shared_experts_fusion enforce_shared_experts_fusion
    compilation_config optimization_level performance_mode cudagraph_capture_sizes max_cudagraph_capture_size
    max_seq_len_to_capture

    disable_custom_all_reduce enable_flashinfer_allreduce_fusion enforce_disable_flashinfer_allreduce_fusion
    flashinfer_allreduce_fusion_backend enable_fused_moe_sum_all_reduce enable_pcie_oneshot_allreduce enable_symm_mem
    enable_nccl_nvls enable_p2p_check nccl_port dist_timeout dist_init_addr ep ep_size expert_parallel_size
    moe_dense_tp_size use_ray numa_node enable_ep_weight_filter enable_eplb eplb_config expert_placement_strategy
    enable_dbo dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
    data_parallel_backend distributed_timeout_seconds numa_bind

    disable_overlap_schedule enable_single_batch_overlap enable_two_batch_overlap schedule_policy
    schedule_conservativeness scheduler_recv_interval scheduling_policy async_scheduling max_prefill_tokens
    enable_mixed_chunk num_continuous_decode_steps stream_interval radix_eviction_policy page_size block_size
    enable_chunked_prefill sleep_on_idle skip_server_warmup long_prefill_token_threshold max_num_partial_prefills
    max_long_partial_prefills prefix_caching_hash_algo swap_space kv_offloading_size kv_offloading_backend
    api_server_count

    speculative_draft_model_quantization modelopt_quant speculative_attention_mode speculative_adaptive
    speculative_adaptive_config speculative_ngram_max_bfs_breadth speculative_ngram_min_bfs_breadth language_model_only
    enable_auto_tool_choice tokenizer_worker_num enable_tokenizer_batch_encode disable_tokenizer_batch_decode
    model_loader_extra_config weight_loader_disable_mmap weight_loader_drop_cache_after_load
    weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads safetensors_load_strategy
    max_parallel_loading_workers use_tqdm_on_load

    enable_metrics enable_cache_report collect_tokens_histogram decode_log_interval log_level_http show_time_cost
    disable_log_requests disable_log_stats enable_log_requests max_log_len uvicorn_log_level disable_uvicorn_access_log
    disable_access_log_for_endpoints enable_prompt_tokens_details enable_mfu_metrics allow_credentials

    limit_mm_per_prompt mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type
    mm_processor_kwargs mm_shm_cache_max_object_size_mb media_io_kwargs skip_mm_profiling disable_chunked_mm_input
    allowed_local_media_path allowed_media_domains
""".split()  # noqa: SIM905
# Our own values, and attempts at them such as `Q4_0`. All others name a checkpoint's format, which we read from it.
_ROUNDING = re.compile(r"auto|fp8|(int|q)?[-_ ]?\d.*", re.IGNORECASE)
_NEUTRAL_VALUES = {
    **dict.fromkeys(["pp_size", "pipeline_parallel_size", "prefill_context_parallel_size", "nnodes"], ("1",)),
    **dict.fromkeys(["node_rank", "base_gpu_id", "seed"], ("0",)),
    **dict.fromkeys(["speculative_accept_threshold_single", "speculative_accept_threshold_acc"], ("1", "1.0")),
    **dict.fromkeys(["tokenizer_mode", "config_format"], ("auto", "hf")),
    **dict.fromkeys(["generation_config", "chat_template_content_format"], ("auto",)),
    **dict.fromkeys(["runner", "task"], ("auto", "generate")),
    **dict.fromkeys(["allowed_methods", "allowed_headers"], ('["*"]', "['*']")),
    "cpu_offload_gb": ("0", "0.0"),
    "max_logprobs": ("20",),
    "model_impl": ("auto", "vllm", "sglang"),
    "load_format": ("safetensors", "fastsafetensors", "instanttensor"),
    "chunked_prefill_size": ("-1",),
    "kv_cache_dtype": ("bf16", "bfloat16"),
}
_REFUSED = {
    "enable_deterministic_inference": "Draftwood's GPU kernels are not batch-invariant, so a near tie can differ.",
    "enable_priority_scheduling": "Priorities always count here, and as in vLLM the lower value goes first.",
    "seed random_seed": "The engine has no seed of its own; give each request a seed.",
    "enable_lora lora_modules lora_paths max_loras max_lora_rank": "There is no LoRA; merge the adapter first.",
    "hf_overrides json_model_override_args rope_scaling": (
        "The model's config is read as it is stored; edit config.json in a copy of the model's folder."
    ),
    "generation_config override_generation_config": (
        "Sampling defaults come from the model's generation_config.json; give others in each request."
    ),
    "chat_template_content_format": "The chat template decides how the parts of a message are written.",
    "tokenizer_revision code_revision": "--revision pins the model with its tokenizer and the tokenizer's code.",
    "tool_parser_plugin reasoning_parser_plugin logits_processors middleware": "Draftwood loads no plugins.",
    "runner task convert": "Draftwood only generates text.",
    "pp_size pipeline_parallel_size prefill_context_parallel_size": "A model is split over GPUs by --tp-size alone.",
    "nnodes node_rank headless master_addr data_parallel_rank data_parallel_address data_parallel_size_local": (
        "For several machines, start a Ray cluster on them and give --ray-address."
    ),
    "device_ids base_gpu_id": "Choose GPUs with CUDA_VISIBLE_DEVICES.",
    "cpu_offload_gb": "The weights must fit on the GPUs; `draftwood plan` says whether they do.",
    "kv_transfer_config": "The cache stays in the engine; prefill and decoding cannot run apart.",
    "kv_cache_memory_bytes num_gpu_blocks_override": "Limit the cache with --max-total-tokens.",
    "max_num_queued_reqs max_num_queued_tokens": "Limit the queue with --max-queued-requests.",
    "max_logprobs": "A request may ask for up to 20 logprobs a token.",
    "download_dir": "Set HF_HUB_CACHE to choose where models are kept.",
    "hf_token": "Set HF_TOKEN to download with a token.",
    "ssl_keyfile ssl_certfile": "It is a flag of `draftwood serve`, and a key under http_options in a Serve config.",
    "ssl_ca_certs ssl_cert_reqs": "Clients' certificates are not checked; use --api-key, or a proxy that checks them.",
    "root_path": "Give it under http_options in a Serve --config.",
    "allowed_methods allowed_headers": "Browsers are limited by --allowed-origins alone.",
}
REASONS = {name: reason for names, reason in _REFUSED.items() for name in names.split()}


def is_harmless(name: str, value: Any) -> bool:
    """Whether the engine does what was meant if it goes on without this setting."""
    if name in REASONS and str(value).lower() in ("none", "false"):
        return True
    if name == "quantization":
        return not _ROUNDING.fullmatch(str(value).strip())
    return name in WITHOUT_EFFECT or str(value) in _NEUTRAL_VALUES.get(name, ())
