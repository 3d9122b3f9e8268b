#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include "kernel.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "needs libjpeg-turbo 2.1 or later; earlier ones crop and skip wrongly"
#endif

/* Chroma is interpolated between neighbours, so the columns at the edge of a partial decode are off. */
enum { MARGIN = 4, ROWS_AT_ONCE = 16 };

bool read_header(const uint8_t *file, size_t size, Header *header) {
    bool found = false;
    header->has_exif = false;
    if (size < 2 || file[0] != 0xFF || file[1] != 0xD8) return false;
    for (size_t at = 2; at + 10 <= size && file[at] == 0xFF; at += 2 + (file[at + 2] << 8 | file[at + 3])) {
        uint8_t marker = file[at + 1];
        if (marker == 0xDA) return found;
        if (marker == 0xE1) header->has_exif = true;
        if (marker >= 0xC0 && marker <= 0xC2 && file[at + 4] == 8) {
            header->height = file[at + 5] << 8 | file[at + 6];
            header->width = file[at + 7] << 8 | file[at + 8];
            header->components = file[at + 9];
            found = header->height && header->width;
        }
    }
    return false;
}

static void give_up(j_common_ptr jpeg) { longjmp(*(jmp_buf *)jpeg->client_data, 1); }

static void give_up_on_warning(j_common_ptr jpeg, int level) {
    if (level < 0) give_up(jpeg);
}

static void read_rows(j_decompress_ptr jpeg, uint8_t *first, size_t stride, int count) {
    JSAMPROW rows[ROWS_AT_ONCE];
    for (int done = 0; done < count;) {
        int wanted = count - done < ROWS_AT_ONCE ? count - done : ROWS_AT_ONCE;
        for (int row = 0; row < wanted; row++) rows[row] = first + (done + row) * stride;
        int read = jpeg_read_scanlines(jpeg, rows, wanted);
        if (!read) give_up((j_common_ptr)jpeg);
        done += read;
    }
}

static bool decode_box(j_decompress_ptr jpeg, Step step, bool vouched, uint8_t *out) {
    jpeg_read_header(jpeg, TRUE);
    int height = jpeg->image_height, width = jpeg->image_width;
    if (step.top > height - step.height || step.left > width - step.width) return false;
    jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    bool same_size = step.new_height == step.height && step.new_width == step.width;
    if (same_size && !step.flip && step.height == height && step.width == width) {
        read_rows(jpeg, out, (size_t)width * 3, height);
        return jpeg_finish_decompress(jpeg);
    }

    JDIMENSION first = step.left > MARGIN ? step.left - MARGIN : 0;
    JDIMENSION columns = (step.left + step.width + MARGIN < width ? step.left + step.width + MARGIN : width) - first;
    jpeg_crop_scanline(jpeg, &first, &columns);
    size_t stride = (size_t)columns * 3, size = stride * (step.height + 1) + READ_SLACK;
    uint8_t *box = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_PERMANENT, size);
    jpeg_skip_scanlines(jpeg, step.top);
    read_rows(jpeg, box, stride, step.height);

    /* Damage below the box must fail as it does in a full decode. Skipping to the very end would not read it. */
    int below = height - step.top - step.height;
    if (below && !vouched) {
        jpeg_skip_scanlines(jpeg, below - 1);
        read_rows(jpeg, box + stride * step.height, stride, 1);
    }
    if (!vouched) jpeg_finish_decompress(jpeg);
    Image image = {box + (size_t)(step.left - first) * 3, stride, step.height, step.width};
    return resize(image, step.new_height, step.new_width, step.flip, out);
}

bool decode(const uint8_t *file, size_t size, Step step, bool vouched, uint8_t *out) {
    /* A decoder of its own, since a reused one would lend a picture the tables of the one before. */
    struct jpeg_decompress_struct jpeg = {0};
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    volatile bool done = false;
    jpeg.err = jpeg_std_error(&errors);
    errors.error_exit = give_up;
    errors.emit_message = give_up_on_warning;
    jpeg.client_data = &escape;
    if (!setjmp(escape)) {
        jpeg_create_decompress(&jpeg);
        jpeg_mem_src(&jpeg, file, size);
        done = decode_box(&jpeg, step, vouched, out);
    }
    jpeg_destroy_decompress(&jpeg);
    return done;
}
