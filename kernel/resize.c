/* Antialiased bilinear resizing of RGB in fixed point: down the columns first, then along each row. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#if defined(__x86_64__) && !defined(ANYREC_PLAIN_C)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

/* Output i is the sum over `taps` inputs from starts[i], times weights[i * taps ...], shifted down by `bits`. */
typedef struct {
    int taps, bits;
    int *starts;
    int16_t *weights;
} Filter;

static int round_up(int value, int step) { return (value + step - 1) / step * step; }

/* Taps are padded with zero weights to a multiple of `group`, and outputs to a multiple of four. */
static bool make_filter(Filter *filter, int size, int new_size, int group, bool mirror) {
    double scale = (double)size / new_size, radius = scale > 1 ? scale : 1, largest = 0;
    int taps = filter->taps = round_up((int)ceil(2 * radius), group);
    size_t outputs = round_up(new_size, 4);
    double *exact = calloc(outputs * taps, sizeof *exact);
    filter->starts = calloc(outputs, sizeof *filter->starts);
    filter->weights = calloc(outputs * taps, sizeof *filter->weights);
    bool made = exact && filter->starts && filter->weights;
    for (int i = 0; made && i < new_size; i++) {
        double centre = ((mirror ? new_size - 1 - i : i) + 0.5) * scale, sum = 0, *row = exact + (size_t)i * taps;
        int start = filter->starts[i] = centre - radius + 0.5 > 0 ? (int)(centre - radius + 0.5) : 0;
        for (int tap = 0; tap < taps && start + tap < size; tap++) {
            double weight = 1 - fabs(start + tap + 0.5 - centre) / radius;
            sum += row[tap] = weight > 0 ? weight : 0;
        }
        for (int tap = 0; tap < taps; tap++)
            if ((row[tap] /= sum) > largest) largest = row[tap];
    }
    /* As many bits as an int16 weight and an int32 sum allow. */
    for (filter->bits = 14; filter->bits < 21 && largest * (2 << filter->bits) + 0.5 < 1 << 15;) filter->bits++;
    for (size_t i = 0; made && i < outputs * taps; i++) filter->weights[i] = exact[i] * (1 << filter->bits) + 0.5;
    free(exact);
    return made;
}

static uint8_t clamped(int32_t value) { return value > 255 ? 255 : value; }

static void blend_rows(const uint8_t **rows, const int16_t *weights, const Filter *filter, int bytes, uint8_t *out) {
    for (int at = 0; at < bytes; at++) {
        int32_t sum = 1 << (filter->bits - 1);
        for (int tap = 0; tap < filter->taps; tap++) sum += rows[tap][at] * weights[tap];
        out[at] = clamped(sum >> filter->bits);
    }
}

static void blend_columns(const uint8_t *row, const Filter *filter, int count, uint8_t *out) {
    for (int i = 0; i < count; i++) {
        const uint8_t *pixels = row + filter->starts[i] * 3;
        const int16_t *weights = filter->weights + (size_t)i * filter->taps;
        for (int channel = 0; channel < 3; channel++) {
            int32_t sum = 1 << (filter->bits - 1);
            for (int tap = 0; tap < filter->taps; tap++) sum += pixels[tap * 3 + channel] * weights[tap];
            *out++ = clamped(sum >> filter->bits);
        }
    }
}

#ifdef AVX2
/* Both write up to 31 bytes past the end of `out`. */
AVX2 static void blend_rows_avx2(const uint8_t **rows, const int16_t *weights, const Filter *filter, int bytes,
                                 uint8_t *out) {
    const int taps = filter->taps;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (filter->bits - 1));
    const __m128i bits = _mm_cvtsi32_si128(filter->bits);
    for (int at = 0; at < bytes; at += 32) {
        __m256i sums[4] = {half, half, half, half};
        for (int tap = 0; tap < taps; tap += 2) {
            __m256i pair = _mm256_broadcastd_epi32(_mm_loadu_si32(weights + tap));
            __m256i one = _mm256_loadu_si256((const __m256i *)(rows[tap] + at));
            __m256i two = _mm256_loadu_si256((const __m256i *)(rows[tap + 1] + at));
            __m256i low = _mm256_unpacklo_epi8(one, two), high = _mm256_unpackhi_epi8(one, two);
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
            sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
            sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
        }
        __m256i low = _mm256_packs_epi32(_mm256_sra_epi32(sums[0], bits), _mm256_sra_epi32(sums[1], bits));
        __m256i high = _mm256_packs_epi32(_mm256_sra_epi32(sums[2], bits), _mm256_sra_epi32(sums[3], bits));
        _mm256_storeu_si256((__m256i *)(out + at), _mm256_packus_epi16(low, high));
    }
}

