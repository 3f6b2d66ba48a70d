// A tile of keys or values, copied out of the cache, and attention's two products with it.
//
// A tile is made of 32-bit words. A word is a float32, or, where the processor multiplies them
// twice as fast, the bfloat16 of two neighbouring terms of the sum.
#pragma once

#include "cache.h"

INLINE int terms_per_word(const Cache *cache) {
#ifdef USE_AVX512_BF16
    if (cache->type == BFLOAT16) return 2;
#endif
    return (void)cache, 1;
}

// Set LANES terms of a row, from term `at` on, that is to multiply a tile.
INLINE void store_terms(int per_word, float *row, int64_t at, vec x) {
    if (per_word == 2)
        store_as(BFLOAT16, (char *)row + 2 * at, x);
    else
        store(row + at, x);
}

// Widen [rows][width] to float32, with `stride` between the rows.
INLINE void widen_fixed(Type type, float *to, int64_t stride, const char *from, int64_t rows,
                        int64_t width, Lookahead *ahead) {
    uint32_t done = ahead->done;
    const int64_t size = size_of(type);
    if (width == RUN && rows % 4 == 0) {
        for (int64_t row = 0; row < rows; row += 4) {
            fetch_line(ahead, &done);
            EVERY(i, 4 * RUN, LANES)
                store(to + (row + i / RUN) * stride + i % RUN,
                      load_as(type, from + (row * RUN + i) * size));
        }
    } else {
        for (int64_t row = 0; row < rows; row++, to += stride, from += width * size) {
            int64_t at = 0;
            for (; at + 4 * RUN <= width; at += 4 * RUN) {
                fetch_line(ahead, &done);
                EVERY(i, 4 * RUN, LANES) store(to + at + i, load_as(type, from + (at + i) * size));
            }
            for (; at < width; at += LANES)
                store_some(FLOAT32, to + at, load_some(type, from + at * size, width - at),
                           width - at);
        }
    }
    ahead->done = done;
}

#ifdef USE_AVX512_BF16
// Word i has the halves i + `first` and i + `second`, of the 64 that `a` and then `b` hold.
INLINE vec interleaved(vec a, vec b, int first, int second) {
    const uvec places = (uvec) __builtin_convertvector(lane_numbers(), ivec) * 0x10001;
    return (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(places + (first | second << 16)),
                                          (__m512i)b);
}

// `pair_rows` for the usual shapes, at the speed of a copy. Returns whether this was one.
INLINE bool pair_whole_rows(float *to, int64_t stride, const char *from, int64_t rows,
                            int64_t width, Lookahead *ahead) {
    uint32_t done = ahead->done;
    if (width == LANES) {
        for (int64_t row = 0; row < rows; row += 2, to += stride, from += sizeof(vec)) {
            fetch_line(ahead, &done);
            store(to, interleaved(load(from), load(from), 0, LANES));
        }
    } else if (width % (2 * LANES) == 0) {
        for (int64_t row = 0; row < rows; row += 2, to += stride, from += 4 * width)
            for (int64_t at = 0; at < width; at += 2 * LANES) {
                const vec even = load(from + 2 * at), odd = load(from + 2 * (width + at));
                fetch_line(ahead, &done);
                EVERY(i, 2 * LANES, LANES) store(to + at + i, interleaved(even, odd, i, 32 + i));
            }
    } else {
        return false;
    }
    ahead->done = done;
    return true;
}
#endif

// Pair up the rows of a bfloat16 [rows][width]. Those outside `first` to `end` count as zeros.
static void pair_rows(float *to, int64_t stride, const char *from, int64_t first, int64_t end,
                      int64_t width, Lookahead *ahead) {
#ifdef USE_AVX512_BF16
    if (!first && pair_whole_rows(to, stride, from, end & -2, width, ahead)) first = end & -2;
#endif
    uint32_t done = ahead->done, words = 0;
    for (int64_t row = first & -2; row < end; row += 2)
        for (int64_t at = 0; at < width; at += LANES) {
            const char *even = from + 2 * (row * width + at), *odd = even + 2 * width;
            uvec low = {0}, high = {0};
            if (row >= first) low = (uvec)load_some(BFLOAT16, even, width - at) >> 16;
            if (row + 1 < end) high = (uvec)load_some(BFLOAT16, odd, width - at);
            store_some(FLOAT32, to + row / 2 * stride + at, (vec)(low | high), width - at);
            if (words++ % 2) fetch_line(ahead, &done);
        }
    ahead->done = done;
}

typedef float quad __attribute__((vector_size(16)));

// Four columns of `from` become four rows of a tile of keys.
INLINE void transpose_quads(float *to, const float *from) {
    quad r[4];
    EACH(i, 4) memcpy(&r[i], from + i * LANES, sizeof(quad));
    EACH(half, 2) {
        const int a = 2 * half, b = a + 1;
        const quad upper = {r[0][a], r[1][a], r[0][b], r[1][b]};
        const quad lower = {r[2][a], r[3][a], r[2][b], r[3][b]};
        const quad rows[] = {{upper[0], upper[1], lower[0], lower[1]},
                             {upper[2], upper[3], lower[2], lower[3]}};
        EACH(i, 2) memcpy(to + (a + i) * KEY_TILE, &rows[i], sizeof(quad));
    }
}

