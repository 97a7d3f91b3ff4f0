//! Other servers' flags, and what each comes to here. None may have the name of one of `serve`'s own.

use crate::args::TENSOR_PARALLEL;

pub enum Rule {
    /// Our flag with the same value, or nothing for the values that mean "the default".
    Renamed(&'static str, &'static [&'static str]),
    /// A switch, and our argument that says the same.
    Becomes(&'static str),
    /// It takes one value, and more than a new name to translate.
    Translated,
    /// It cannot change the output here, and why it means nothing.
    Ignored(&'static str),
    /// It changes the output or who can read it: the values that ask for what Spillway does anyway, and what that is.
    Only(&'static [&'static str], &'static str),
}

use Rule::*;

/// Each row has flags between spaces. One that takes a value ends in `=`, one that may in `?`, and one that takes
/// several in `+`.
pub const TABLE: &[(&str, Rule)] = &[
    // The model.
    ("--model-path= -m= -hf= -hfr= --hf-repo=", Renamed("model", &[])),
    ("-a= --alias=", Translated),
    ("--models-max=", Renamed("max-loaded-models", &[])),
    ("--sleep-idle-seconds=", Renamed("idle-unload", &["-1"])),
    ("-hff= --hf-file=", Only(&[], "name the file after a colon, as in --model OWNER/NAME:FILE")),
    ("--revision=", Only(&["main"], "`spillway pull --revision` fetches it, and prints the name for --model")),
    ("--download-dir=", Only(&[], "HF_HUB_CACHE says where models are kept")),
    ("-hft= --hf-token=", Only(&[], "HF_TOKEN holds the hub's token")),
    ("--offline", Only(&[], "HF_HUB_OFFLINE=1 forbids downloads")),
    ("--models-preset=", Only(&[], "--config takes each model's settings, in TOML")),
    (
        "--model-source=",
        Only(&["huggingface"], "models come from the Hugging Face hub, or the mirror that HF_ENDPOINT names"),
    ),
    (
        "--hf-overrides= --override-kv= --rope-scaling= --rope-scale= --rope-freq-base= --yarn-orig-ctx=",
        Only(&["{}"], "the model's config.json is used as it is, so change that in a copy of its folder"),
    ),
    ("--tokenizer=", Only(&[], "the tokenizer is the one in the model's folder or GGUF file")),
    ("--dummy-weight --load-format=", Only(&["auto"], "the checkpoint's weights are always loaded")),
    (
        "--dtype=",
        Only(&["auto", "bfloat16"], "weights keep the checkpoint's format, which `spillway convert` can change"),
    ),
    ("--online-quant=", Only(&["off"], "weights are not quantized as they load, but by `spillway convert`")),
    (
        "--quantization= -q=",
        Only(
            &[
                "awq",
                "awq_marlin",
                "gptq",
                "gptq_marlin",
                "compressed-tensors",
                "modelopt",
                "modelopt_fp4",
                "mxfp4",
                "gguf",
            ],
            "the checkpoint says how it is quantized, and `spillway convert` can change that",
        ),
    ),
    (
        "--lora= --lora-scaled= --enable-lora --lora-modules+",
        Only(&[], "`spillway convert --lora` merges an adapter into its model"),
    ),
    ("--trust-remote-code", Ignored("no code from a model's folder is ever run")),
    ("--online-quant-modules=", Ignored("weights keep the checkpoint's format")),
    (
        "--ple-backend= --ple-prefetch= --swa-decoder-replay=",
        Ignored("it tunes FreeToken's own code for one family of models"),
    ),
    // Sizes.
    ("-c= --ctx-size=", Renamed("max-model-len", &["0"])),
    ("--gpu-memory-utilization=", Renamed("memory-ratio", &[])),
    ("--max-num-seqs= -np= --parallel=", Renamed("max-running-requests", &["-1"])),
    ("--max-extend-length= --max-num-batched-tokens= -ub= --ubatch-size=", Renamed("max-prefill-length", &[])),
    ("-t= --threads=", Renamed("moe-cpu-threads", &["-1"])),
    ("--num-pages= --page-size=", Translated),
    ("-b= --batch-size= --block-size=", Ignored("steps and KV pages are sized to fit; see --max-prefill-length")),
    ("-tb= --threads-batch= --threads-http= --numa=", Ignored("--moe-cpu-threads is the only setting for threads")),
    ("--kv-reserve-tokens=", Ignored("memory moves between the KV cache and the expert cache as needed")),
    (
        "-ctk= --cache-type-k= -ctv= --cache-type-v=",
        Only(&["auto", "f16", "bf16"], "--kv-cache-dtype fp8 gives keys and values 8 bits"),
    ),
    // Devices and experts.
    ("--gpu= -mg= --main-gpu= -ngl= --gpu-layers= --n-gpu-layers=", Translated),
    ("--moe-backend=", Renamed("moe-strategy", &[])),
    ("-cmoe --cpu-moe", Becomes("--moe-strategy=cpu")),
    ("-pp=", Renamed("pipeline-parallel-size", &[])),
    ("-dev=", Only(&[], "--device takes cpu, cuda:N or hip:N")),
    ("--data-parallel-size= -dp=", Only(&["1"], "--device starts a replica on each device that it lists")),
    (
        "--tensor-parallel-size= --tp-size= -tp= --disable-pynccl --enable-expert-parallel -sm= --split-mode= -ts= --tensor-split=",
        Ignored(TENSOR_PARALLEL),
    ),
    (
        "-ncmoe= --n-cpu-moe= --cpu-offload-gb= -fit? --fit?",
        Ignored("the experts that do not fit stay in host memory; --vram-limit leaves room on the GPU"),
    ),
    ("--mlock --mmap --no-mmap", Ignored("the memory plan says what is pinned or mapped; see --override-tensor")),
    ("--moe-cache-auto", Ignored("the expert cache is sized to fit unless a size is given")),
    ("--moe-cache-scope= --moe-cache-split= --moe-cache-policy=", Ignored("all layers share one expert cache")),
    ("--moe-bank-profile= --moe-hot-frac=", Ignored("experts are placed by their use while serving")),
    (
        "--moe-cpu-layers= --moe-hybrid-max-fetch=",
        Ignored("misses are split between the bus and the CPU by their measured rates"),
    ),
    ("--moe-locked-fetch= --moe-locked-max-fetch=", Ignored("the CPU computes the missed experts that are not pinned")),
    (
        "--disable-moe-prefill-overlap --moe-prefill-hit-d2d",
        Ignored("prefill copies only the experts that the cache lacks"),
    ),
    ("--moe-skip-minw=", Only(&["0", "0.0"], "every routed expert is computed")),
    ("--moe-skip-keep=", Ignored("every routed expert is computed")),
    ("--expert-load= --moe-disk-tier= --moe-ram-budget=", Ignored("experts are loaded into host memory in one way")),
    ("--embed-weights=", Ignored("the memory plan places the embedding")),
    // Steps.
    ("--cache-type=", Translated),
    ("--no-enable-prefix-caching --no-cache-prompt", Becomes("--no-prefix-cache")),
    ("--enable-prefix-caching --cache-prompt --cache-reuse=", Ignored("prefix caching is on by default")),
    (
        "--swap-space= -cram= --cache-ram=",
        Ignored("--prefix-cache-ram says how much host memory keeps evicted prefixes"),
    ),
    ("--enable-special-token-ckpt", Ignored("prefixes are always reusable up to turns and tool calls")),
    (
        "--enable-chunked-prefill -cb --cont-batching -kvu --kv-unified",
        Ignored("requests always share steps and the KV cache"),
    ),
    ("--context-shift", Only(&[], "a reply ends where the context does")),
    ("--no-context-shift", Ignored("a reply always ends where the context does")),
    (
        "--attention-backend= --attn= --nvfp4-backend= --quant-backend= -fa? --flash-attn?",
        Ignored("kernels are chosen by trying them; see --disable-kernels"),
    ),
    (
        "--cuda-graph-max-bs= --graph= --scheduler-stream= --enforce-eager --async-scheduling --no-warmup",
        Ignored("the worker decides how steps are launched"),
    ),
    ("--speculative-algorithm=", Translated),
    ("--speculative-num-steps=", Renamed("draft-tokens", &[])),
    ("--speculative-draft-model-path= -md= --model-draft=", Renamed("draft-model", &[])),
    ("--speculative-token-map=", Ignored("it tunes FreeToken's own drafting; see --speculation")),
    (
        "--speculative-config= --spec-type=",
        Ignored("drafts come from prompt lookup and the model's head; see --speculation"),
    ),
    // Requests.
    ("--temp=", Renamed("temperature", &[])),
    ("--repeat-penalty=", Renamed("repetition-penalty", &[])),
    ("-n= --predict= --n-predict=", Renamed("max-output-tokens", &["-1", "-2"])),
    ("--chat-template-file=", Renamed("chat-template", &[])),
    (
        "--generation-config= --override-generation-config=",
        Only(&["auto"], "--temperature and the like set the sampling defaults"),
    ),
    ("-s= --seed=", Only(&["-1"], "each request has its own `seed`")),
    (
        "--chat-template-kwargs= --reasoning-budget= -rea= --reasoning=",
        Only(&["auto", "-1"], "each request has its own `reasoning_effort` and `chat_template_kwargs`"),
    ),
    (
        "--reasoning-format=",
        Only(&["auto", "deepseek"], "reasoning comes apart from the answer, unless --reasoning-parser is off"),
    ),
    ("--anthropic-inline-system=", Only(&["auto"], "the chat template decides where a late system message can go")),
    (
        "--jinja --enable-auto-tool-choice",
        Ignored("the model's chat template is always used, and its tool calls are read"),
    ),
    ("-mm=", Renamed("mmproj", &[])),
    ("--no-mmproj", Becomes("--text-model-only")),
    (
        "--mm-disable+ --mm-encoder-weights= --mm-embed-cache-device= --mm-processor-kwargs= \
         --image-min-tokens= --image-max-tokens= --allowed-local-media-path=",
        Ignored(
            "images have fixed limits and come only in requests; see --text-model-only and --allowed-media-domains",
        ),
    ),
    ("--embedding --embeddings --rerank --reranking --runner= --task=", Ignored("a model's files say what it is for")),
    ("--pooling=", Only(&[], "the model's 1_Pooling/config.json says how it pools")),
    // The server.
    ("--cors-origins=", Translated),
    ("--allowed-origins=", Only(&[], "--allow-origin takes origins between commas")),
    ("-to= --timeout=", Renamed("client-timeout", &[])),
    ("-v --verbose", Becomes("--log-level=debug")),
    (
        "--ssl-keyfile= --ssl-certfile= --ssl-key-file= --ssl-cert-file=",
        Only(&[], "the API has no TLS of its own; put a proxy before it, as docs/security.md explains"),
    ),
    ("--no-webui --no-ui", Ignored("the console is always served, and needs the API key for all that it shows")),
    ("--num-tokenizer= --tokenizer-count=", Ignored("the gateway does the tokenizing")),
    (
        "--decode-log-interval= --moe-collect-stats --enable-timings-report --metrics --disable-log-stats",
        Ignored("the figures are in /metrics and the console"),
    ),
    ("--disable-log-requests", Ignored("prompts are never logged; see --log-level")),
    ("--shell-mode", Ignored("`spillway chat` talks to this server")),
    ("--enable-cache-report --enable-prompt-tokens-details", Ignored("usage always counts cached tokens")),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    None,
    One,
    Optional,
    Several,
}

/// Every flag, with its dashes.
pub fn flags() -> impl Iterator<Item = (&'static str, Values, &'static Rule)> {
    TABLE.iter().flat_map(|(flags, rule)| {
        flags.split(' ').map(move |flag| match flag.split_at(flag.len() - 1) {
            (name, "=") => (name, Values::One, rule),
            (name, "?") => (name, Values::Optional, rule),
            (name, "+") => (name, Values::Several, rule),
            _ => (flag, Values::None, rule),
        })
    })
}

/// vLLM takes underscores for dashes.
pub fn find(given: &str) -> Option<(&'static str, Values, &'static Rule)> {
    let given = given.replace('_', "-");
    flags().find(|(name, ..)| *name == given)
}