/* Outputs i and i + 1, one in each half, as three sums and a spare. Four taps are taken at a time. */
AVX2 static inline __m256i two_pixels(const uint8_t *row, Filter filter, int i) {
    const __m256i first_pair =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i second_pair =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const uint8_t *one = row + filter.starts[i] * 3, *two = row + filter.starts[i + 1] * 3;
    const int16_t *weights = filter.weights + (size_t)i * filter.taps;
    __m256i sum = _mm256_set1_epi32(1 << (filter.bits - 1));
    for (int tap = 0; tap < filter.taps; tap += 4) {
        __m256i pixels = _mm256_loadu2_m128i((const __m128i *)(two + tap * 3), (const __m128i *)(one + tap * 3));
        __m256i four = _mm256_set_m128i(_mm_loadu_si64(weights + filter.taps + tap), _mm_loadu_si64(weights + tap));
        __m256i first = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, first_pair), _mm256_shuffle_epi32(four, 0x00));
        __m256i second = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, second_pair), _mm256_shuffle_epi32(four, 0x55));
        sum = _mm256_add_epi32(sum, _mm256_add_epi32(first, second));
    }
    return _mm256_sra_epi32(sum, _mm_cvtsi32_si128(filter.bits));
}

AVX2 static void blend_columns_avx2(const uint8_t *row, const Filter *filter, int count, uint8_t *out) {
    const Filter own = *filter; /* a copy that the stores below cannot alias */
    const __m128i in_order = _mm_setr_epi8(0, 1, 2, 8, 9, 10, 4, 5, 6, 12, 13, 14, -1, -1, -1, -1);
    for (int i = 0; i < count; i += 4) {
        __m256i words = _mm256_packs_epi32(two_pixels(row, own, i), two_pixels(row, own, i + 2));
        __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128((__m128i *)(out + i * 3), _mm_shuffle_epi8(bytes, in_order));
    }
}
#endif

static void copy_rows(Image image, bool flip, uint8_t *out) {
    size_t bytes = (size_t)image.width * 3;
    for (int y = 0; y < image.height; y++, out += bytes) {
        const uint8_t *row = image.pixels + y * image.stride;
        if (!flip) {
            memcpy(out, row, bytes);
            continue;
        }
        /* Four bytes move faster than three, and the next pixel overwrites the spare one. */
        for (size_t at = 0; at + 3 < bytes; at += 3) memcpy(out + at, row + bytes - 3 - at, 4);
        memcpy(out + bytes - 3, row, 3);
    }
}

bool resize(Image image, int new_height, int new_width, bool flip, uint8_t *out) {
    if (new_height == image.height && new_width == image.width) {
        copy_rows(image, flip, out);
        return true;
    }
    __typeof__(blend_rows) *vertical = blend_rows;
    __typeof__(blend_columns) *horizontal = blend_columns;
#ifdef AVX2
    if (__builtin_cpu_supports("avx2")) vertical = blend_rows_avx2, horizontal = blend_columns_avx2;
#endif
    Filter down = {0}, across = {0};
    bool made = make_filter(&down, image.height, new_height, 2, false) &&
                make_filter(&across, image.width, new_width, 4, flip);
    size_t bytes = (size_t)new_width * 3;
    const uint8_t **rows = calloc(down.taps, sizeof *rows);
    uint8_t *wide = calloc(((size_t)image.width + across.taps) * 3 + READ_SLACK, 1), *narrow = malloc(bytes + 32);
    made = made && rows && wide && narrow;
    for (int y = 0; made && y < new_height; y++) {
        for (int tap = 0; tap < down.taps; tap++) {
            int source = down.starts[y] + tap;
            rows[tap] = image.pixels + (source < image.height ? source : image.height - 1) * image.stride;
        }
        vertical(rows, down.weights + (size_t)y * down.taps, &down, image.width * 3, wide);
        horizontal(wide, &across, new_width, narrow);
        memcpy(out + y * bytes, narrow, bytes);
    }
    free(down.starts), free(down.weights), free(across.starts), free(across.weights);
    free(rows), free(wide), free(narrow);
    return made;
}