// From [tokens][width] to [width][KEY_TILE]. Tokens come in fours, and up to three more rows of the
// tile are written.
INLINE void transpose_fixed(Type type, float *to, const char *from, int64_t tokens, int64_t width,
                            Lookahead *ahead) {
    uint32_t done = ahead->done;
    for (int64_t at = 0; at < width; at += LANES)
        for (int64_t token = 0; token < tokens; token += 4) {
            float wide[4 * LANES];
            fetch_line(ahead, &done);
            EACH(i, 4) {
                const char *source = from + ((token + i) * width + at) * size_of(type);
                store(wide + i * LANES, load_some(type, source, width - at));
            }
            EVERY(i, LANES, 4)
                if (at + i < width) transpose_quads(to + (at + i) * KEY_TILE + token, wide + i);
        }
    ahead->done = done;
}

static void transpose_run(const Cache *cache, float *to, const char *from, Lookahead *ahead) {
    const int64_t run = run_length(cache), words = cache->head_dim / terms_per_word(cache);
    if (cache->type == FLOAT32 || terms_per_word(cache) == 2)  // a pair of terms moves as one word
        transpose_fixed(FLOAT32, to, from, run, words, ahead);
    else if (cache->type == BFLOAT16)
        transpose_fixed(BFLOAT16, to, from, run, words, ahead);
    else
        transpose_fixed(FLOAT16, to, from, run, words, ahead);
}

// Codes [tokens][dim] to float32, with `stride` between the rows.
INLINE void widen_values(KvCode code, float *to, int64_t stride, const char *from,
                         const float *scales, int64_t tokens, int64_t dim, Lookahead *ahead) {
    uint32_t done = ahead->done;
    for (int64_t token = 0; token < tokens; token++, to += stride, from += dim) {
        const vec scale = splat(scales[token] * code_unit(code));
        int64_t at = 0;
        for (; at + 4 * RUN <= dim; at += 4 * RUN) {
            fetch_line(ahead, &done);
            EVERY(i, 4 * RUN, 2 * LANES) store_widened(code, to + at + i, from + at + i, scale);
        }
        for (; at + 2 * LANES <= dim; at += 2 * LANES)
            store_widened(code, to + at, from + at, scale);
        if (at < dim) widen_few(code, to + at, from + at, dim - at, scales + token, 0);
    }
    ahead->done = done;
}

// Codes [dim][tokens] to [dim][KEY_TILE].
INLINE void widen_keys(KvCode code, float *to, const char *from, const float *scales,
                       int64_t tokens, int64_t dim, Lookahead *ahead) {
    uint32_t done = ahead->done;
    int64_t row = 0;
    if (tokens == RUN) {
        vec factors[RUN / LANES], wide[2];
        EACH(v, RUN / LANES) factors[v] = load(scales + v * LANES) * code_unit(code);
        for (; row + 4 <= dim; row += 4) {
            fetch_line(ahead, &done);
            EVERY(i, 4 * RUN, LANES) {
                if (i % (2 * LANES) == 0) widen_codes(code, from + row * RUN + i, wide);
                store(to + (row + i / RUN) * KEY_TILE + i % RUN,
                      wide[i / LANES % 2] * factors[i % RUN / LANES]);
            }
        }
    }
    for (; row < dim; row++)
        for (int64_t at = 0; at < tokens; at += 2 * LANES)
            widen_few(code, to + row * KEY_TILE + at, from + row * tokens + at,
                      MIN(tokens - at, 2 * LANES), scales + at, 1);
    ahead->done = done;
}

INLINE void widen_run(KvCode code, const Cache *cache, bool keys, float *to, int64_t stride,
                      const char *from, const float *scales, Lookahead *ahead) {
    const int64_t run = run_length(cache), dim = cache->head_dim;
    if (!keys) {
        widen_values(code, to, stride, from, scales, run, dim, ahead);
    } else if (cache->keys != cache->values) {
        widen_keys(code, to, from, scales, run, dim, ahead);
    } else {
        float rows[4 * dim];
        for (int64_t token = 0; token < run; token += 4) {
            widen_values(code, rows, dim, from + token * dim, scales + token, 4, dim, ahead);
            transpose_fixed(FLOAT32, to + token, (char *)rows, 4, dim, ahead);
        }
    }
}

static void read_codes(const Cache *cache, bool keys, const Span *span, int position, float *to,
                       int64_t stride, Lookahead *ahead) {
    const char *stored = keys ? cache->keys : cache->values;
    const char *from = stored + run_offset(cache, span, position);
    const float *scales = (const float *)(stored + run_scales_offset(cache, span, position));
    if (cache->code == KV_INT8)
        widen_run(KV_INT8, cache, keys, to, stride, from, scales, ahead);
    else
        widen_run(KV_FP8, cache, keys, to, stride, from, scales, ahead);
}

