// All that Python sees of the library. cffi reads this same file, so it has no directives.

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8 } Type;
typedef enum { NO_GATE, SILU, GELU_TANH, CLAMPED, RELU2, SIGMOID } Gate;
typedef enum { KV_FLOATS, KV_INT8, KV_FP8 } KvCode;
typedef enum { OK, OUT_OF_RANGE, PEER_GONE, PEER_LATE } Status;

typedef struct {
    char *data;
    int64_t stride;  // in bytes
    Type type;
} Rows;

typedef enum { NO_CODE, CODE_INT8, CODE_INT4, CODE_E2M1, CODE_E4M3 } Code;
typedef enum { SCALE_FLOAT32, SCALE_BFLOAT16, SCALE_FLOAT16, SCALE_E4M3, SCALE_E8M0 } ScaleType;

// `Grouped` of ../../../formats/grouped.py, laid out as codes.h describes.
typedef struct {
    Code code;
    ScaleType scale_type;
    const char *scales, *zeros;
    int64_t group, groups;  // both 0 for none; the groups cover the padding too
    bool may_round;         // the activations
} Coding;

// Of ../../low_rank/sites.py. A window of 0 is no change.
typedef struct {
    const char *down, *up;
    const int32_t *starts;
    int64_t latents, window;
} LowRank;

// `AdapterBank` of ../../low_rank/bank.py. `token_slots` is null in a step with no adapter.
typedef struct {
    const LowRank *const *table;
    const int32_t *token_slots, *scored_slots;
    int64_t slots, tokens, scored;
    Type type;
} Adapters;

// Laid out as weights.h describes. `scale` and `bias` are padded to whole strips, or null.
typedef struct {
    char *weight;
    const float *scale, *bias;
    int64_t inputs, outputs;
    Type type;  // float32 for codes
    Coding coding;
    const Adapters *adapters;  // or null
    int64_t site;
    // In a `Decoder` it may instead have only its sizes, and these for its outputs in turn.
    const struct Piece *pieces;
    int64_t piece_count;
} Linear;

typedef struct Piece {
    Linear linear;
    const int64_t *columns;  // the input that each of its own is, or null
} Piece;

typedef struct {
    char *keys, *values;
    int64_t block_stride, head_stride;  // in bytes
    int64_t blocks, heads, head_dim, block_size;
    Type type;  // INT8 for either code
    KvCode code;
    float least_key_scale, least_value_scale;
} Cache;

typedef struct {
    const int32_t *positions, *slots, *query_starts, *context_lens, *block_ids, *table_starts;
    int64_t sequences, table_entries;
    const int32_t *rotary_positions, *last_keys;
    bool only_windows;
    const float *additions;  // [addition_count][tokens][hidden]
    int64_t addition_count, addition_period;
} Batch;

typedef struct {
    const int32_t *kv_head_of;
    const float *sinks, *relative_bias;
    int64_t heads, window, causal, reach, latent;  // a window, latent or softcap of 0 is none
    float scale, softcap;
    bool chunked;
} AttentionSpec;

// From here to `Decoder`, the types are those of the same names in the modules of ../../.
// A null pointer stands for None, and widths are in bytes.

typedef struct {
    const float *weight;
    float eps;
} Norm;

typedef struct {
    Norm query_norm, key_norm, value_norm;
    const float *table;
    int64_t positions, width, growth_span;  // a span of 0 is no growth
    float growth_rate;
    bool stores_kv;
} Rotation;

typedef struct {
    Linear linear;
    const int64_t *input_widths, *output_widths;
    Norm norm;
    int64_t norm_span;
} Merge;

typedef struct {
    Norm norm;
    const int64_t *widths;
    int64_t whole, start, count, column;
} SpanningNorm;

typedef struct {
    const SpanningNorm *spanning_norms;
    int64_t spanning_count, group, gates;
    Rotation rotation;
    AttentionSpec spec;
    Cache cache;
} Attention;

typedef struct {
    int64_t routed, chosen, groups, kept_groups, shared;
    bool sigmoid, normalize, shared_gate, weighs_inputs;
    float scale;
    const float *choice_bias, *expert_scales;
} RoutingRule;

