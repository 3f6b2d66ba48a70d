"""vLLM's flags, and what each means here.

After a change, `make generated` writes the docs again.
A flag that would change answers or safety is translated or refused, and never `unneeded`.
A flag that is named as one of Shoal's keys needs a row only if vLLM has other values for it.
"""

from shoal.cluster.config.vllm import values
from shoal.cluster.config.vllm.parsers import REASONING_PARSERS, TOOL_PARSERS
from shoal.cluster.config.vllm.rows import FlagRow, exports, part_of, refused, sets, unneeded

TRANSLATED = (
    sets("--model NAME", "model"),
    sets("--trust-remote-code", "trust_remote_code"),
    sets("--served-model-name NAME...", "served_model_name"),
    sets("--api-key KEY...", "api_key", remark="With no key set, `VLLM_API_KEY` is the key"),
    sets(
        "--dtype TYPE",
        "dtype",
        values.dtype,
        "`half` is `float16`, and `float` is `float32`",
    ),
    sets(
        "--max-model-len N",
        "max_model_len",
        values.context_length,
        "`32k` is 32,000 and `32K` is 32,768. `auto` and -1 leave it unset",
    ),
    sets(
        "--quantization|-q NAME",
        "quantization",
        values.quantization,
        "`fp8` rounds at load. A checkpoint's own method needs no flag",
    ),
    FlagRow(
        "--kv-cache-dtype TYPE",
        "`kv_cache_dtype`. `fp8_e4m3` means `fp8`, and `fp8_e5m2` is refused",
        values.kv_cache_dtype,
    ),
    sets("--tensor-parallel-size|-tp N", "tensor_parallel", remark="It need not divide the heads"),
    sets("--pipeline-parallel-size|-pp N", "pipeline_parallel"),
    sets("--data-parallel-size|-dp N", "replicas"),
    sets("--api-server-count|-asc N", "gateways"),
    sets("--gpu-memory-utilization|--device-memory-utilization F", "memory_fraction"),
    sets("--kv-cache-memory-bytes SIZE", "kv_memory", values.count),
    sets("--num-gpu-blocks-override N", "num_blocks"),
    sets("--max-num-batched-tokens N", "max_batch_tokens", values.count),
    sets("--max-num-seqs N", "max_running"),
    sets("--max-num-queued-reqs N", "max_queued", remark="Running requests do not count"),
    sets("--scheduling-policy NAME", "scheduler", values.renamed(fcfs="fifo")),
    sets("--watermark F", "admission_margin"),
    sets("--enable-prefix-caching", "prefix_caching"),
    sets("--shutdown-timeout S", "drain_timeout_s"),
    sets("--hf-overrides JSON", "hf_overrides", values.mapping),
    part_of("--rope-scaling JSON", "--hf-overrides.rope_scaling"),
    part_of("--rope-theta F", "--hf-overrides.rope_theta"),
    FlagRow(
        "--tokenizer NAME, --tokenizer-revision REF",
        "`tokenizer`, as `NAME@REF`",
        values.tokenizer,
    ),
    sets(
        "--chat-template-kwargs|--default-chat-template-kwargs JSON",
        "chat_template_kwargs",
        values.mapping,
    ),
    FlagRow(
        "--generation-config SOURCE",
        "`vllm` puts neutral sampling options in `generation_defaults`, and a folder its own",
        values.generation_config,
        is_fallback=True,
    ),
    FlagRow(
        "--override-generation-config JSON",
        "`generation_defaults`. Its `max_new_tokens` is a default, not a cap",
        values.generation_overrides,
    ),
    sets("--masked-token-ids ID...", "generation_defaults.suppress_tokens", values.token_ids),
    sets(
        "--logprobs-mode MODE",
        "generation_defaults.processed_logprobs",
        values.processed_logprobs,
        "Logits are refused",
    ),
    sets("--max-logprobs N", "limits.max_logprobs", values.limit),
    FlagRow(
        "--speculative-config|-sc JSON",
        "`ngram` and `draft_model` become [speculation](options.md#speculation) in "
        "`generation_defaults`, and `mtp` and `eagle3` become `draft_head`. Other methods are "
        "ignored, and a note says so",
        values.speculation,
    ),
    part_of("--spec-method NAME", "--speculative-config.method"),
    part_of("--spec-model|--speculative-model NAME", "--speculative-config.model"),
    part_of("--ngram-prompt-lookup-max N", "--speculative-config.prompt_lookup_max"),
    part_of("--ngram-prompt-lookup-min N", "--speculative-config.prompt_lookup_min"),
    part_of(
        "--spec-tokens|--num-speculative-tokens N", "--speculative-config.num_speculative_tokens"
    ),
    sets("--lora-modules ADAPTER...", "adapters", values.adapters, "Each is `NAME=PATH`, or JSON"),
    sets("--max-loras N", "max_adapters"),
    FlagRow("--language-model-only", "`images: off`", values.language_model_only),
    FlagRow(
        "--limit-mm-per-prompt JSON",
        "Its count of images is `limits.max_images`, and 0 is `images: off`",
        values.media_limits,
    ),
    sets(
        "--mm-processor-kwargs JSON",
        "image_processor",
        values.image_processor,
        "Those for videos are dropped",
    ),
    sets("--allowed-media-domains DOMAIN...", "image_hosts", remark="Unset, nothing is fetched"),
    sets("--ssl-certfile FILE", "tls_cert"),
    sets("--ssl-keyfile FILE", "tls_key"),
    sets("--allowed-origins LIST", "cors_origins", values.words, "CORS is off unless it is set"),
    sets("--enable-log-requests", "log_requests"),
    exports("--download-dir FOLDER", "HF_HUB_CACHE"),
    exports("--hf-token TOKEN", "HF_TOKEN"),
    FlagRow(
        "--otlp-traces-endpoint URL",
        "Sends [traces](tracing.md) there. As in vLLM, the protocol is gRPC unless "
        "`OTEL_EXPORTER_OTLP_TRACES_PROTOCOL` is set",
        values.traces_endpoint,
    ),
)

