/* What translated PTX runs on. Every register is a u64 that holds its value's bits. */
#include <setjmp.h>
#include <stdint.h>

typedef uint8_t u8, b8, pred;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128, b128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define AS(to, from, x) (((union { from a; to b; }){.a = (x)}).b)
#define get_f16(x) AS(f16, u16, x)
#define get_f32(x) AS(f32, u32, x)
#define get_f64(x) AS(f64, u64, x)
/* Below float64, a GPU keeps neither the sign nor the payload of a NaN. */
static u64 put_f16(f16 x) { return x != x ? 0x7fff : AS(u16, f16, x); }
static u64 put_f32(f32 x) { return x != x ? 0x7fffffff : AS(u32, f32, x); }
#define put_f64(x) AS(u64, f64, x)

/* A device address is a host address with this bit set, so the host cannot read it by mistake. */
#define DEVICE ((u64)1 << 62)

static const u64 *spans; /* start and end of each live allocation, in order */
static u64 span_count, tid, ntid, ctaid, nctaid, culprit;
static jmp_buf abort_launch;

static void fail(u64 address) {
    culprit = address;
    longjmp(abort_launch, 1);
}

/* Local memory, parameters and constant tables are the host's own, and carry this bit instead. */
#define OWN ((u64)1 << 61)

__attribute__((optimize("O2"))) static void *at(u64 address, u64 size) {
    if (address % size) fail(address);
    if (address >> 61 == 1) return (void *)(address - OWN);
    u64 low = 0, high = span_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (spans[2 * middle] <= address) low = middle + 1;
        else high = middle;
    }
    if (!low || address + size > spans[2 * low - 1]) fail(address);
    return (void *)(address - DEVICE);
}

/* A GPU clamps a float to the integer type's range. */
static s128 clamp(f64 x, s128 low, s128 high, s128 nan) {
    return x != x ? nan : x <= (f64)low ? low : x >= (f64)high ? high : (s128)x;
}

static u64 field_mask(u64 length) { return length >= 64 ? ~(u64)0 : ((u64)1 << length) - 1; }

static u64 extract(u64 x, u64 start, u64 length, u64 width, int is_signed) {
    u64 inside = start >= width ? 0 : length < width - start ? length : width - start;
    u64 field = inside ? x >> start & field_mask(inside) : 0;
    u64 top = start + length - 1 < width - 1 ? start + length - 1 : width - 1;
    return is_signed && length && x >> top & 1 ? field | ~field_mask(inside) : field;
}

static u64 insert(u64 field, u64 x, u64 start, u64 length) {
    return start >= 64 ? x : (x & ~(field_mask(length) << start)) | (field & field_mask(length)) << start;
}

static u64 reverse(u64 x, int width) {
    u64 result = 0;
    for (int bit = 0; bit < width; bit++) result = result << 1 | (x >> bit & 1);
    return result;
}

static u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        result |= (u32)(selectors & 8 ? (u8)((s8)byte >> 7) : byte) << 8 * i;
    }
    return result;
}

/* A NaN loses to a number, and -0 is below +0. */
static f64 extreme(f64 x, f64 y, int larger) {
    if (x != x || y != y) return x != x ? y : x;
    return (x == y ? !__builtin_signbit(x) : x > y) == larger ? x : y;
}

static void entry(void **parameters);

/* Runs the threads one after another, the last block first: no kernel may count on an order.
   Returns the address of a misaligned or stray access plus one, or else 0. */
u64 launch(u64 blocks, u64 threads, void **parameters, const u64 *live, u64 count) {
    spans = live, span_count = count, nctaid = blocks, ntid = threads;
    if (setjmp(abort_launch)) return culprit + 1;
    for (ctaid = blocks; ctaid--;)
        for (tid = 0; tid < threads; tid++) entry(parameters);
    return 0;
}