typedef struct {
    int32_t *experts;
    float *weights;
    int64_t tokens, slots;
} ExpertChoice;

typedef struct {
    float slope, limit;
} ClampedGate;

// Each expert's outputs start a strip. The gate is the one that its products apply.
typedef struct {
    Linear linear;
    int64_t count, outputs;
    Gate gate;
    ClampedGate clamp;
} ExpertStack;

typedef struct {
    RoutingRule rule;
    Norm norm;  // of the experts' input; the sublayer's `before` is of the router's
    ExpertStack gate_up, down;
} Mixture;

typedef struct {
    Norm norm;
    const float *table;
    int64_t positions, width;
} LatentRotation;

// `LatentAttention` of ../../latent.py. Without a `query_norm` there is no `query_up`.
typedef struct {
    Norm query_norm;
    Linear query_up;
    ExpertStack into_latent, out_of_latent;
    LatentRotation rotation;
    AttentionSpec spec;
    Cache cache;
    int64_t group;
} Latent;

// Of ../../layer_inputs.py. The inputs are float32, and have `rows` rows.
typedef struct {
    Rows inputs;
    int64_t rows;
} GatedInput;

// Of ../../fork.py. The first branch is the sublayer's own body, and the second is a mixture.
// A `SharedBeside` is one too, with no norms after its branches.
typedef struct {
    Norm after_first;
    const struct Sublayer *second;
    Linear gate;  // if it has an output, the sigmoid of that weighs the first branch
} Fork;

typedef struct {
    float *pool;
    int64_t planes, blocks, floats, offset;
} StatePlace;

typedef struct {
    const float *weight, *bias;
    int64_t taps, channels;
    bool silu;
    StatePlace state;
} Convolution;

typedef struct {
    const int32_t *key_head_of;
    const float *rates, *step_bias, *skip;
    int64_t heads, key_heads, key_dim, value_dim;
    float least_step, most_step;
    StatePlace state;
} Recurrence;

// A short convolution has only the first.
typedef struct {
    Convolution convolution;
    Recurrence rule;
    Norm head_norm;
} Recurrent;

typedef enum { ATTENTION, LATENT, MLP, MIXTURE, GATED_INPUT, RECURRENT, SHORT_CONVOLUTION } BodyKind;

// Every body starts with a projection from the hidden state, and ends with one back to it.
// A mixture opens with its router, and has only the widths of `closing`.
typedef struct Sublayer {
    BodyKind kind;
    Norm before, after;
    float gain, scale;
    Linear opening;
    Merge closing;
    Gate gate;            // of an MLP
    Attention attention;  // of attention
    Latent latent;        // of latent attention
    Mixture mixture;      // of a mixture
    Recurrent recurrent;  // of the last two kinds
    GatedInput gated;     // of a gated input, whose `closing` has no widths and is not divided
    Fork fork;
} Sublayer;

typedef struct {
    const Sublayer *sublayers;
    int64_t count, hidden;
    Norm final_norm;
    const int64_t *taps;
    int64_t tap_count, tapped_rows;
    float *tapped;
} Decoder;

// The next two are of ../../encoding.py.
typedef struct {
    const float *weight, *bias;
    float eps;
} LayerNorm;

typedef struct {
    AttentionSpec spec;
    Rotation rotation;
    int64_t head_dim, radius;  // a radius of 0 is none
} WholeAttention;

// Of ../../encoder_pass.py, on one rank and with the exact GELU. `factors` may have no outputs.
typedef struct {
    Linear qkv, output, up, factors, down;
    WholeAttention attention;
    LayerNorm attention_norm, mlp_norm;
} EncoderLayer;

typedef struct {
    const EncoderLayer *layers;
    int64_t count;
    bool norms_residual, first_only;
} Encoder;

typedef struct {
    double temperature, top_k, top_p, min_p;
} Filter;

// One rank's view of the memory that its group shares.
typedef struct {
    char *segment;
    const int32_t *links;  // sockets that hang up when a peer dies
    int64_t link_count, rank, size, rounds;
    double timeout_s, extra_spin_s;
} Group;

