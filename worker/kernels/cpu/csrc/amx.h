// The inner loop of a bfloat16 product on Intel's matrix unit. Included by tile.h.
//
// A chunk of staged rows and a chunk of a strip are already laid out as the unit wants them.
// Registers 0 to 3 hold sums, 4 and 5 hold 16 rows each, and 6 and 7 hold 16 columns each.
#pragma once

enum { HALF = 16, REGISTER_ROW_BYTES = 64 };

// Other libraries set the registers' shapes too, so each task sets them afresh.
static void claim_matrix_unit(void) {
    static const _Alignas(CACHE_LINE) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

static void release_matrix_unit(void) { _tile_release(); }

// GCC does not know that loading a register reads memory.
INLINE void settle_memory(const void *used) { __asm__ volatile("" : : "r"(used) : "memory"); }

// Rows beyond `rows` hold anything, and only spoil sums that nobody reads.
static void multiply_on_matrix_unit(int rows, const Tile *tile, float out[][STRIP]) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t chunk = 0; chunk < tile->chunks; chunk++) {
        const char *x = tile->x + chunk * TILE_ROWS * REGISTER_ROW_BYTES;
        // A chunk is one line of each plane.
        const char *left = tile->strip + chunk * CACHE_LINE, *right = left + tile->plane;
        const int64_t stride = 2 * tile->plane;
        for (int plane = 0; plane < plane_count(BFLOAT16); plane++)
            prefetch(tile->ahead + chunk * tile->step + plane * tile->plane);
        settle_memory(left);
        _tile_loadd(4, x, REGISTER_ROW_BYTES);
        _tile_loadd(6, left, stride);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, right, stride);
        _tile_dpbf16ps(1, 4, 7);
        if (rows > HALF) {
            _tile_loadd(5, x + HALF * REGISTER_ROW_BYTES, REGISTER_ROW_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        settle_memory(left);
    }
    _tile_stored(0, &out[0][0], sizeof out[0]);
    _tile_stored(1, &out[0][HALF], sizeof out[0]);
    if (rows > HALF) {
        _tile_stored(2, &out[HALF][0], sizeof out[0]);
        _tile_stored(3, &out[HALF][HALF], sizeof out[0]);
    }
    settle_memory(out);
}