NOTED = (
    FlagRow(
        "--tool-call-parser NAME",
        "Any of vLLM's names leaves `tool_format` to learn the format",
        values.parser(TOOL_PARSERS.split(), "--tool-parser-plugin", "tool_format"),
    ),
    FlagRow(
        "--reasoning-parser NAME",
        "Any of vLLM's names leaves `reasoning_format` to learn the format",
        values.parser(REASONING_PARSERS.split(), "--reasoning-parser-plugin", "reasoning_format"),
    ),
    unneeded(
        "--tool-parser-plugin FILE, --reasoning-parser-plugin FILE, "
        "--chat-template-content-format FORMAT",
        "formats are learned from the chat template, and no plug-in is run",
    ),
    unneeded(
        "--tokenizer-mode MODE",
        "Shoal reads transformers' tokenizer, and needs --chat-template if that has no template",
    ),
    FlagRow(
        "--reasoning-config JSON",
        "Markers are not needed. Words to end the reasoning with are refused",
        values.reasoning_markers,
    ),
    unneeded(
        "--enable-auto-tool-choice, --enable-reasoning, --enable-chunked-prefill, "
        "--async-scheduling, --enable-prompt-tokens-details, --enable-request-id-headers, "
        "--enable-tokenizer-info-endpoint, --enable-prompt-token-ids, --grpc",
        "this is always on",
    ),
    FlagRow(
        "--structured-outputs-config JSON",
        "`backend` and `reasoning_parser` are not needed. Keys that change the grammar are refused",
        values.structured_outputs,
    ),
    unneeded("--seed N", "a request brings its own seed, or is given a random one"),
    unneeded(
        "--enforce-eager, --compilation-config|-cc JSON, --optimization-level|-O JSON, "
        "--performance-mode MODE, --cudagraph-capture-sizes|--cuda-graph-sizes N..., "
        "--max-cudagraph-capture-size N, --max-seq-len-to-capture N, --attention-backend NAME, "
        "--attention-config|-ac JSON, --kernel-config JSON, --moe-backend NAME, "
        "--linear-backend NAME, --mamba-backend NAME, --gdn-prefill-backend NAME, "
        "--enable-flashinfer-autotune, --disable-cascade-attn, --model-impl NAME, "
        "--guided-decoding-backend NAME, --ir-op-priority JSON, "
        "--jit-monitor-mode MODE, --jit-monitor-verbose, --enable-cumem-allocator, "
        "--mamba-prefill-backend NAME, --mamba-ssu-algorithm NAME, --kda-prefill-backend NAME, "
        "--kda-decode-backend NAME, --sparse-indexer-topk-backend NAME, --monokernel, "
        "--max-context-len-to-capture N",
        "Shoal chooses its own kernels and graphs",
    ),
    unneeded(
        "--distributed-executor-backend NAME, --data-parallel-backend|-dpb NAME, "
        "--worker-use-ray, --disable-custom-all-reduce, --enable-expert-parallel|-ep, "
        "--enable-eplb, --eplb-config JSON, --all2all-backend NAME, --enable-dbo, "
        "--decode-context-parallel-size|-dcp N, --prefill-context-parallel-size|-pcp N, "
        "--distributed-timeout-seconds S, --numa-bind, --numa-bind-nodes N..., "
        "--numa-bind-cpus CPUS..., --expert-placement-strategy NAME, --enable-ep-weight-filter, "
        "--dcp-comm-backend NAME, --disable-nccl-for-dp-synchronization, "
        "--renderer-num-workers N, --disable-frontend-multiprocessing, --engine-use-ray, "
        "--tokenizer-pool-size N, --cp-kv-cache-interleave-size N, "
        "--dcp-kv-cache-interleave-size N, --dcp-q-replicate, --dbo-decode-token-threshold N, "
        "--dbo-prefill-token-threshold N, --ubatch-size N, --all2all-timeout-seconds S, "
        "--cpu-distributed-timeout-seconds S, --enable-batch-sharded-sampling, "
        "--speculative-draft-tensor-parallel-size N",
        "Shoal starts its ranks and divides the model among them itself",
    ),
    unneeded(
        "--swap-space GB, --num-scheduler-steps N, --long-prefill-token-threshold N, "
        "--max-num-partial-prefills N, --max-long-partial-prefills N, --stream-interval N, "
        "--prefix-caching-hash-algo NAME, --disable-hybrid-kv-cache-manager, "
        "--mamba-cache-mode MODE, --mamba-cache-dtype TYPE, --mamba-ssm-cache-dtype TYPE, "
        "--mamba-block-size N, --prefix-match-unit N, --scheduler-reserve-full-isl, "
        "--max-num-scheduled-tokens N, --kv-sharing-fast-prefill, "
        "--calculate-kv-scales, --use-v2-block-manager, --async-scheduling-depth N, "
        "--prefill-schedule-interval N, --enable-prefill-hold, --swa-bounded-replay, "
        "--prefix-cache-retention-interval N, --use-replayssm, --replayssm-buffer-len N, "
        "--enable-mamba-shared-prefix-checkpoint, --enable-mamba-cache-stochastic-rounding, "
        "--mamba-cache-philox-rounds N, --preemption-mode MODE, --scheduler-delay-factor F, "
        "--multi-step-stream-outputs, --disable-async-output-proc",
        "it tunes vLLM's own scheduler or cache",
    ),
    unneeded(
        "--safetensors-load-strategy NAME, --model-loader-extra-config JSON, "
        "--max-parallel-loading-workers N, --ignore-patterns PATTERN..., --use-tqdm-on-load, "
        "--safetensors-prefetch-num-threads N, --safetensors-prefetch-block-size SIZE, "
        "--shuffle-safetensors-files, --release-weight-page-cache, --pt-load-map-location PLACE",
        "each rank reads only its own part of the files that it needs",
    ),
    unneeded(
        "--media-io-kwargs JSON, --mm-encoder-tp-mode MODE, --mm-encoder-attn-backend NAME, "
        "--mm-processor-cache-gb GB, --mm-processor-cache-type TYPE, --skip-mm-profiling, "
        "--disable-mm-preprocessor-cache, --disable-chunked-mm-input, --video-pruning-rate F, "
        "--enable-mm-embeds, --interleave-mm-strings, --mm-shm-cache-max-object-size-mb MB, "
        "--allowed-local-media-path FOLDER, "
        "--encoder-cache-size N, --mm-encoder-attn-dtype TYPE, --mm-processor-device DEVICE, "
        "--mm-hasher-algorithm NAME, --mm-tensor-ipc KIND, --video-pruning-method NAME",
        "Shoal sizes its own work on images, reads no local file, and refuses other media",
    ),
    unneeded(
        "--disable-log-stats, --disable-uvicorn-access-log, --uvicorn-log-level LEVEL, "
        "--disable-access-log-for-endpoints PATHS, --log-level LEVEL, --max-log-len N, "
        "--enable-log-outputs, --log-error-stack, --aggregate-engine-logging, "
        "--enable-server-load-tracking, --enable-mfu-metrics, --kv-cache-metrics, "
        "--logging-config JSON, --enable-log-deltas, --enable-logging-iteration-details, "
        "--cudagraph-metrics, --show-hidden-metrics-for-version VERSION, "
        "--disable-fastapi-docs, --enable-offline-docs, --kv-cache-metrics-sample F, "
        "--enable-layerwise-nvtx-tracing, --ray-workers-use-nsight",
        "Shoal has its own request log, metrics and pages",
    ),
    unneeded(
        "--enable-lora, --max-lora-rank N, --max-cpu-loras N, --lora-dtype TYPE, "
        "--fully-sharded-loras",
        "adapters of any rank share adapter_memory, and are divided among the ranks",
    ),
    unneeded(
        "--trust-request-chat-template, --allow-credentials",
        "a request's own template and a browser's cookies are never taken",
    ),
)

