// The inner loop of an integer product on Intel's matrix unit. Included by integer_tile.h.
//
// It gives the bits that VNNI does, so thin tiles can go there. Registers are used as in amx.h.
#pragma once

INLINE void unpack_span(Code code, const CodedStrip *s, const Tile *tile, int64_t first,
                        int64_t count, uint32_t codes[][STRIP]) {
    for (int64_t step = first / STEP; step < (first + count) / STEP; step++) {
        const char *words = s->words + place_of_step(code, s->plane, step, CACHE_LINE);
        const char *later = tile->ahead + place_of_step(code, s->plane, step, tile->step);
        const int parts = codes_per_word(code) / 4;
        EACH(dot, STEP / 4)
            EVERY(column, STRIP, LANES) {
                const int64_t at = place_in_step(s->plane, dot / parts, column);
                if (dot % parts == 0) prefetch(later + at);
                store(&codes[dot][column],
                      (vec)dot_operand(code, (uvec)load(words + at), dot % parts));
            }
        codes += STEP / 4;
    }
}

// Rows beyond `rows` hold anything, and only spoil sums that nobody reads.
static void add_integers_on_matrix_unit(int rows, const CodedStrip *s, const Rounding *rounding,
                                        const Tile *tile, float out[][STRIP]) {
    // Past a short span the codes stay 0, so it does not matter what they meet.
    _Alignas(CACHE_LINE) uint32_t codes[HALF][STRIP] = {0};
    _Alignas(CACHE_LINE) int32_t sums[TILE_ROWS][STRIP];
    const int64_t stride = span_bytes(s->code), count = rounding->span;
    for (int64_t first = 0; first < rounding->spans * count; first += count) {
        const char *spans = tile->x + first / count * TILE_ROWS * stride;
        switch (s->code) {
            case CODE_INT8: unpack_span(CODE_INT8, s, tile, first, count, codes); break;
            case CODE_INT4: unpack_span(CODE_INT4, s, tile, first, count, codes); break;
            default: unpack_span(CODE_E2M1, s, tile, first, count, codes); break;
        }
        settle_memory(codes);
        _tile_loadd(6, &codes[0][0], sizeof codes[0]);
        _tile_loadd(7, &codes[0][HALF], sizeof codes[0]);
        for (int row = 0; row < rows; row += HALF) {
            _tile_zero(0);
            _tile_zero(1);
            _tile_loadd(4, spans + row * stride + sizeof(RoundedSpan), stride);
            _tile_dpbsud(0, 4, 6);
            _tile_dpbsud(1, 4, 7);
            _tile_stored(0, &sums[row][0], sizeof sums[0]);
            _tile_stored(1, &sums[row][HALF], sizeof sums[0]);
        }
        settle_memory(sums);
        const int64_t at = first / s->group * STRIP;
        for (int r = 0; r < rows; r++) {
            const RoundedSpan *span = span_at(s->code, spans, r);
            EVERY(column, STRIP, LANES) {
                const ivec dots = (ivec)load(&sums[r][column]) + span->first_sum;
                add_span(load(s->scales + at + column) * splat(span->scale),
                         dot_result(s->code, dots), &out[r][column]);
            }
        }
    }
}