// The kernels of one instruction set, which shoal_routines_avx2() and its like return.
typedef struct {
    int64_t (*packed_bytes)(const Linear *linear);
    // The weight starts as zeros, and `first` is the first output of a strip.
    void (*pack)(int threads, const Linear *linear, int64_t first, Rows *rows, int64_t count);
    void (*linear)(int threads, const Linear *linear, Gate gate, Rows *x, int64_t rows, Rows *out);
    void (*route)(int threads, const RoutingRule *rule, const float *logits,
                  const ExpertChoice *choice);
    Status (*grouped_linear)(int threads, const ExpertStack *stack, const ExpertChoice *choice,
                             Rows *x, int64_t rows, Rows *out);
    void (*mix)(int threads, const ExpertChoice *choice, const float *x, int64_t width, float *out);
    Status (*weight_rows)(int threads, const Linear *linear, const int64_t *ids, int64_t count,
                          float *out);
    void (*rms_norm)(float *x, int64_t rows, int64_t width, const Norm *norm, float *out);
    void (*gelu_tanh)(int threads, const float *x, int64_t count, float *out);
    void (*gelu)(int threads, float *x, int64_t count);
    void (*add_layer_norm)(int threads, float *x, const float *update, int64_t rows, int64_t width,
                           const LayerNorm *norm, float *out);
    Status (*attend_whole)(int threads, const WholeAttention *attention, const int32_t *starts,
                           int64_t texts, const float *qkv, int64_t tokens, float *out);
    Status (*encode)(int threads, const Encoder *encoder, const int32_t *starts, int64_t texts,
                     float *states, int64_t tokens, float *out);
    void (*soft_cap)(int threads, float *x, int64_t count, float cap);
    Status (*write_kv)(int threads, const Cache *cache, const int32_t *slots, int64_t tokens,
                       Rows *keys, Rows *values);
    Status (*rotate_and_write)(int threads, const Attention *attention, const Batch *batch,
                               float *qkv, int64_t tokens);
    // All the rows are float32. `queries` lack only their ends.
    Status (*rotate_and_write_latent)(int threads, const LatentRotation *rotation,
                                      const Cache *cache, const Batch *batch, Rows *turning,
                                      Rows *keys, Rows *queries, int64_t tokens, int64_t heads);
    Status (*attend)(int threads, const Cache *cache, const AttentionSpec *spec, const Batch *batch,
                     Rows *queries, int64_t tokens, Rows *out);
    void (*gate)(int threads, Gate gating, Rows *x, Rows *gates, int64_t rows, int64_t width,
                 float *out);
    Status (*convolve)(int threads, const Convolution *convolution, const Batch *batch, Rows *x,
                       int64_t tokens, float *out);
    Status (*recur)(int threads, const Recurrence *rule, const Batch *batch, float *qkv, Rows *steps,
                    int64_t tokens, float *out);
    Status (*decode)(int threads, const Decoder *decoder, Group *group, const Batch *batches,
                     int64_t groups, float *embeddings, int64_t tokens, const int32_t *scored,
                     int64_t count, float *out);
    void (*warp)(int threads, float *scores, int64_t rows, int64_t width, const Filter *filters);
    void (*keep_allowed)(int threads, float *scores, int64_t width, const int64_t *rows,
                         int64_t count, const uint32_t *masks, int64_t words);
    void (*pick)(int threads, float *scores, int64_t rows, int64_t width, const double *uniforms,
                 int64_t *tokens);
} Routines;

// processor.c

bool shoal_can_run(const char *isa);
bool shoal_suits(const char *isa);

// collective.c

int64_t shoal_segment_bytes(int64_t size);
// Every rank adds in rank order, and so gets the same bits.
Status shoal_all_reduce(Group *group, float *x, int64_t count);
// Rank r gives `rows` rows of `widths[r]` bytes. Ranks with a `joined` get them side by side.
Status shoal_gather(Group *group, const char *own, int64_t rows, const int64_t *widths,
                    char *joined);