REFUSED = (
    refused(
        "--quantization-config JSON", "--quantization takes int8, int4 or fp8, with no options"
    ),
    refused("--nnodes|-n N", "one command with --ray-address serves every node", but="1"),
    refused("--node-rank|-r N", "one command with --ray-address serves every node", but="0"),
    FlagRow(
        "--data-parallel-size-local|-dpl N",
        "Refused unless it equals `--data-parallel-size`",
        values.local_replicas,
    ),
    refused(
        "--headless, --master-addr HOST, --master-port N, "
        "--data-parallel-address|-dpa HOST, --data-parallel-rpc-port|-dpp N, "
        "--data-parallel-rank|-dpn N, --data-parallel-start-rank|-dpr N, "
        "--data-parallel-hybrid-lb|-dph, --data-parallel-external-lb|-dpe",
        "nodes join a Ray cluster, and one command with --ray-address serves them all",
    ),
    refused("--device-ids IDS", "choose GPUs with CUDA_VISIBLE_DEVICES"),
    refused("--cpu-offload-gb GB", "weights stay on their device", but="0"),
    refused("--kv-offloading-size GB", "give each rank's part as kv_offload's memory", but="0"),
    refused(
        "--kv-transfer-config JSON",
        "there are no connectors; kv_offload has tiers in memory and on disk",
    ),
    refused("--enable-sleep-mode", "a server gives its memory back by --replicas 0:N"),
    FlagRow(
        "--runner KIND, --task KIND, --convert KIND",
        "Refused, but for generating, embedding and scoring, which the checkpoint decides between",
        values.task,
    ),
    refused("--pooler-config JSON", "pooling follows the checkpoint's sentence-transformers files"),
    refused(
        "--load-format FORMAT",
        "Shoal reads transformers' safetensors or PyTorch files",
        but="auto hf safetensors pt mistral fastsafetensors runai_streamer instanttensor",
    ),
    refused(
        "--config-format FORMAT",
        "Shoal reads transformers' config.json",
        but="auto hf mistral",
    ),
    refused(
        "--hf-config-path PATH, --disable-sliding-window",
        "change the config with --hf-overrides",
    ),
    FlagRow("--code-revision REF", "Refused unless it equals `--revision`", values.code_revision),
    refused(
        "--skip-tokenizer-init, --enable-prompt-embeds",
        "a prompt is text or token ids, and a tokenizer that exists is loaded",
    ),
    sets(
        "--logits-processors CLASS...",
        "logits_processors",
        values.registered_code,
        "vLLM's classes are refused; [register](options.md#registered-code) transformers' kind",
    ),
    refused(
        "--return-tokens-as-token-ids, --enable-force-include-usage",
        "each request asks for that itself",
    ),
    refused(
        "--tool-server URL, --tool-strict-level LEVEL, --exclude-tools-when-tool-choice-none",
        "each request brings its tools, and says which are strict",
        but="auto",
    ),
    refused("--watermark-config JSON", "use the option watermarking_config"),
    refused(
        "--additional-config JSON, --worker-cls CLASS, --worker-extension-cls CLASS, "
        "--scheduler-cls CLASS, --weight-transfer-config JSON, --profiler-config JSON",
        "it reaches into vLLM's own code",
    ),
    refused("--response-role ROLE", "the assistant replies", but="assistant"),
    refused(
        "--ssl-ca-certs FILE, --ssl-ciphers LIST, --enable-ssl-refresh",
        "Shoal's TLS takes one certificate and its key; do the rest in a proxy",
    ),
    refused("--ssl-cert-reqs N", "check clients' certificates in a proxy", but="0"),
    FlagRow(
        "--allowed-methods LIST, --allowed-headers LIST",
        'Refused unless it is `["*"]`',
        values.any_allowed,
    ),
    refused(
        "--middleware CLASS, --root-path PATH, --uds PATH",
        "Shoal's server has no such hook; use a proxy",
    ),
)

ROWS = (*TRANSLATED, *NOTED, *REFUSED)
