// Vectors, and the little that the kernels need beyond C's own operators on them.
//
// Each instruction set has a header, which the build picks with -DSET_HEADER. It gives:
//   LANES                 floats in a vector
//   REGISTERS             how many vectors the CPU can hold
//   TILE_ROWS, TILE_VECTORS  the block of a product's sums that stays in registers
//   TILES_ABREAST         how many such blocks a product works on at once
//   INT16_IS_FASTER       than float32
//   Sums8                 the vector that dot8 adds to, of 16-bit or 32-bit numbers
//   INT8_OFFSET           128 if dot8 takes its inputs unsigned, else 0
//   multiply_add          a * b + c, rounded once
//   maximum               NaN if its second argument is
//   sum_of, maximum_of    across the lanes
//   zip                   a[0], b[0], a[1], b[1] and so on, into two vectors
//   nearest               integers, by rounding
//   narrow16, narrow8     the integers of two vectors in one, at half the width; its words in any order
//   dot16, dot8           sums + the products of the 2 or 4 numbers in each 32-bit word; sums wrap around
//   widen8                the sums of dot8, as one 32-bit number for each word
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED  // the tests' builds do without, to compile in a moment
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define DECLARE_VECTORS(lanes, registers)                            \
    enum { LANES = lanes, REGISTERS = registers };                   \
    typedef float Floats __attribute__((vector_size(4 * lanes)));    \
    typedef int32_t Ints __attribute__((vector_size(4 * lanes)));    \
    typedef uint32_t Unsigned __attribute__((vector_size(4 * lanes)))

#include SET_HEADER

enum { PANEL = TILE_VECTORS * LANES };  // the columns of a tile
enum { INT8_SUM_BITS = 8 * sizeof((Sums8){0}[0]) };

// No instruction, but the compiler must have the vector in a register here, and knows nothing of it after.
#if defined(EMULATED)
#define PIN(vector) (void)(vector)
#elif defined(__aarch64__)
#define PIN(vector) __asm__ volatile("" : "+w"(vector))
#else
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#endif

INLINE int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }
INLINE int lesser(int a, int b) { return a < b ? a : b; }

// Compilers turn each memcpy here into one move, which needs no alignment and may read any type.
INLINE Floats load(const void *from) {
    Floats values;
    memcpy(&values, from, sizeof values);
    return values;
}
INLINE void store(void *to, Floats values) { memcpy(to, &values, sizeof values); }

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

// 2^x to a relative 2e-7, for x up to 127. NaN stays NaN. It gives no less than 2^-64, which is as good
// as 0 to its callers, and keeps their products clear of the slow, subnormal numbers.
INLINE Floats power_of_two(Floats x) {
    const float rounder = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the lowest bits
    x = maximum(splat(-64), x);
    Floats whole = x + rounder, fraction = x - (whole - rounder);
    Floats power = splat(1.326470879e-3f);  // a minimax fit from -0.5 to 0.5
    power = multiply_add(power, fraction, splat(9.671511471e-3f));
    power = multiply_add(power, fraction, splat(5.550733776e-2f));
    power = multiply_add(power, fraction, splat(2.402224210e-1f));
    power = multiply_add(power, fraction, splat(6.931469776e-1f));
    power = multiply_add(power, fraction, splat(1));
    return power * (Floats)((Unsigned)whole << 23);
}