// Copy a span out: keys to [head_dim][KEY_TILE], or values to [KEY_TILE][stride]. Whole
// runs are copied, so the caller must ignore what lies outside the span, which may be anything.
static void read_span(const Cache *cache, bool keys, const Span *span, float *tile, int64_t stride,
                      Lookahead *ahead) {
    const int64_t run = run_length(cache), dim = cache->head_dim;
    const int64_t rows = keys ? dim : run, width = keys ? run : dim;
    for (int at = span->from & -run; at < span->to; at += run) {
        const char *from = (keys ? cache->keys : cache->values) + run_offset(cache, span, at);
        float *to = tile + (keys ? at % KEY_TILE : at % KEY_TILE / terms_per_word(cache) * stride);
        if (cache->code)
            read_codes(cache, keys, span, at, to, stride, ahead);
        else if (keys && cache->keys == cache->values)
            transpose_run(cache, to, from, ahead);
        else if (terms_per_word(cache) == 2 && keys)
            pair_rows(to, stride, from, 0, rows, width, ahead);
        else if (terms_per_word(cache) == 2)
            pair_rows(to, stride, from, MAX(span->from - at, 0), MIN(span->to - at, run), width,
                      ahead);
        else if (cache->type == FLOAT32)
            widen_fixed(FLOAT32, to, stride, from, rows, width, ahead);
        else if (cache->type == BFLOAT16)
            widen_fixed(BFLOAT16, to, stride, from, rows, width, ahead);
        else
            widen_fixed(FLOAT16, to, stride, from, rows, width, ahead);
    }
}

// out = out * rescale + a @ b, or just a @ b without `rescale`. All are row-major, and sizes count
// words.
typedef struct {
    float *out;
    const float *rescale, *a, *b;
    int64_t out_stride, a_stride, depth;  // b's rows are as long as out's
    Lookahead *ahead;
} SmallProduct;

INLINE void add_terms(int per_word, int rows, int vectors, vec sums[][4], const float *a,
                      int64_t a_stride, const float *b) {
    if (rows < vectors) {  // holding the factors takes a register less, which AVX2 needs
        vec factors[3];
        EACH(r, rows) factors[r] = splat_word(a + r * a_stride);
        EACH(v, vectors) {
            const vec terms = load(b + v * LANES);
            EACH(r, rows) sums[r][v] = add_products(per_word, sums[r][v], factors[r], terms);
        }
        return;
    }
    EACH(r, rows) {
        vec factor = splat_word(a + r * a_stride);
        EACH(v, vectors)
            sums[r][v] = add_products(per_word, sums[r][v], factor, load(b + v * LANES));
    }
}

INLINE void multiply_columns(int per_word, int rows, int vectors, const SmallProduct *p,
                             int64_t row, int64_t column) {
    vec sums[6][4];
    float *out = p->out + row * p->out_stride + column;
    EACH(r, rows)
        EACH(v, vectors) {
            sums[r][v] = splat(0);
            if (p->rescale)
                sums[r][v] = load(out + r * p->out_stride + v * LANES) * p->rescale[row + r];
        }
    const float *a = p->a + row * p->a_stride, *b = p->b + column;
    uint32_t fetched = p->ahead->done;
    int64_t k = 0;
    for (; k < p->depth && fetched < p->ahead->lines; k++, b += p->out_stride) {
        EACH(term, per_word) fetch_line(p->ahead, &fetched);
        add_terms(per_word, rows, vectors, sums, a + k, p->a_stride, b);
    }
    p->ahead->done = fetched;
    for (; k < p->depth; k++, b += p->out_stride)
        add_terms(per_word, rows, vectors, sums, a + k, p->a_stride, b);
    EACH(r, rows)
        EACH(v, vectors) store(out + r * p->out_stride + v * LANES, sums[r][v]);
}

INLINE void multiply_rows(int per_word, int rows, const SmallProduct *p, int64_t row) {
    int64_t column = 0;
    if (rows * 4 <= ACCUMULATORS)
        for (; column + 4 * LANES <= p->out_stride; column += 4 * LANES)
            multiply_columns(per_word, rows, 4, p, row, column);
    for (; column < p->out_stride; column += 2 * LANES)
        multiply_columns(per_word, rows, 2, p, row, column);
}

INLINE void multiply_words(int per_word, int64_t rows, const SmallProduct *p) {
    for (int64_t row = 0; row < rows; row += 6) {
        switch (MIN(rows - row, 6)) {
            case 1: multiply_rows(per_word, 1, p, row); break;
            case 2: multiply_rows(per_word, 2, p, row); break;
            case 3: multiply_rows(per_word, 3, p, row); break;
            case 4: multiply_rows(per_word, 4, p, row); break;
            case 5: multiply_rows(per_word, 5, p, row); break;
            case 6: multiply_rows(per_word, 6, p, row); break;
        }
    }
}

static __attribute__((noinline)) void multiply_small(const Cache *cache, int64_t rows,
                                                     SmallProduct p) {
    if (terms_per_word(cache) == 2)
        multiply_words(2, rows, &p);
    else
        multiply_words(1, rows, &p);
}
