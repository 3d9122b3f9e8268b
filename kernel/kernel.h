/* Decodes a box of a JPEG, resizes it and mirrors it, without Python. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int height, width, components;
    bool has_exif;
} Header;

typedef struct {
    int top, left, height, width, new_height, new_width, flip;
} Step;

/* RGB rows. READ_SLACK bytes after each row must be readable, since vector code loads past its end. */
typedef struct {
    const uint8_t *pixels;
    size_t stride;
    int height, width;
} Image;

enum { READ_SLACK = 32 };

/* Each returns false for anything unusual, damage included, and leaves the verdict to the Python path. */
bool read_header(const uint8_t *file, size_t size, Header *header);
bool decode(const uint8_t *file, size_t size, Step step, bool vouched, uint8_t *out);
bool resize(Image image, int new_height, int new_width, bool flip, uint8_t *out);
